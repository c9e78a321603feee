"""Writing the files that a command was asked for, without harm to those that they replace."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from slotwise.common.errors import InputError


@contextmanager
def write_whole(path: Path) -> Iterator[BinaryIO]:
    """Opens a draft, which takes the place of `path` only if the block ends without an error.

    A link is followed, and an older file's mode is kept. A pipe or a device is written directly.
    """
    if path.exists() and not path.is_file():
        with path.open("wb") as device:
            yield device
        return
    target = path.resolve()
    if target.exists() and not os.access(target, os.W_OK):
        raise InputError(f"cannot write {path}: it is read-only")
    draft = target.with_name(f".slotwise-{os.urandom(8).hex()}")
    try:
        file = draft.open("xb")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    try:
        with file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
