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
        self._request: wire.RunCommand | None
        self._ended: wire.CommandEnded | None
        self._writes: deque[wire.OutputWritten] = deque()
        """The command's output, from the first write that the bot holds only in memory."""
        self._forget()

    def begin(self, request: wire.RunCommand) -> None:
        self._forget()
        self._request = request
        if not self._has_lock:
            # The next bot waits for this lock, so it reads the outbox only after this keeper exits.
            with suppress(OSError):
                if self.outbox is None:
                    self.outbox = os.open(os.path.dirname(request.outbox_path), os.O_RDONLY)
                fcntl.flock(self.outbox, fcntl.LOCK_SH)
                self._has_lock = True

    def note(self, message: wire.Message) -> None:
        """Updates the copy from a message between the bot and the keeper, in either direction."""
        match message:
            case wire.CommandEnded():
                self._ended = message
            case wire.ForgetRecord():
                if self._written_name:
                    remove_entry(self._written_name, self.outbox)
                self._forget()
            case wire.OutputWritten():
                self._writes.append(message)
            case wire.OutputMoved(position=position):
                self._record["position"] = position
                while self._dropped_writes < position["safe_writes"]:
                    self._writes.popleft()
                    self._dropped_writes += 1
            case wire.StopCommand():
                self._record["stop"] = message.result
            case wire.WriteRecord():
                with suppress(OSError):
                    self._write()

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
        self._request = self._ended = None
        self._record: dict[str, Any] = {}
        self._writes.clear()
        self._dropped_writes = 0
        self._written_name = ""

    def _write(self) -> None:
        if self.outbox is None or self._request is None or self._ended is None:
            return
        # Few keepers need this module, and loading it would slow the start of all.
        import json

        name = self._written_name = os.path.basename(self._request.outbox_path)
        record = self._record | {
            "format": RECORD_FORMAT,
            "ticket": self._request.ticket,
            "scratch_dir": self._request.scratch_dir,
            "ended": self._ended._asdict(),
            "writes": [one._asdict() for one in self._writes],
        }
        with suppress(FileNotFoundError):
            _flush(name + OUTPUT, self.outbox)
        unfinished = name + UNFINISHED_RECORD
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        with open(os.open(unfinished, flags, 0o600, dir_fd=self.outbox), "w") as file:
            file.write(json.dumps(record, default=bytes.hex))
        _flush(unfinished, self.outbox)
        os.replace(unfinished, name + RECORD, src_dir_fd=self.outbox, dst_dir_fd=self.outbox)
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
