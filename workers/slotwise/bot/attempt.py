"""What `protocol` and `running` share: a claimed attempt, and the interface that runs it."""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from slotwise.bot.keeper import wire
from slotwise.bot.output import OutputQueue
from slotwise.common.waiting import wait_for
from slotwise.v1.attempts_pb2 import AttemptRef
from slotwise.v1.scheduling_pb2 import Eviction, Placement
from slotwise.v1.task_pb2 import Attempt, Task


@dataclass(frozen=True, slots=True)
class StopRequest:
    """A request to end a command early, with the state that its attempt is then reported in."""

    state: Attempt.State.ValueType
    message: str = ""
    eviction: Eviction | None = None
    max_grace_seconds: float = float("inf")
    ends_gang: bool = False
    """The stop began on this bot, so the rest of the gang must be told."""

    def result(self) -> Attempt:
        return Attempt(state=self.state, message=self.message, eviction=self.eviction)


class ProcessControl(Protocol):
    """What reaches an attempt's processes on this host, which is their keeper."""

    def tell(self, message: wire.ControlMessage) -> None: ...

    def measure(self) -> Awaitable[wire.CommandUse]: ...

    def offer(self, tether: socket.socket, request: wire.WithTether) -> bool: ...


@dataclass(slots=True, eq=False)
class ClaimedAttempt:
    """One claimed attempt, or this host's part of it."""

    task: Task
    """An array's elements share this message, so use `task_id` and not its `id`."""
    task_id: str
    token: str
    number: int
    placement: Placement
    output: OutputQueue
    slice_index: int = 0
    claimed_at: float = field(default_factory=time.monotonic)
    stop: StopRequest | None = None
    on_stop: Callable[[StopRequest], object] | None = None
    """The runner sets this while it has something that a stop must interrupt."""
    session: str = ""
    lease_id: str = ""
    record: dict[str, Any] | None = None
    """The attempt's record from the outbox, if its command ran under an earlier bot."""
    is_position_unsent: Callable[[], bool] = lambda: False
    """Says whether the output's latest position has yet to be sent to the keeper."""
    on_close: list[Callable[[], object]] = field(default_factory=list)
    command_ended: bool = False
    is_given_up: bool = False
    """The service refused its output while the command ran."""
    delivered_bytes: int = 0
    """The bytes of output and files sent so far. A leaving bot waits while this rises."""
    obeyed: set[int] = field(default_factory=set)
    """The ids of the instructions that it has had."""
    processes: ProcessControl | None = None
    """Set while a keeper has processes of the attempt."""
    early_messages: list[wire.ControlMessage] = field(default_factory=list)
    """What the keeper is to be told as soon as there is one."""
    has_relay: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when the relay comes that an interactive command or a member on standby waits for."""
    client_input: tuple[socket.socket, wire.StartProcess] | None = None
    """The tether of an interactive command's relay, and the request to send with it."""
    why_not_run: str = ""
    """Why a member on standby could not start its relays' processes, or lost them."""
    open_relays: int = 0
    is_closed: bool = False
    addresses: tuple[str, ...] = ()
    """Of a gang: where each member's host is reached, in rank order."""
    meeting_port: int = 0
    """Of a gang: a port that was free on the first host."""
    stands_by: bool = False
    """It only holds this host, for a command that runs on another."""

    @property
    def is_interactive(self) -> bool:
        return (self.task.interactive or self.task.tty) and not self.placement.rank

    def reserved(self, resource: str) -> int:
        """Returns how much of the resource it has on this host."""
        hosts = self.placement.allocation.hosts
        return hosts[self.placement.rank].resources.get(resource, 0) if hosts else 0

    def ref(self) -> AttemptRef:
        return AttemptRef(
            task_id=self.task_id,
            attempt_token=self.token,
            even_if_late=self.command_ended or self.is_given_up,
        )

    def close(self) -> None:
        """Frees what the attempt holds, once the farm has taken its result or refused it."""
        self.is_closed = True
        while self.on_close:
            self.on_close.pop()()
        self.output.close()

    def request_stop(self, stop: StopRequest) -> None:
        """Stops the command. The first request is reported; a later one only shortens the grace."""
        self.stop = self.stop or stop
        if self.on_stop:
            self.on_stop(stop)

    async def wait_for_relay(self, seconds: float | None = None) -> bool:
        """Returns whether one came before the time was up and before a stop."""
        self.on_stop = lambda _: self.has_relay.set()
        if not self.stop:
            await wait_for(self.has_relay, seconds)
        self.on_stop = None
        return self.has_relay.is_set() and not self.stop

    async def stopped(self) -> StopRequest:
        asked = asyncio.Event()
        self.on_stop = lambda _: asked.set()
        while self.stop is None:
            await asked.wait()
        return self.stop


class AttemptRunner(Protocol):
    async def run(self, attempt: ClaimedAttempt) -> Attempt:
        """Runs the command, and returns the result once it is gone and its files are stored."""

    async def trouble(self) -> str | None:
        """Returns what would keep the runner from setting up a task now, if anything."""
