"""Where the bot's two halves meet: the protocol hands a `ClaimedAttempt` to a `AttemptRunner`."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from slotwise.bot.output import OutputQueue
from slotwise.v1.attempts_pb2 import AttemptRef
from slotwise.v1.scheduling_pb2 import Eviction, Placement
from slotwise.v1.task_pb2 import Attempt, Task


@dataclass(frozen=True, slots=True)
class StopRequest:
    """Why a command must end early, and how its attempt is then reported."""

    state: Attempt.State.ValueType
    message: str = ""
    eviction: Eviction | None = None
    max_grace_seconds: float = float("inf")
    ends_gang: bool = False
    """The reason is this bot's own, so the other members have yet to hear of it."""

    def result(self) -> Attempt:
        return Attempt(state=self.state, message=self.message, eviction=self.eviction)


@dataclass(slots=True, eq=False)
class ClaimedAttempt:
    """One claimed attempt, or this host's part of it."""

    task: Task
    """Shared by the elements of an array, so its `id` is not this attempt's."""
    task_id: str
    token: str
    number: int
    placement: Placement
    output: OutputQueue
    stop: StopRequest | None = None
    on_stop: Callable[[StopRequest], object] | None = None
    """The runner's, to set while it has something to interrupt."""
    session: str = ""
    lease_id: str = ""
    record: dict[str, Any] | None = None
    """From the outbox, if the command ran under an earlier bot."""
    is_position_unsent: Callable[[], bool] = lambda: False
    """Whether the last word on the output's position has yet to leave this process."""
    on_close: list[Callable[[], object]] = field(default_factory=list)
    command_ended: bool = False
    is_given_up: bool = False
    """The service refused its output while the command ran."""
    delivered_bytes: int = 0
    """Rises for as long as its output and files are getting through."""

    def ref(self) -> AttemptRef:
        return AttemptRef(
            task_id=self.task_id,
            attempt_token=self.token,
            even_if_late=self.command_ended or self.is_given_up,
        )

    def close(self) -> None:
        """The farm has the result, or has refused it for good."""
        while self.on_close:
            self.on_close.pop()()
        self.output.close()

    def request_stop(self, stop: StopRequest) -> None:
        """The first reason is the one reported. A later one can only shorten the grace period."""
        self.stop = self.stop or stop
        if self.on_stop:
            self.on_stop(stop)

    async def stopped(self) -> StopRequest:
        asked = asyncio.Event()
        self.on_stop = lambda _: asked.set()
        while self.stop is None:
            await asked.wait()
        return self.stop


class AttemptRunner(Protocol):
    async def run(self, attempt: ClaimedAttempt) -> Attempt:
        """Returns how it went, once nothing of the command is left and its files are stored."""

    async def trouble(self) -> str | None:
        """What would keep it from setting up a task now, if anything."""
