"""The pipes that carry a command's output, and the files that the task wants it copied to."""

import errno
import os
import stat
from contextlib import suppress
from typing import TYPE_CHECKING

from slotwise.bot.keeper.errors import describe, start_error
from slotwise.bot.keeper.identity import Identity, acting_as
from slotwise.bot.keeper.wire import STDERR, STDIN, STDOUT, OutputWritten

if TYPE_CHECKING:
    from slotwise.v1.task_pb2 import Task

_READ_BYTES = 2**16
# Appending lets both streams share a file.
_OUTPUT_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_APPEND
_STANDARD_STREAMS = ("/dev/stdin", "/dev/stdout", "/dev/stderr")


class OutputStreams:
    def __init__(self, paths: dict[int, str], task: "Task") -> None:
        self._paths = paths
        self._task = task
        self._identity: Identity | None = None
        self._files: dict[int, int] = {}
        # With these held open, a command's exit wakes the keeper once, not also for each pipe.
        self._commands_ends: list[int] = []
        self.pipes: dict[int, int] = {}
        """The stream that each pipe carries, by the descriptor of its reading end."""
        self.errors: list[str] = []

    def open(self, identity: Identity | None) -> dict[int, int]:
        """Returns the descriptor that the command is to get for each stream."""
        self._identity = identity
        # The user must own the pipes too, or the command could not open /dev/stdout.
        with acting_as(identity):
            stdin = {STDIN: self._open_input(self._paths[STDIN])} if STDIN in self._paths else {}
            for stream, path in self._paths.items():
                if stream != STDIN:
                    self._open_file(stream, path)
            stdout = self._open_pipe(STDOUT)
            stderr = stdout if self._share_a_pipe() else self._open_pipe(STDERR)
        return stdin | {STDOUT: stdout, STDERR: stderr}

    def read(self, pipe: int) -> OutputWritten:
        """Takes what is in a pipe, and copies it to the stream's file if there is one."""
        output = OutputWritten(self.pipes[pipe], os.read(pipe, _READ_BYTES))
        if output.stream in self._files:
            self._copy_to_file(output.stream, output.data)
        return output

    def close(self) -> None:
        for descriptor in (*self.pipes, *self._commands_ends, *self._files.values()):
            try:
                os.close(descriptor)
            except OSError:
                continue

    def _open_input(self, path: str) -> int:
        try:
            descriptor = _open(path, os.O_RDONLY)
        except OSError as error:
            raise start_error("open the input file", path, error) from None
        self._commands_ends.append(descriptor)
        os.set_blocking(descriptor, True)
        return descriptor

    def _open_file(self, stream: int, path: str) -> None:
        file = self._task.stdout_file if stream == STDOUT else self._task.stderr_file
        try:
            if self._task.make_folders and (folder := os.path.dirname(path)):
                os.makedirs(folder, exist_ok=True)
            descriptor = self._files[stream] = _open(path, _OUTPUT_FLAGS)
            if not file.append and stat.S_ISREG(os.fstat(descriptor).st_mode):
                os.ftruncate(descriptor, 0)
        except OSError as error:
            raise start_error("open the output file", path, error) from None

    def _share_a_pipe(self) -> bool:
        """Streams that share a file share a pipe, since only one pipe keeps the order of writes."""
        if self._task.merge_streams:
            return True
        if self._files.keys() != {STDOUT, STDERR}:
            return False
        first, second = map(os.fstat, self._files.values())
        # Sending both to /dev/null is no reason to mix them in the stored output.
        return os.path.samestat(first, second) and not stat.S_ISCHR(first.st_mode)

    def _open_pipe(self, stream: int) -> int:
        reader, writer = os.pipe()
        self.pipes[reader] = stream
        self._commands_ends.append(writer)
        return writer

    def _copy_to_file(self, stream: int, data: bytes) -> None:
        try:
            with acting_as(self._identity):
                while data:
                    data = data[os.write(self._files[stream], data) :]
        except OSError as error:
            self.errors.append(describe("write", self._paths[stream], error))
            with suppress(OSError):
                os.close(self._files.pop(stream))


def _open(path: str, flags: int) -> int:
    """Opens a file for the task. `/dev/stderr` and its like must not lead to the keeper's own."""
    if path in _STANDARD_STREAMS:
        # The task means the command's streams, which it has without a file.
        path = os.devnull
    # A FIFO must not make the keeper wait.
    descriptor = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o666)
    # The keeper's stderr is the bot's, and its stdin is /dev/null.
    if os.path.sameopenfile(descriptor, STDERR) and not os.path.sameopenfile(descriptor, STDIN):
        os.close(descriptor)
        raise PermissionError(errno.EACCES, "it is the bot's log")
    return descriptor
