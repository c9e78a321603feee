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
"""The suffixes of an attempt's files in the outbox."""

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_RETRY_SECONDS = 0.2


class Custody:
    def __init__(self) -> None:
        self.outbox: int | None = None
        """A descriptor of the outbox, to which no path leads in a sandbox."""
        self._has_lock = False
        self._record: dict[str, Any] = {}
        self._forget()

    def begin(self, request: wire.RunCommand) -> None:
        self._forget()
        folder, self._path = os.path.split(request.outbox_path)
        self._record = {"ticket": request.ticket, "scratch_dir": request.scratch_dir}
        if not self._has_lock:
            # The next bot waits for this lock, so it reads the outbox only after this keeper exits.
            with suppress(OSError):
                if self.outbox is None:
                    self.outbox = os.open(folder, os.O_RDONLY)
                fcntl.flock(self.outbox, fcntl.LOCK_SH)
                self._has_lock = True

    def note(self, message: wire.Message) -> None:
        """Updates the copy from a message between the bot and the keeper, in either direction."""
        match message:
            case wire.OutputWritten():
                self._writes.append(message)
            case wire.OutputMoved(position=position):
                self._record["position"] = position
                while self._dropped_writes < position["safe_writes"]:
                    self._writes.popleft()
                    self._dropped_writes += 1
            case wire.StopCommand():
                self._record["stop"] = message.result
            case wire.CommandEnded():
                self._record["ended"] = message._asdict()
            case wire.WriteRecord():
                with suppress(OSError):
                    self._write()
            case wire.ForgetRecord():
                if self._has_written:
                    remove_entry(self._path, self.outbox)
                self._forget()

    def write_before_exit(self) -> None:
        """Writes the record. It is the last copy, so this waits for room if the disk is full."""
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
        self._writes: deque[wire.OutputWritten] = deque()
        """The command's output, from the first write that the bot holds only in memory."""
        self._dropped_writes = 0
        self._has_written = False

    def _write(self) -> None:
        if self.outbox is None or not self._path or "ended" not in self._record:
            return
        # Few keepers need this module, and loading it would slow the start of all.
        import json

        self._has_written = True
        writes = [one._asdict() for one in self._writes]
        record = self._record | {"format": RECORD_FORMAT, "writes": writes}
        with suppress(FileNotFoundError):
            _flush(self._path + OUTPUT, self.outbox)
        unfinished = self._path + UNFINISHED_RECORD
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        with open(os.open(unfinished, flags, 0o600, dir_fd=self.outbox), "w") as file:
            file.write(json.dumps(record, default=bytes.hex))
        _flush(unfinished, self.outbox)
        os.replace(unfinished, self._path + RECORD, src_dir_fd=self.outbox, dst_dir_fd=self.outbox)
        os.fsync(self.outbox)


def remove_entry(path: str, folder: int | None = None) -> None:
    for ending in (RECORD, UNFINISHED_RECORD, OUTPUT):
        with suppress(OSError):
            os.unlink(path + ending, dir_fd=folder)


def _flush(name: str, folder: int) -> None:
    descriptor = os.open(name, os.O_RDONLY, dir_fd=folder)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
