"""When the host or the bot's container runs short of memory, one task goes, and never the bot.

Left to itself the kernel kills the largest process, whatever its task reserved, and under
Kubernetes it kills the whole container. So the bot acts shortly before the kernel would.
"""

import asyncio
from contextlib import suppress
from typing import NamedTuple

import psutil
import structlog

from slotwise.bot.attempt import ClaimedAttempt, StopRequest
from slotwise.bot.cgroups import memory_limits
from slotwise.bot.keeper.memory import held_bytes
from slotwise.bot.keeper.tree import descendants
from slotwise.bot.keeper_control.handle import KeeperHandle
from slotwise.common.units import format_mebibytes
from slotwise.v1.task_pb2 import Attempt

log = structlog.get_logger()

_MEBIBYTE = 2**20
_MARGIN_SHARE = 1 / 32
_MIN_MARGIN_BYTES = 32 * _MEBIBYTE
_MAX_MARGIN_BYTES = 1024 * _MEBIBYTE
# The next look comes before commands that fill memory this fast could use up what is left.
_FILL_BYTES_PER_SECOND = 4 * 2**30
_MIN_PAUSE_SECONDS = 0.01
_MAX_PAUSE_SECONDS = 1.0
_MAX_DYING_SECONDS = 5.0
_MAX_OOM_SCORE = 1000


class _Room(NamedTuple):
    """What is left of the host's memory, or of a cgroup's."""

    free_bytes: float
    total_bytes: int
    kills_all: bool

    @property
    def margin_bytes(self) -> float:
        """With less than this free, it is short."""
        return min(max(self.total_bytes * _MARGIN_SHARE, _MIN_MARGIN_BYTES), _MAX_MARGIN_BYTES)


class ShortageGuard:
    def __init__(self) -> None:
        self._limits = memory_limits()
        self._total_bytes = min(
            [psutil.virtual_memory().total, *(one.limit_bytes for one in self._limits)]
        )
        self._running: dict[ClaimedAttempt, KeeperHandle] = {}
        self._has_work = asyncio.Event()

    def oom_score(self, attempt: ClaimedAttempt) -> int:
        """Returns the `oom_score_adj` for a command, in case the kernel has to choose after all.

        The kernel adds that many thousandths of all memory to a process's size. Taking off the
        reservation ranks processes by how far they are over it, and all of them before the bot.
        """
        share = _reserved_bytes(attempt) / self._total_bytes
        return max(1, round(_MAX_OOM_SCORE * (1 - share)))

    def watch(self, attempt: ClaimedAttempt, keeper: KeeperHandle) -> None:
        self._running[attempt] = keeper
        self._has_work.set()

    def forget(self, attempt: ClaimedAttempt) -> None:
        del self._running[attempt]

    async def watch_forever(self) -> None:
        while True:
            if not self._running:
                self._has_work.clear()
                await self._has_work.wait()
            pause_seconds = _MAX_PAUSE_SECONDS
            # With no descriptors to spare nothing can be read, and the kernel is left to choose.
            with suppress(OSError):
                pause_seconds = await self._look()
            await asyncio.sleep(pause_seconds)

    async def _look(self) -> float:
        """Ends a task if memory is short. Returns the seconds until the next look."""
        rooms = self._rooms()
        short = [room for room in rooms if room.free_bytes < room.margin_bytes]
        if short and not await self._end_one(short):
            return _MAX_PAUSE_SECONDS
        spare_bytes = min(room.free_bytes - room.margin_bytes for room in rooms)
        seconds = spare_bytes / _FILL_BYTES_PER_SECOND
        return min(max(seconds, _MIN_PAUSE_SECONDS), _MAX_PAUSE_SECONDS)

    def _rooms(self) -> list[_Room]:
        host, swap_bytes = psutil.virtual_memory(), psutil.swap_memory().free
        rooms = [_Room(host.available + swap_bytes, host.total, kills_all=False)]
        for one in self._limits:
            # Some sandboxes give a limit and no figures.
            with suppress(OSError, KeyError):
                rooms.append(_Room(one.room_bytes(swap_bytes), one.limit_bytes, one.kills_all))
        return rooms

    async def _end_one(self, short: list[_Room]) -> bool:
        """Ends the task that is furthest over its reservation. Returns whether there was one."""
        used = {
            attempt: held_bytes(descendants(keeper.pid, keeper.mark))
            for attempt, keeper in self._running.items()
        }
        over = {one: size - _reserved_bytes(one) for one, size in used.items() if size}
        if not any(room.kills_all for room in short):
            # The shortage may be another program's doing, which ending small tasks would not cure.
            margin_bytes = min(room.margin_bytes for room in short)
            over = {one: size for one, size in over.items() if size >= margin_bytes}
        if not over:
            return False
        victim = max(over, key=over.__getitem__)
        await self._kill(victim, used[victim])
        return True

    async def _kill(self, attempt: ClaimedAttempt, used_bytes: int) -> None:
        used = format_mebibytes(-(-used_bytes // _MEBIBYTE))
        reserved = format_mebibytes(_reserved_bytes(attempt) // _MEBIBYTE)
        message = (
            f"killed as its host ran short of memory: it used {used}, and had reserved "
            f"{reserved if _reserved_bytes(attempt) else 'none'}; reserve with rusage[mem=...]"
        )
        log.warning("memory is short; killing a task", task=attempt.task_id, used=used)
        attempt.request_stop(StopRequest(Attempt.FAILED, message, max_grace_seconds=0))
        # Its memory is free only once it is gone, and no other task may be ended for that.
        for _ in range(round(_MAX_DYING_SECONDS / _MIN_PAUSE_SECONDS)):
            await asyncio.sleep(_MIN_PAUSE_SECONDS)
            if attempt not in self._running:
                return


def _reserved_bytes(attempt: ClaimedAttempt) -> int:
    return attempt.reserved("mem") * _MEBIBYTE
