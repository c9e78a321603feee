"""The bot's side of a keeper's custody of a result."""

import asyncio

from slotwise.bot.attempt import ClaimedAttempt, StopRequest
from slotwise.bot.keeper import wire
from slotwise.bot.keeper.files import custody
from slotwise.bot.keeper_control.handle import KeeperHandle
from slotwise.bot.keeper_control.supply import KeeperSupply
from slotwise.bot.output import OutputPosition

_WRITE_DOWN_SECONDS = 1.0
"""A result that is not delivered by then goes to the disk, where it also outlasts its keeper."""


class Custodian:
    """Keeps a keeper informed of one attempt, and away from other work until that is closed."""

    def __init__(
        self, attempt: ClaimedAttempt, path: str, keeper: KeeperHandle, keepers: KeeperSupply
    ) -> None:
        self._attempt = attempt
        self._path = path
        self._keeper = keeper
        self._keepers = keepers
        self._timer: asyncio.TimerHandle | None = None
        self._may_have_files = self._is_retired = False
        attempt.output.path = path + custody.OUTPUT
        attempt.output.on_position = self._tell_position
        attempt.is_position_unsent = lambda: keeper.has_unsent
        attempt.on_close.append(self._release)

    def stop_command(self, stop: StopRequest) -> None:
        reason = (self._attempt.stop or stop).result()
        is_eviction = reason.state == reason.EVICTED
        self._keeper.tell(
            wire.StopCommand(stop.max_grace_seconds, reason.SerializeToString(), is_eviction)
        )

    def write_down_soon(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_WRITE_DOWN_SECONDS, self._write_down)

    async def retire_keeper(self) -> None:
        self._may_have_files = self._is_retired = True
        await self._keepers.retire(self._keeper)

    def _tell_position(self, position: OutputPosition) -> None:
        self._keeper.tell(wire.OutputMoved(position._asdict()))

    def _write_down(self) -> None:
        self._may_have_files = True
        self._keeper.tell(wire.WriteRecord())

    def _release(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._attempt.output.on_position = None
        self._keeper.tell_later(wire.ForgetRecord())
        if self._may_have_files or self._attempt.output.has_file:
            self._keeper.flush()
            custody.remove_entry(self._path)
        if not self._is_retired:
            self._keepers.release(self._keeper)
