"""Following a running command until its last process is gone."""

import os
import select
import signal
import time
from contextlib import suppress

from slotwise.bot.keeper import wire
from slotwise.bot.keeper.bot_socket import BotGoneError, BotSocket
from slotwise.bot.keeper.identity import acting_as
from slotwise.bot.keeper.start import Launch, describe
from slotwise.bot.keeper.tree import ProcessTree
from slotwise.common.errors import quoted

_NEVER = float("inf")
_READ_BYTES = 2**16
_MAX_SIGNALS_READ = 256
_MAX_UNSENT_BYTES = 2**18
_MAX_PIPE_BYTES = 2**20
_SAMPLE_SECONDS = 0.1
_MAX_SAMPLE_SECONDS = 2.0
_SAMPLING_SHARE = 0.05
_KILL_AGAIN_SECONDS = 0.05
_MAX_NAMES_SHOWN = 10


class CommandMonitor:
    def __init__(
        self,
        order: wire.RunCommand,
        launch: Launch,
        tree: ProcessTree,
        link: BotSocket,
        child_exits: int,
    ) -> None:
        self._order = order
        self._launch = launch
        self._tree = tree
        self._link = link
        self._child_exits = child_exits
        self._pipes = list(launch.pipes)
        now = time.monotonic()
        self._terminate_at = now + (order.time_limit_seconds or _NEVER)
        self._kill_at = _NEVER
        self._terminated = False
        self._sample_at = now + _SAMPLE_SECONDS
        self._samples = 0
        self.ending = wire.EXITED
        self.file_errors: list[str] = []
        self.notices: list[str] = []

    def run(self) -> None:
        try:
            self._obey()
            while not self._tree.gone:
                self._wait()
                if not self._tree.gone:
                    self._act_on_deadlines()
        except BotGoneError:
            self._end(wire.STOPPED, 0)
        finally:
            # Only if the bot died, or this code failed, is anything left to kill.
            while not self._tree.gone:
                self._tree.signal(signal.SIGKILL)
                time.sleep(_KILL_AGAIN_SECONDS / 10)
                self._tree.reap()
        self._drain()

    def _wait(self) -> None:
        link = self._link
        readers = [wire.SOCKET_FD, self._child_exits]
        if len(link.unsent) < _MAX_UNSENT_BYTES:
            readers += self._pipes
        deadline = min(self._terminate_at, self._kill_at, self._sample_at)
        readable, writable, _ = select.select(
            readers,
            [wire.SOCKET_FD] if link.unsent else [],
            [],
            max(0, deadline - time.monotonic()),
        )
        for descriptor in readable:
            if descriptor in self._launch.pipes:
                self._forward(descriptor)
        # Without a subreaper, the rest of the group ends unannounced.
        if self._child_exits in readable or self._tree.exit_code is not None:
            self._reap()
        if wire.SOCKET_FD in readable:
            link.receive_some()
            self._obey()
        if writable:
            link.send_some()

    def _reap(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._child_exits, _MAX_SIGNALS_READ)
        self._tree.reap()
        if self._tree.exit_code is not None and not self._terminated:
            self._terminate_at = min(
                self._terminate_at, time.monotonic() + self._order.straggler_seconds
            )

    def _obey(self) -> None:
        for _stop, max_grace_seconds in self._link.messages():
            self._end(wire.STOPPED, min(self._order.grace_seconds, max_grace_seconds))

    def _act_on_deadlines(self) -> None:
        now = time.monotonic()
        if now >= self._terminate_at:
            self._end(wire.OUT_OF_TIME, self._order.grace_seconds)
        if now >= self._sample_at:
            self._sample(now)
        if now >= self._kill_at:
            self._tree.signal(signal.SIGKILL)
            self._kill_at = now + _KILL_AGAIN_SECONDS

    def _end(self, ending: str, grace_seconds: float) -> None:
        """A command that has exited by itself keeps its own outcome."""
        self._tree.reap()
        if not self._terminated and not self._tree.gone:
            self._terminated, self._terminate_at = True, _NEVER
            if self._tree.exit_code is None:
                self.ending = ending
            else:
                self._name_stragglers()
            self._tree.signal(signal.SIGKILL if ending == wire.OUT_OF_MEMORY else signal.SIGTERM)
            self._tree.signal(signal.SIGCONT)
        self._kill_at = min(self._kill_at, time.monotonic() + grace_seconds)

    def _name_stragglers(self) -> None:
        names = sorted(set(self._tree.names()))
        listed = ", ".join(map(quoted, names[:_MAX_NAMES_SHOWN]))
        if len(names) > _MAX_NAMES_SHOWN:
            listed += f" and {len(names) - _MAX_NAMES_SHOWN:,} more"
        notice = "the bot ended what the command left running"
        self.notices.append(f"{notice}: {listed}" if listed else notice)

    def _sample(self, now: float) -> None:
        if not self._samples and self._launch.in_scratch:
            self._link.queue(wire.IN_SCRATCH)
        self._samples += 1
        limit_bytes, started = self._order.mem_limit_bytes, time.process_time()
        if self._tree.uses_more_memory_than(limit_bytes or _NEVER):
            self._end(wire.OUT_OF_MEMORY, 0)
        pause_seconds = min(
            _SAMPLE_SECONDS * (1 if limit_bytes else self._samples), _MAX_SAMPLE_SECONDS
        )
        self._sample_at = now + max(
            pause_seconds, (time.process_time() - started) / _SAMPLING_SHARE
        )

    def _forward(self, pipe: int) -> int:
        data, stream = os.read(pipe, _READ_BYTES), self._launch.pipes[pipe]
        self._link.queue(wire.OUTPUT, stream, data)
        if stream in self._launch.files:
            self._copy_to_file(stream, data)
        return len(data)

    def _drain(self) -> None:
        """Takes what is there and no more: a pipe may have been handed to some other program."""
        left_bytes = _MAX_PIPE_BYTES * len(self._pipes)
        while left_bytes > 0 and (readable := select.select(self._pipes, [], [], 0)[0]):
            left_bytes -= sum(map(self._forward, readable))

    def _copy_to_file(self, stream: int, data: bytes) -> None:
        try:
            with acting_as(self._launch.identity):
                while data:
                    data = data[os.write(self._launch.files[stream], data) :]
        except OSError as error:
            self.file_errors.append(describe("write", self._order.stream_files[stream][0], error))
            with suppress(OSError):
                os.close(self._launch.files.pop(stream))
