"""The inputs that a bot keeps between tasks, so that it downloads each content once.

A task gets copies, never links, and each copy is checked against its hash. So nothing that a task
does can change what the next one gets. Each user has entries of their own, so a task can't even
tell by its speed what another user has shipped.
"""

import asyncio
import hashlib
import os
import shutil
import threading
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from slotwise.common.files import CHUNK_BYTES

MAX_BYTES = 20 * 2**30
_MAX_DISK_SHARE = 0.1
_MIN_FREE_SHARE = 0.1
_MIN_FREE_BYTES = 5 * 2**30
_TRIM_SECONDS = 20
# Counting every entry as this much also bounds their number, and so the memory of their index.
_MIN_ENTRY_BYTES = 32 * 2**10


class InputCache:
    """Its methods block, and threads may share it. A full or faulty disk only makes it miss."""

    def __init__(self, folder: Path, max_bytes: int = MAX_BYTES) -> None:
        folder.mkdir(0o700, exist_ok=True)
        self._folder = os.path.join(folder, "")
        self._max_bytes = min(max_bytes, int(shutil.disk_usage(folder).total * _MAX_DISK_SHARE))
        self._lock = threading.Lock()
        self._weights: OrderedDict[str, int] = OrderedDict()
        """The room that each entry counts for, from the least recently used on."""
        self._used_bytes = 0
        statuses = [(entry.stat(), entry.name) for entry in os.scandir(folder)]
        for status, name in sorted(statuses, key=lambda pair: pair[0].st_mtime):
            self._note(name, status.st_size)

    def has(self, user: str, sha256: str) -> bool:
        return _name(user, sha256) in self._weights

    def copy_to(self, user: str, sha256: str, target: BinaryIO) -> bool:
        """Writes the content. False means that it is not here, and that what was written is bad."""
        name, digest = _name(user, sha256), hashlib.sha256()
        try:
            source = open(self._folder + name, "rb", buffering=0)  # noqa: SIM115
        except OSError:
            self._drop(name)
            return False
        with source:
            while data := source.read(CHUNK_BYTES):
                digest.update(data)
                target.write(data)
        if digest.hexdigest() != sha256:
            self._drop(name)
            return False
        with self._lock, suppress(KeyError):
            self._weights.move_to_end(name)
        return True

    def add(self, user: str, sources: Iterable[tuple[str, int, str | bytes]]) -> None:
        """Keeps each content, given by its hash, its size, and its bytes or a path to copy."""
        room_bytes = self.trim()
        for sha256, size_bytes, source in sources:
            name = _name(user, sha256)
            if size_bytes > min(room_bytes, self._max_bytes // 2) or name in self._weights:
                continue
            room_bytes -= size_bytes
            self._shrink_to(self._max_bytes - max(size_bytes, _MIN_ENTRY_BYTES))
            try:
                # A copy that is cut short fails its check when it is used.
                if isinstance(source, str):
                    shutil.copyfile(source, self._folder + name)
                else:
                    with open(self._folder + name, "wb") as file:
                        file.write(source)
            except OSError:
                self._drop(name)
                return
            self._note(name, size_bytes)

    def trim(self) -> int:
        """Gives up entries if the disk is short of space. Returns how much the disk can spare."""
        usage = shutil.disk_usage(self._folder)
        spare_bytes = usage.free - int(min(usage.total * _MIN_FREE_SHARE, _MIN_FREE_BYTES))
        self._shrink_to(min(self._max_bytes, self._used_bytes + spare_bytes))
        return spare_bytes

    async def trim_forever(self) -> None:
        while True:
            await asyncio.sleep(_TRIM_SECONDS)
            with suppress(OSError):
                await asyncio.to_thread(self.trim)

    def _note(self, name: str, size_bytes: int) -> None:
        weight = max(size_bytes, _MIN_ENTRY_BYTES)
        with self._lock:
            self._used_bytes += weight - self._weights.get(name, 0)
            self._weights[name] = weight

    def _shrink_to(self, size_bytes: int) -> None:
        while True:
            with self._lock:
                if self._used_bytes <= size_bytes or not self._weights:
                    return
                oldest = next(iter(self._weights))
            self._drop(oldest)

    def _drop(self, name: str) -> None:
        with self._lock:
            self._used_bytes -= self._weights.pop(name, 0)
        with suppress(OSError):
            os.unlink(self._folder + name)


def _name(user: str, sha256: str) -> str:
    return hashlib.sha256(f"{sha256}{user}".encode()).hexdigest()
