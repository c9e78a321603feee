"""The processes and ports of one attempt that relays lead to."""

import os
import signal
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import NamedTuple

from slotwise.bot.keeper import wire
from slotwise.bot.keeper.drivers.interface import ProcessSpec
from slotwise.bot.keeper.errors import StartError
from slotwise.bot.keeper.identity import acting_as
from slotwise.bot.keeper.relays.ends import Ends
from slotwise.bot.keeper.relays.tether import Tether


class _Held(NamedTuple):
    tether: Tether
    pid: int | None
    has_terminal: bool
    outlives_relay: bool = False


class Tethered:
    """It starts what relays ask for, tells each of its process's exit, and passes on hang-ups."""

    def __init__(self, spawn: Callable[[ProcessSpec], int], first: ProcessSpec) -> None:
        self._spawn = spawn
        self._first = first
        self._held: dict[int, _Held] = {}

    def descriptors(self) -> list[int]:
        """One of these becomes readable when the bot hangs its relay up."""
        return list(self._held)

    def among(self, descriptors: Iterable[int]) -> list[Tether]:
        return [self._held[one].tether for one in descriptors if one in self._held]

    def start_first(self, tether: Tether, request: wire.StartProcess) -> int:
        """Starts an interactive command. Without a terminal, its output goes where any does."""
        pid = self._start(tether, request._replace(command=self._first.command), wire.STDIN)
        held = self._held[tether.descriptor]
        self._held[tether.descriptor] = held._replace(outlives_relay=not held.has_terminal)
        return pid

    def serve(self, tether: Tether, request: wire.WithTether, refusal: str) -> None:
        """Does what the bot asks for, unless there is a `refusal`."""
        try:
            if refusal:
                raise StartError(refusal)
            if isinstance(request, wire.StartProcess):
                self._start(tether, request, wire.STDIN, wire.STDOUT, wire.STDERR)
            else:
                self._make_sockets(tether)
        except (StartError, OSError) as error:
            tether.send(wire.NotStarted(str(error)))
            tether.close()

    def note_exit(self, pid: int, exit_code: int) -> None:
        for descriptor, held in self._held.items():
            if held.pid == pid:
                held.tether.send(wire.ProcessExited(exit_code))
                self._held.pop(descriptor).tether.close()
                return

    def drop(self, tethers: Iterable[Tether]) -> None:
        """Lets go of relays that the bot has hung up."""
        for tether in tethers:
            if (held := self._held.get(tether.descriptor)) and held.tether is tether:
                if not held.outlives_relay:
                    _hang_up(held)
                self._held.pop(tether.descriptor).tether.close()

    def hang_up(self, *, only_terminals: bool = False) -> None:
        for held in self._held.values():
            if held.has_terminal or not only_terminals:
                _hang_up(held)

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1].tether.close()

    def _start(self, tether: Tether, request: wire.StartProcess, *streams: int) -> int:
        first, has_terminal = self._first, request.window_size is not None
        with closing(Ends()) as ends:
            with acting_as(first.identity):
                if request.window_size:
                    ends.add_terminal(request.window_size)
                else:
                    ends.add_pipes(*streams)
            process = first._replace(
                command=request.command,
                env=first.env | request.env,
                streams=first.streams | ends.for_process,
                has_terminal=has_terminal,
            )
            pid = self._spawn(process)
            tether.send(wire.Started(), ends.for_bot)
        self._held[tether.descriptor] = _Held(tether, pid, has_terminal)
        return pid

    def _make_sockets(self, tether: Tether) -> None:
        with closing(Ends()) as ends:
            with acting_as(self._first.identity):
                ends.add_sockets()
            tether.send(wire.Started(), ends.for_bot)
        self._held[tether.descriptor] = _Held(tether, None, False)


def _hang_up(held: _Held) -> None:
    """Does to the process's group what the loss of a terminal does."""
    if held.pid:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(held.pid, signal.SIGHUP)
            os.killpg(held.pid, signal.SIGCONT)
