"""Following a running command until its last process is gone."""

import os
import select
import signal
import time
from typing import TYPE_CHECKING

from slotwise.bot.keeper import wire
from slotwise.bot.keeper.bot_socket import BotGoneError, BotSocket
from slotwise.bot.keeper.clock import CommandClock
from slotwise.bot.keeper.files.streams import OutputStreams
from slotwise.bot.keeper.relays.tethered import Tethered
from slotwise.bot.keeper.task_view import seconds
from slotwise.bot.keeper.tree import ProcessTree
from slotwise.common.defaults import DEFAULT_GRACE_SECONDS
from slotwise.common.errors import quoted

if TYPE_CHECKING:
    from slotwise.v1.task_pb2 import Task

_NEVER = float("inf")
_MAX_SIGNALS_READ = 256
_MAX_UNSENT_BYTES = 2**18
_MAX_PIPE_BYTES = 2**20
_SAMPLE_SECONDS = 0.1
_MAX_SAMPLE_SECONDS = 2.0
_SAMPLING_SHARE = 0.05
_KILL_AGAIN_SECONDS = 0.05
_MAX_NAMES_SHOWN = 10


class CommandMonitor:
    """Forwards a command's output, and enforces its limits and obeys the bot."""

    def __init__(
        self,
        task: "Task",
        straggler_seconds: float,
        tree: ProcessTree,
        streams: OutputStreams,
        tethered: Tethered,
        socket: BotSocket,
        child_exits: int,
    ) -> None:
        self._task = task
        self._straggler_seconds = straggler_seconds
        self._tree = tree
        self._streams = streams
        self._tethered = tethered
        self._socket = socket
        self._child_exits = child_exits
        self._pipes = list(streams.pipes)
        now = time.monotonic()
        self.clock = CommandClock(task)
        self._terminate_at = _NEVER
        """On the command's clock, when stragglers or a command that was warned get SIGTERM."""
        self._kill_at = self._suspension_ends_at = _NEVER
        self._is_ending = self._terminated = False
        self._sample_at = now + _SAMPLE_SECONDS
        self._samples = 0
        self.ending = wire.EXITED
        self.was_evicted = False
        self.notices: list[str] = []

    def run(self, *, announces_scratch: bool) -> None:
        self._announces_scratch = announces_scratch
        try:
            self._obey()
            while not self._tree.gone:
                self._wait()
                if not self._tree.gone:
                    self._act_on_deadlines()
        except BotGoneError:
            self._end(wire.STOPPED, 0)
        finally:
            # Processes are left only if the bot died or this code failed.
            self._tree.awaits_processes = False
            while not self._tree.gone:
                self._tree.signal(signal.SIGKILL)
                time.sleep(_KILL_AGAIN_SECONDS / 10)
                self._tree.reap()
        self._drain()

    def _wait(self) -> None:
        socket = self._socket
        tethers = self._tethered.descriptors()
        readers = [wire.SOCKET_FD, self._child_exits, *tethers]
        if len(socket.unsent) < _MAX_UNSENT_BYTES:
            readers += self._pipes
        timeout = min(
            self.clock.seconds_until(min(self._warn_at(), self._end_at())),
            min(self._kill_at, self._sample_at, self._suspension_ends_at) - time.monotonic(),
        )
        readable, writable, _ = select.select(
            readers,
            [wire.SOCKET_FD] if socket.unsent else [],
            [],
            max(0, timeout),
        )
        for descriptor in readable:
            if descriptor in self._pipes:
                self._forward(descriptor)
        if self._child_exits in readable:
            os.read(self._child_exits, _MAX_SIGNALS_READ)
        # Without a subreaper, the rest of the group ends unannounced.
        if self._child_exits in readable or self._tree.exit_code is not None:
            self._reap()
        hung_up = self._tethered.among(readable)
        if wire.SOCKET_FD in readable:
            socket.receive_some()
            self._obey()
        # After the bot's messages, so that a command is stopped before its input is closed.
        self._tethered.drop(hung_up)
        if writable:
            socket.send_some()

    def _reap(self) -> None:
        was_running = self._tree.exit_code is None
        self._tree.reap()
        if was_running and self._tree.exit_code is not None and not self._terminated:
            self._tethered.hang_up()
            if self.clock.is_in_overtime and not self._is_ending:
                self.ending = wire.OUT_OF_TIME
            # Only a first process that was warned alone speaks for the rest by exiting.
            is_done = self._is_ending and not self._task.warning_signal.all_processes
            delay_seconds = 0 if is_done else self._straggler_seconds
            self._terminate_at = min(self._terminate_at, self.clock.now() + delay_seconds)

    def _obey(self) -> None:
        while (message := self._socket.next_message()) is not None:
            match message:
                case wire.StopCommand():
                    self._end(wire.STOPPED, message.max_grace_seconds, evicts=message.is_eviction)
                case wire.SignalCommand(name, first_process_only):
                    self._tree.signal_by_name(name, first_process_only=first_process_only)
                case wire.SetClock() if not self._is_ending:
                    self._set_clock(message)
                case wire.StartProcess() | wire.MakeSockets() if (
                    tether := self._socket.take_tether()
                ):
                    self._tethered.serve(tether, message, self._why_no_relay())
                case wire.MeasureCommand():
                    memory_bytes, cpu_seconds = self._tree.measure()
                    peak_bytes = max(memory_bytes, self._tree.peak_memory_bytes)
                    self._socket.queue(wire.CommandUse(memory_bytes, peak_bytes, cpu_seconds))

    def _why_no_relay(self) -> str:
        if self._tree.exit_code is not None or self._tree.gone or self._terminated:
            return "the attempt is ending"
        return "the task is suspended; resume it first" if self.clock.is_suspended else ""

    def _set_clock(self, setting: wire.SetClock) -> None:
        if setting.suspended:
            self._tree.signal(signal.SIGSTOP)
            self._sample_at = min(self._sample_at, time.monotonic() + _SAMPLE_SECONDS)
            if setting.max_suspension_seconds:
                self._suspension_ends_at = time.monotonic() + setting.max_suspension_seconds
        elif self.clock.is_suspended:
            self._suspension_ends_at = _NEVER
            self._tree.resume()
        self.clock.set_suspended(setting.suspended)
        if setting.limit_seconds:
            self.clock.set_limit(setting.limit_seconds)

    def _warn_at(self) -> float:
        return _NEVER if self._is_ending else self.clock.warn_at

    def _end_at(self) -> float:
        return min(self._terminate_at, _NEVER if self._is_ending else self.clock.terminate_at)

    def _act_on_deadlines(self) -> None:
        now = time.monotonic()
        if self.clock.seconds_until(self._warn_at()) <= 0:
            self._warn()
        if self.clock.seconds_until(self._end_at()) <= 0:
            if self._is_ending:
                self._terminate(signal.SIGTERM)
            else:
                self._end(wire.OUT_OF_TIME)
        if now >= self._suspension_ends_at:
            self._end(wire.OUT_OF_SUSPENSION)
        if now >= self._sample_at:
            if self.clock.is_suspended:
                # A process may have forked as it was stopped, or been continued from outside.
                self._tree.signal(signal.SIGSTOP)
            self._sample(now)
        if now >= self._kill_at:
            self._tree.signal(signal.SIGKILL)
            self._kill_at = now + _KILL_AGAIN_SECONDS

    def _end(self, ending: str, max_grace_seconds: float = _NEVER, *, evicts: bool = False) -> None:
        """Starts to end the processes. If the command has exited already, its ending stays."""
        self._tree.awaits_processes = False
        self._suspension_ends_at = _NEVER
        self._reap()
        task, warning = self._task, self._task.warning_signal
        if not self._is_ending and not self._tree.gone:
            self._is_ending = True
            self.clock.set_suspended(False)
            if self._tree.exit_code is None:
                self.ending, self.was_evicted = ending, evicts
            else:
                self._name_stragglers()
            warns = evicts and warning.name and not warning.time_limit_only
            if warns and self._tree.exit_code is None:
                self._warn()
                self._terminate_at = self.clock.now() + seconds(warning.before)
            else:
                self._terminate(signal.SIGKILL if ending == wire.OUT_OF_MEMORY else signal.SIGTERM)
            self._tree.resume()
        grace_seconds = seconds(task.grace) if task.HasField("grace") else DEFAULT_GRACE_SECONDS
        self._kill_at = min(self._kill_at, time.monotonic() + min(grace_seconds, max_grace_seconds))

    def _warn(self) -> None:
        warning = self._task.warning_signal
        self.clock.note_warning()
        self._tree.signal_by_name(warning.name, first_process_only=not warning.all_processes)

    def _terminate(self, number: int) -> None:
        self._terminated, self._terminate_at = True, _NEVER
        self._tree.signal(number)
        # A shell on a terminal ignores SIGTERM.
        self._tethered.hang_up(only_terminals=True)

    def _name_stragglers(self) -> None:
        names = sorted(set(self._tree.names()))
        listed = ", ".join(map(quoted, names[:_MAX_NAMES_SHOWN]))
        if len(names) > _MAX_NAMES_SHOWN:
            listed += f" and {len(names) - _MAX_NAMES_SHOWN:,} more"
        notice = "the bot ended what the command left running"
        self.notices.append(f"{notice}: {listed}" if listed else notice)

    def _sample(self, now: float) -> None:
        if not self._samples and self._announces_scratch:
            self._socket.queue(wire.InScratch())
        self._samples += 1
        limit_bytes, started = self._task.mem_limit_mib * 2**20, time.process_time()
        if self._tree.uses_more_memory_than(limit_bytes or _NEVER):
            self._end(wire.OUT_OF_MEMORY, 0)
        cpu_limit = seconds(self._task.cpu_limit)
        if cpu_limit and self._tree.cpu_seconds_so_far() > cpu_limit:
            self._end(wire.OUT_OF_CPU)
        pause_seconds = min(
            _SAMPLE_SECONDS * (1 if limit_bytes else self._samples), _MAX_SAMPLE_SECONDS
        )
        self._sample_at = now + max(
            pause_seconds, (time.process_time() - started) / _SAMPLING_SHARE
        )

    def _forward(self, pipe: int) -> int:
        self._socket.queue(output := self._streams.read(pipe))
        return len(output.data)

    def _drain(self) -> None:
        """Forwards what is left in the pipes, without waiting: another program may hold one."""
        left_bytes = _MAX_PIPE_BYTES * len(self._pipes)
        while left_bytes > 0 and (readable := select.select(self._pipes, [], [], 0)[0]):
            left_bytes -= sum(map(self._forward, readable))
