"""Finding and reading the files that a task asked to keep. All of it runs as the task's user."""

import os
import stat
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from slotwise.bot.keeper.errors import describe
from slotwise.bot.keeper.wire import CommandEnded, FileData, ReadFile
from slotwise.common import files
from slotwise.common.errors import InputError, quoted

_MAX_NOTES = 5
_GIBIBYTE = 2**30


class CollectedFile(NamedTuple):
    path: str
    sha256: str
    size_bytes: int
    executable: bool


class CollectedFiles:
    """The files below the current directory that match a task's `--collect` patterns."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.files: list[CollectedFile] = []
        self.real_paths: dict[str, str] = {}
        """The absolute path of each file, with links resolved."""
        self.errors: list[str] = []
        """The reasons why files that matched could not be kept."""
        self.notices: list[str] = []
        """Notes on what was skipped."""
        self._total_bytes = 0
        try:
            self._root = os.path.join(os.getcwd(), "")
            for path in self._matches(patterns):
                self._add(path)
        except (InputError, OSError, RecursionError) as error:
            _note(self.errors, f"stopped collecting: {error}")

    def _matches(self, patterns: Iterable[str]) -> Iterator[str]:
        seen: set[str] = set()
        for pattern in patterns:
            parts = [] if pattern.strip("/") == "." else files.relative_path(pattern).split("/")
            matched = False
            for path in self._expand("", tuple(parts), set()):
                matched = True
                if path not in seen:
                    seen.add(path)
                    yield path
            if not matched:
                _note(self.notices, f"--collect {quoted(pattern)} matched nothing")

    def _expand(
        self, path: str, parts: tuple[str, ...], tried: set[tuple[str, int]]
    ) -> Iterator[str]:
        """Expands like a shell, but a folder stands for all its files, and `**` skips links."""
        if (path, len(parts)) in tried:
            return
        tried.add((path, len(parts)))
        if not os.path.isdir(path or "."):
            if parts in ((), ("**",)):
                yield path
            return
        if os.path.islink(path) and (parts[:1] in ((), ("**",)) or not self._resolve(path)):
            _note(self.notices, f"did not collect through the link {quoted(path)}")
            return
        if parts[:1] == ("**",):
            yield from self._expand(path, parts[1:], tried)
        for name in self._list(path):
            if not parts or _fits(name, parts[0]):
                rest = parts if parts[:1] == ("**",) else parts[1:]
                yield from self._expand(os.path.join(path, name), rest, tried)

    def _list(self, path: str) -> list[str]:
        try:
            return sorted(os.listdir(path or "."))
        except OSError as error:
            _note(self.notices, describe("search", path, error))
            return []

    def _resolve(self, path: str) -> str | None:
        real_path = os.path.realpath(path)
        return real_path if os.path.join(real_path, "").startswith(self._root) else None

    def _add(self, path: str) -> None:
        if not (real_path := self._resolve(path)) or not os.path.exists(real_path):
            _note(self.notices, f"did not collect through the link {quoted(path)}")
        elif not os.path.isfile(real_path):
            _note(self.notices, f"did not collect {quoted(path)}, which is not a regular file")
        elif len(self.files) == files.MAX_TASK_FILES:
            raise InputError(f"more than the limit of {files.MAX_TASK_FILES:,} files match")
        else:
            try:
                self.keep(files.relative_path(path), real_path)
            except InputError as error:
                _note(self.errors, str(error))
            except OSError as error:
                _note(self.errors, describe("collect", path, error))

    def keep(self, path: str, real_path: str) -> CollectedFile:
        with open(real_path, "rb", opener=_open_plainly) as file:
            status = os.fstat(file.fileno())
            # A farm that has no object store applies its lower limits to the upload.
            limits = files.OBJECT_STORE_LIMITS
            for size, limit, unit in (
                (status.st_size, limits.file_bytes, "file"),
                (status.st_size + self._total_bytes, limits.task_bytes, "task"),
            ):
                if size > limit:
                    raise InputError(
                        f"{quoted(path)} is over the limit of {limit // _GIBIBYTE} GiB a {unit}"
                    )
            sha256, size_bytes = files.hash_file(file)
        self._total_bytes += size_bytes
        self.files.append(
            CollectedFile(path, sha256, size_bytes, bool(status.st_mode & stat.S_IXUSR))
        )
        self.real_paths[path] = real_path
        return self.files[-1]


def add_collected(ended: CommandEnded, patterns: Iterable[str]) -> CommandEnded:
    found = CollectedFiles(patterns)
    return ended._replace(
        errors=ended.errors + found.errors,
        collect_notices=tuple(found.notices),
        collected=tuple(file._asdict() for file in found.files),
        real_paths=found.real_paths,
    )


def read_file(request: ReadFile) -> FileData:
    try:
        with open(request.real_path, "rb", opener=_open_plainly) as file:
            return FileData(os.pread(file.fileno(), request.size_bytes, request.offset))
    except OSError as error:
        return FileData(error=describe("read", request.path, error))


def _note(notes: list[str], text: str) -> None:
    if len(notes) < _MAX_NOTES:
        notes.append(text)
    elif len(notes) == _MAX_NOTES:
        notes.append("more was left uncollected than is listed here")


def _fits(name: str, part: str) -> bool:
    hidden = name.startswith(".") and not part.startswith(".")
    return name == part or (not hidden and fnmatchcase(name, part))


def _open_plainly(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
