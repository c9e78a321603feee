"""Making a task's inputs in its scratch directory."""

import hashlib
import os
import shutil
from collections.abc import Iterable, Sequence
from typing import BinaryIO

from slotwise.bot.files.input_cache import InputCache
from slotwise.common.errors import InputError, quoted
from slotwise.common.files import relative_path
from slotwise.common.inputs import check_entries
from slotwise.v1.files_pb2 import FileContent
from slotwise.v1.task_pb2 import File


class InputTree:
    """One attempt's inputs, in a folder that no task can enter yet. Its methods block.

    All folders are made first and links last, so nothing is ever written through a link.
    """

    def __init__(self, folder: str, entries: Sequence[File], cache: InputCache, user: str) -> None:
        check_entries(entries)
        self._cache = cache
        self._user = user
        self._links: list[tuple[str, str]] = []
        self._places: dict[str, list[tuple[str, bool]]] = {}
        """For each hash, the paths that get its content, and whether each is executable."""
        self._top = os.path.join(folder, "")
        self.sizes: dict[str, int] = {}
        folders = set()
        for entry in entries:
            path = self._top + relative_path(entry.path)
            folders.add(path if entry.kind == File.FOLDER else path.rpartition("/")[0])
            if entry.kind == File.LINK:
                self._links.append((entry.target, path))
            elif entry.kind != File.FOLDER:
                self._places.setdefault(entry.sha256, []).append((path, entry.executable))
                self.sizes[entry.sha256] = entry.size_bytes
        for path in folders:
            os.makedirs(path, exist_ok=True)

    def name_of(self, sha256: str) -> str:
        return self._places[sha256][0][0].removeprefix(self._top)

    def restore(self, hashes: Iterable[str]) -> list[str]:
        """Makes the files that the cache has, and returns the hashes of the others."""
        return [sha256 for sha256 in hashes if not self._restore(sha256)]

    def create(self, sha256: str) -> BinaryIO:
        """Opens the first file that has this content. `finish` it once it is whole."""
        return _create(*self._places[sha256][0])

    def finish(self, sha256: str, written_sha256: str) -> None:
        self._check(sha256, written_sha256)
        self._copy_to_others(sha256)
        self._cache.add(self._user, [(sha256, self.sizes[sha256], self._places[sha256][0][0])])

    def write_small(self, hashes: Sequence[str], contents: Sequence[FileContent]) -> None:
        given = {content.sha256: content.data for content in contents}
        for sha256 in hashes:
            data = given.get(sha256, b"")
            self._check(sha256, hashlib.sha256(data).hexdigest())
            for place in self._places[sha256]:
                with _create(*place) as file:
                    file.write(data)
        self._cache.add(self._user, ((one, len(given[one]), given[one]) for one in hashes))

    def make_links(self) -> None:
        for target, path in self._links:
            os.symlink(target, path)

    def _restore(self, sha256: str) -> bool:
        if not self._cache.has(self._user, sha256):
            return False
        with self.create(sha256) as file:
            if not self._cache.copy_to(self._user, sha256, file):
                return False
        self._copy_to_others(sha256)
        return True

    def _copy_to_others(self, sha256: str) -> None:
        (first, _), *others = self._places[sha256]
        for place in others:
            with open(first, "rb") as source, _create(*place) as target:
                shutil.copyfileobj(source, target)

    def _check(self, sha256: str, found_sha256: str) -> None:
        if found_sha256 != sha256:
            raise InputError(
                f"the content of {quoted(self.name_of(sha256))} does not match its hash"
            )


def _create(path: str, executable: bool) -> BinaryIO:
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
    return open(os.open(path, flags, 0o777 if executable else 0o666), "wb")
