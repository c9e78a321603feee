"""Files that travel with a task: their limits, their hashes, and paths that stay in a folder."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from slotwise.common.errors import InputError, quoted

CHUNK_BYTES = 2**20
MAX_OUTPUT_BYTES = 2**30
"""The limit on the output of one attempt on one host."""
MAX_TASK_FILES = 10_000
"""The limit on what an attempt collects, and on the inputs that a task names outside a list."""
SMALL_FILE_BYTES = 256 * 2**10
"""Files of up to this size travel in batches."""
BATCH_FILES = 1000
BATCH_BYTES = 3 * 2**20
MAX_STAMPED_FILES = 16
MAX_PATH_BYTES = 1024
_MAX_NAME_BYTES = 255
"""The longest name that a file system takes. A longer one would fail on every bot."""
_SHA256 = re.compile(r"[0-9a-f]{64}")


class SizeLimits(NamedTuple):
    file_bytes: int
    task_bytes: int
    """The limit on a task's inputs, and separately on what an attempt collects."""


DATABASE_LIMITS = SizeLimits(2**30, 2 * 2**30)
OBJECT_STORE_LIMITS = SizeLimits(100 * 2**30, 200 * 2**30)


def is_sha256(text: str) -> bool:
    return bool(_SHA256.fullmatch(text))


def in_transfers(sizes: Iterable[tuple[str, int]]) -> Iterator[list[str]]:
    """Groups hashes into calls, by their sizes: a batch of small files, or one large file alone."""
    batch: list[str] = []
    room_bytes = BATCH_BYTES
    for sha256, size_bytes in sizes:
        if size_bytes > SMALL_FILE_BYTES:
            yield [sha256]
            continue
        if size_bytes > room_bytes or len(batch) == BATCH_FILES:
            yield batch
            batch, room_bytes = [], BATCH_BYTES
        batch.append(sha256)
        room_bytes -= size_bytes
    if batch:
        yield batch


def relative_path(text: str) -> str:
    """The path in its plain form (`./a//b` is `a/b`), unless it could lead out of a folder."""
    parts = [part for part in text.split("/") if part not in ("", ".")]
    if not parts or text.startswith("/") or ".." in parts or "\0" in text:
        raise InputError(f"{quoted(text)} must be a relative path with no '..' in it")
    try:
        size_bytes = len(text.encode())
    except UnicodeEncodeError:
        raise InputError(f"the path {quoted(text)} is not valid UTF-8") from None
    if size_bytes > MAX_PATH_BYTES:
        raise InputError(f"the path {quoted(text)} is over the limit of {MAX_PATH_BYTES} bytes")
    if any(len(part.encode()) > _MAX_NAME_BYTES for part in parts):
        raise InputError(f"a name in {quoted(text)} is over the limit of {_MAX_NAME_BYTES} bytes")
    return "/".join(parts)


def hash_file(file: BinaryIO) -> tuple[str, int]:
    """The SHA-256, in hex, and the size of the rest of the file."""
    digest, size_bytes = hashlib.sha256(), 0
    while data := file.read(CHUNK_BYTES):
        digest.update(data)
        size_bytes += len(data)
    return digest.hexdigest(), size_bytes


@contextmanager
def write_under(
    folder: Path, path: str, sha256: str, *, executable: bool = False
) -> Iterator[BinaryIO]:
    """Opens `path` for writing, below an existing folder, and follows no link on the way.

    The file takes its name, in place of any older one, only once it is whole and matches `sha256`.
    """
    *parents, name = relative_path(path).split("/")
    partial = f".slotwise-{os.urandom(8).hex()}"
    with descend(folder, parents) as parent:
        flags, mode = os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o777 if executable else 0o666
        try:
            with open(os.open(partial, flags, mode, dir_fd=parent), "w+b") as file:
                yield file
                file.seek(0)
                if hash_file(file)[0] != sha256:
                    raise InputError(f"the content of {quoted(path)} does not match its hash")
            os.replace(partial, name, src_dir_fd=parent, dst_dir_fd=parent)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(partial, dir_fd=parent)


@contextmanager
def descend(folder: Path, names: list[str], *, make: bool = True) -> Iterator[int]:
    """A descriptor of the folder that `names` lead to, through no link. `make` makes it."""
    current = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in names:
            with suppress(FileExistsError):
                if make:
                    os.mkdir(name, dir_fd=current)
            try:
                child = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=current)
            except NotADirectoryError:
                raise InputError(f"{quoted(name)} is a link or a file, not a folder") from None
            os.close(current)
            current = child
        yield current
    finally:
        os.close(current)
