"""Finding the files that a task's `inputs` name, and where each goes in its scratch directory."""

import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from slotwise.client.ignoring import GIT, IgnoreRules, Patterns, rules_above
from slotwise.common.errors import InputError, quoted
from slotwise.common.files import SizeLimits, relative_path
from slotwise.common.inputs import MAX_INPUT_FILES, link_stays_inside
from slotwise.v1.task_pb2 import File

_NAMES_SHOWN = 3


class Found(NamedTuple):
    """A file, a link or an empty folder that is to be shipped."""

    source: str
    kind: File.Kind.ValueType = File.KIND_UNSPECIFIED
    size_bytes: int = 0
    executable: bool = False
    target: str = ""


class Inputs:
    """One task's inputs, listed but not yet read."""

    def __init__(self, paths: Sequence[str], exclude: Sequence[str]) -> None:
        self.found: dict[str, Found] = {}
        """Each by its path in the scratch directory."""
        self.notices: list[str] = []
        try:
            self._excluded = Patterns(one.removeprefix("./") for one in exclude)
        except ValueError as error:
            raise InputError(f"exclude: {error}") from None
        for path in paths:
            self._add_input(path)
        self._drop_needless()

    def excess(self, limits: SizeLimits) -> str | None:
        """What is over these limits, if anything is."""
        for found in self.found.values():
            if found.size_bytes > limits.file_bytes:
                limit = f"{limits.file_bytes >> 30} GiB"
                return f"the input {quoted(found.source, 200)} is over the limit of {limit}"
        if sum(found.size_bytes for found in self.found.values()) > limits.task_bytes:
            return f"the inputs are over the limit of {limits.task_bytes >> 30} GiB"
        return None

    def _add_input(self, text: str) -> None:
        """Adds what a path names. An absolute path keeps only its last name."""
        path = Path(text)
        if ".." in path.parts:
            raise InputError(
                f"the input {quoted(text, 200)} has '..', which would leave the scratch directory; "
                "give its absolute path to ship it under its own name"
            )
        if not text or not path.exists():
            raise InputError(f"the input {quoted(text, 200)} does not exist")
        place = path.name if path.is_absolute() else "/".join(path.parts)
        if not path.is_dir():
            self._add(place, _plain_file(text, path.stat()))
            return
        real = path.resolve()
        walk = _Walk(real, place, self._excluded)
        found = walk.run(rules_above(real))
        if walk.ignored and not any(one.kind != File.FOLDER for one in found.values()):
            # It was named outright, so ignoring all that is in it can't be what was meant.
            found = walk.run(None)
        for inner, one in found.items():
            self._add(inner, one)
        if walk.left_out:
            self.notices.append(_notice(text, walk.left_out))

    def _add(self, place: str, found: Found) -> None:
        earlier = self.found.setdefault(relative_path(place), found)
        if earlier is not found:
            if os.path.realpath(earlier.source) != os.path.realpath(found.source):
                raise InputError(f"two different inputs would both be {quoted(place)}")
            # A link that is also named outright goes as what it leads to.
            if earlier.kind == File.LINK:
                self.found[place] = found
        _check_count(self.found)

    def _drop_needless(self) -> None:
        """Drops the folders and links that another input has put something in."""
        for parent in {place.rpartition("/")[0] for place in self.found}:
            while parent:
                if parent in self.found and self.found[parent].kind != File.KIND_UNSPECIFIED:
                    del self.found[parent]
                parent = parent.rpartition("/")[0]


class _Walk:
    """A search of one input folder, which follows no link."""

    def __init__(self, folder: Path, place: str, excluded: Patterns) -> None:
        self._top = os.path.join(folder, "")
        self._place = f"{place}/" if place else ""
        self._excluded = excluded
        self.left_out: list[str] = []
        self.ignored = False

    def run(self, rules: IgnoreRules | None) -> dict[str, Found]:
        self.left_out, self.ignored = [], False
        found = {}
        for path, one in self._search("", rules):
            if place := (self._place + path).rstrip("/"):
                found[place] = one
                _check_count(found)
        return found

    def _search(self, folder: str, rules: IgnoreRules | None) -> Iterator[tuple[str, Found]]:
        rules = rules and rules.inside(self._top + folder)
        with os.scandir(self._top + folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        is_empty = True
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            path = folder + entry.name + "/" * is_folder
            if self._excludes(path):
                continue
            if entry.name == GIT or (rules and rules.ignores(self._top + path)):
                self.left_out.append(path)
                self.ignored |= entry.name != GIT
                continue
            is_empty = False
            if is_folder:
                relative_path(path)
                yield from self._search(path, rules)
            elif entry.is_symlink():
                yield path, Found(entry.path, File.LINK, target=self._target_of(path))
            else:
                yield path, _plain_file(entry.path, entry.stat())
        if is_empty:
            yield folder, Found(self._top + folder, File.FOLDER)

    def _excludes(self, path: str) -> bool:
        """A pattern may start from the input folder, or from the scratch directory."""
        return any(map(self._excluded.verdict, {path, self._place + path}))

    def _target_of(self, path: str) -> str:
        """Where a link leads, in a form that means the same in the scratch directory."""
        link = self._top + path
        real = os.path.realpath(link)
        if not os.path.join(real, "").startswith(self._top):
            raise InputError(
                f"{quoted(self._place + path, 200)} is a link that leads out of its input folder; "
                "--exclude it, and name it as an input of its own if the task needs it"
            )
        target = os.readlink(link)
        if not link_stays_inside(path, target):
            target = os.path.relpath(real, os.path.dirname(link))
        # This refuses a name that is not UTF-8.
        relative_path(f"link/{target.replace('..', '.')}")
        return target


def _plain_file(source: str, status: os.stat_result) -> Found:
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"the input {quoted(source, 200)} is not a plain file")
    return Found(source, size_bytes=status.st_size, executable=bool(status.st_mode & stat.S_IXUSR))


def _check_count(found: dict[str, Found]) -> None:
    if len(found) > MAX_INPUT_FILES:
        raise InputError(f"the inputs are over the limit of {MAX_INPUT_FILES:,} files")


def _notice(folder: str, left_out: list[str]) -> str:
    names = ", ".join(map(quoted, sorted(left_out, key=lambda one: one.count("/"))[:_NAMES_SHOWN]))
    more = f" and {len(left_out) - _NAMES_SHOWN:,} more" if len(left_out) > _NAMES_SHOWN else ""
    return (
        f"Left out of the input {quoted(folder)}, as git ignores them: {names}{more}. "
        "To ship one, name it as an input."
    )
