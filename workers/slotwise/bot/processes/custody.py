"""The bot's side of a keeper's custody of a result."""

import asyncio

from slotwise.bot.job import Job, Stop
from slotwise.bot.keeper import custody, wire
from slotwise.bot.output import Position
from slotwise.bot.processes.keepers import Keeper, Keepers

_WRITE_DOWN_SECONDS = 1.0
"""A result that is not delivered by then goes to the disk, where it also outlasts its keeper."""


class Custodian:
    """Keeps a keeper informed of one job, and away from other work until that job is closed."""

    def __init__(self, job: Job, path: str, keeper: Keeper, keepers: Keepers) -> None:
        self._job = job
        self._path = path
        self._keeper = keeper
        self._keepers = keepers
        self._timer: asyncio.TimerHandle | None = None
        self._may_have_files = self._is_retired = False
        job.output.path = path + custody.OUTPUT
        job.output.on_position = self._tell_position
        job.is_position_unsent = lambda: keeper.has_unsent
        job.on_close.append(self._release)

    def stop_command(self, stop: Stop) -> None:
        reason = (self._job.stop or stop).result()
        self._keeper.tell(wire.STOP_REASON, reason.SerializeToString())
        self._keeper.tell(wire.STOP, stop.max_grace_seconds)

    def write_down_soon(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_WRITE_DOWN_SECONDS, self._write_down)

    async def retire_keeper(self) -> None:
        self._may_have_files = self._is_retired = True
        await self._keepers.retire(self._keeper)

    def _tell_position(self, position: Position) -> None:
        self._keeper.tell(wire.POSITION, position._asdict())

    def _write_down(self) -> None:
        self._may_have_files = True
        self._keeper.tell(wire.WRITE_DOWN)

    def _release(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._job.output.on_position = None
        self._keeper.tell(wire.FORGET)
        if self._may_have_files or self._job.output.has_file:
            custody.remove_entry(self._path)
        if not self._is_retired:
            self._keepers.release(self._keeper)
