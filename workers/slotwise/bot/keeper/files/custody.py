"""A keeper's copy of a result that the farm does not have yet.

The keeper outlives the bot, so it is the one that writes a result down: when the bot finds delivery
slow, and when the bot is gone. A result that is delivered at once never touches the disk.
"""

import errno
import fcntl
import os
import time
from collections import deque
from contextlib import suppress
from typing import Any

from slotwise.bot.keeper import wire

RECORD_FORMAT = 1
RECORD, UNFINISHED_RECORD, OUTPUT = ".json", ".part", ".output"
"""How the names of an attempt's files in the outbox end."""

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_RETRY_SECONDS = 0.2


class Custody:
    def __init__(self) -> None:
        self._lock: int | None = None
        self._record: dict[str, Any] = {}
        self._forget()

    def begin(self, order: wire.RunCommand) -> None:
        self._forget()
        self._path = order.outbox_path
        self._record = {"ticket": order.ticket, "scratch_dir": order.scratch_dir}
        if self._path and self._lock is None:
            # The next bot waits for this lock, and so for what this keeper has to write.
            with suppress(OSError):
                self._lock = os.open(os.path.dirname(self._path), os.O_RDONLY)
                fcntl.flock(self._lock, fcntl.LOCK_SH)

    def keep_output(self, stream: int, data: bytes) -> None:
        self._writes.append((stream, data))

    def keep_outcome(self, outcome: wire.CommandEnded, real_paths: list[str]) -> None:
        self._record |= {"outcome": outcome._asdict(), "real_paths": real_paths}

    def obey(self, kind: int, *arguments: Any) -> bool:
        """Whether the bot's message was about custody."""
        if kind == wire.POSITION:
            self._record["position"] = position = arguments[0]
            while self._dropped_writes < position["safe_writes"]:
                self._writes.popleft()
                self._dropped_writes += 1
        elif kind == wire.STOP_REASON:
            self._record["stop"] = arguments[0]
        elif kind == wire.WRITE_DOWN:
            with suppress(OSError):
                self._write()
        elif kind == wire.FORGET:
            if self._has_written:
                remove_entry(self._path)
            self._forget()
        else:
            return False
        return True

    def write_before_exit(self) -> None:
        """The bot is gone and this is the last copy, so a full disk is waited out."""
        while True:
            try:
                return self._write()
            except OSError as error:
                if error.errno not in _DISK_FULL:
                    return None
            time.sleep(_RETRY_SECONDS)

    def _forget(self) -> None:
        self._path = ""
        self._record = {}
        self._writes: deque[tuple[int, bytes]] = deque()
        """The command's output, from the first write that the bot holds only in memory."""
        self._dropped_writes = 0
        self._has_written = False

    def _write(self) -> None:
        if not self._path or "outcome" not in self._record:
            return
        # Few keepers need it, and it would slow the start of all.
        import json

        self._has_written = True
        record = self._record | {"format": RECORD_FORMAT, "writes": list(self._writes)}
        with suppress(FileNotFoundError):
            _flush(self._path + OUTPUT)
        unfinished = self._path + UNFINISHED_RECORD
        with open(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            file.write(json.dumps(record, default=bytes.hex))
        _flush(unfinished)
        os.replace(unfinished, self._path + RECORD)
        _flush(os.path.dirname(self._path))


def remove_entry(path: str) -> None:
    for ending in (RECORD, UNFINISHED_RECORD, OUTPUT):
        with suppress(OSError):
            os.unlink(path + ending)


def _flush(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
