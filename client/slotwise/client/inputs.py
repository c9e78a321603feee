"""Finding the files that a task's `inputs` name, and where each goes in its scratch directory."""

import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from slotwise.client.specs import PathLike
from slotwise.common.errors import InputError, quoted
from slotwise.common.files import (
    MAX_FILE_BYTES,
    MAX_TASK_BYTES,
    MAX_TASK_FILES,
    hash_file,
    relative_path,
)
from slotwise.v1.task_pb2 import File


class InputFinder:
    """Lists and hashes inputs. It reads each file once, however many tasks name it."""

    def __init__(self) -> None:
        self.sources: dict[str, tuple[Path, int]] = {}
        """A path and size for each SHA-256 that was met."""
        self._found: dict[tuple[str, ...], list[File]] = {}
        self._hashes: dict[Path, tuple[str, int]] = {}

    def find(self, inputs: PathLike | Sequence[PathLike]) -> list[File]:
        given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        paths = tuple(os.fspath(path) for path in given)
        if paths not in self._found:
            self._found[paths] = [self._describe(*pair) for pair in _listed(paths).items()]
        return self._found[paths]

    def _describe(self, target: str, source: Path) -> File:
        if source not in self._hashes:
            with source.open("rb") as file:
                self._hashes[source] = hash_file(file)
        sha256, size_bytes = self._hashes[source]
        self.sources[sha256] = (source, size_bytes)
        executable = bool(source.stat().st_mode & stat.S_IXUSR)
        return File(path=target, sha256=sha256, size_bytes=size_bytes, executable=executable)


def _listed(paths: Sequence[str]) -> dict[str, Path]:
    """The source of each target, checked against the limits before anything is read."""
    sources: dict[str, Path] = {}
    total_bytes = 0
    for path in paths:
        for target, source in _files_of(path):
            if target in sources and sources[target].samefile(source):
                continue
            if target in sources:
                raise InputError(f"two different inputs would both be {quoted(target)}")
            sources[target] = source
            total_bytes += _size_bytes(source)
            if len(sources) > MAX_TASK_FILES or total_bytes > MAX_TASK_BYTES:
                limit = f"{MAX_TASK_FILES:,} files and {MAX_TASK_BYTES // 2**30} GiB"
                raise InputError(f"the inputs are over the limit of {limit}")
    return sources


def _size_bytes(source: Path) -> int:
    status = source.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"the input {quoted(source, 200)} is not a plain file")
    if status.st_size > MAX_FILE_BYTES:
        limit = f"{MAX_FILE_BYTES // 2**30} GiB"
        raise InputError(f"the input {quoted(source, 200)} is over the limit of {limit}")
    return status.st_size


def _files_of(text: str) -> Iterator[tuple[str, Path]]:
    """The target and source of each file in an input. An absolute path keeps its last name."""
    path = Path(text)
    if ".." in path.parts:
        raise InputError(
            f"the input {quoted(text, 200)} has '..', which would leave the scratch directory; "
            "give its absolute path to ship it under its own name"
        )
    if not text or not path.exists():
        raise InputError(f"the input {quoted(text, 200)} does not exist")
    target = Path(path.name) if path.is_absolute() else path
    for source in _walk(path, path.resolve()) if path.is_dir() else [path]:
        yield relative_path(str(target / source.relative_to(path))), source


def _walk(folder: Path, root: Path) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        if entry.is_symlink() and not (entry.is_file() and entry.resolve().is_relative_to(root)):
            raise InputError(
                f"{quoted(entry, 200)} is a link, and not to a file in the same input; "
                "name it as an input of its own, or leave it out"
            )
        if entry.is_dir():
            yield from _walk(entry, root)
        else:
            yield entry
