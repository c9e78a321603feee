"""Leading a pool: an expiring row, whose epoch every write checks."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from slotwise.backend.store import leadership
from slotwise.db.bulk import Writes
from slotwise.db.database import OUTAGE_ERRORS, Database

_RENEWALS_PER_TIMEOUT = 4
_HUNG_TIMEOUTS = 10
"""Renewals stop if the leader's loop has not taken in their results for this many timeouts."""


class DeposedError(Exception):
    """This process no longer leads, or can't tell whether it does."""


class _Renewal(NamedTuple):
    asked_ms: int
    database_ms: int


def _monotonic_ms() -> int:
    return time.monotonic_ns() // 1_000_000


class Term:
    """One spell of leading a pool. It renews itself, fences commits, and keeps two clocks."""

    def __init__(self, database: Database, pool: str, epoch: int, timeout: float) -> None:
        self.epoch = epoch
        self._database = database
        self._pool = pool
        self._timeout = timeout
        self._sure_until_ms = 0
        self._renewed = asyncio.Event()
        self._offset_ms = -_monotonic_ms()
        self._lapsed_ms = 0

    def now_ms(self) -> int:
        """The database's clock, carried on by a monotonic one. It never steps back."""
        return _monotonic_ms() + self._offset_ms

    def awake_ms(self) -> int:
        """A monotonic clock that stops while the term is in doubt, so no bot is blamed for that."""
        return min(_monotonic_ms(), self._sure_until_ms) - self._lapsed_ms

    def advance_to(self, time_ms: int) -> None:
        self._offset_ms = max(self._offset_ms, time_ms - _monotonic_ms())

    def extend(self, asked_ms: int, database_ms: int) -> None:
        until_ms = asked_ms + round(self._timeout * 1000)
        if self._sure_until_ms:
            self._lapsed_ms += max(0, min(_monotonic_ms(), until_ms) - self._sure_until_ms)
        self._sure_until_ms = until_ms
        self.advance_to(database_ms)
        self._renewed.set()

    async def confirm(self) -> None:
        """After a freeze, waits to learn that nobody took over, since memory may be stale."""
        while _monotonic_ms() >= self._sure_until_ms:
            self._renewed.clear()
            await self._renewed.wait()

    async def keep(self) -> None:
        """Renews the term until that fails, and then raises `DeposedError`.

        Renewals have a thread and a connection of their own, so they wait for no tick. Their news
        does wait, which stops the awake clock while a long tick keeps the bots from being heard.
        """
        answers: asyncio.Queue[_Renewal | Exception] = asyncio.Queue()
        loop, over = asyncio.get_running_loop(), threading.Event()

        def tell(answer: _Renewal | Exception) -> None:
            loop.call_soon_threadsafe(answers.put_nowait, answer)

        # A daemon, because a renewal that hangs must not keep the process from exiting.
        renewing = threading.Thread(
            target=lambda: asyncio.run(self._renew(tell, over)), daemon=True
        )
        renewing.start()
        try:
            while True:
                answer = await answers.get()
                if isinstance(answer, _Renewal):
                    self.extend(*answer)
                else:
                    raise answer
        finally:
            over.set()

    async def _renew(
        self,
        tell: Callable[[_Renewal | Exception], object],
        over: threading.Event,
    ) -> None:
        """Runs in the renewing thread, whose loop has nothing else to do."""
        database = Database(self._database.url, connections=1)
        sure_until_ms = self._sure_until_ms
        try:
            while not over.wait(self._timeout / _RENEWALS_PER_TIMEOUT):
                asked_ms = _monotonic_ms()
                if sure_until_ms - self._sure_until_ms > _HUNG_TIMEOUTS * self._timeout * 1000:
                    raise DeposedError("its loop hung, so a standby may do better")
                try:
                    now_ms = await leadership.renew(database, self._pool, self.epoch, self._timeout)
                except OUTAGE_ERRORS as error:
                    if _monotonic_ms() >= sure_until_ms:
                        raise DeposedError(f"the database is not answering: {error}") from None
                    continue
                if now_ms is None:
                    raise DeposedError("another backend took over")
                sure_until_ms = asked_ms + round(self._timeout * 1000)
                tell(_Renewal(asked_ms, now_ms))
        except Exception as error:
            with contextlib.suppress(RuntimeError):  # The leader's loop has closed.
                tell(error)
        finally:
            await database.close()

    async def wait_for_silence(self) -> None:
        """Returns once the term has stayed in doubt, as it does while a renewal hangs.

        One look is not enough: after a freeze, the renewal needs its chance.
        """
        looks_in_doubt = 0
        while looks_in_doubt < 2:
            await asyncio.sleep(self._timeout / _RENEWALS_PER_TIMEOUT)
            looks_in_doubt = looks_in_doubt + 1 if _monotonic_ms() >= self._sure_until_ms else 0

    async def commit(self, writes: Writes) -> None:
        if not await leadership.commit(self._database, self._pool, self.epoch, writes):
            raise DeposedError("another backend took over")

    async def resign(self) -> None:
        await leadership.resign(self._database, self._pool, self.epoch)


class Candidate:
    """Starts a term when the pool has no other leader."""

    def __init__(self, database: Database, pool: str, address: str, timeout: float) -> None:
        self._database = database
        self._pool = pool
        self._address = address
        self._timeout = timeout
        self._own_epoch: int | None = None
        self._last_sight: tuple[object, float] = (None, 0.0)

    async def try_to_lead(self) -> Term | None:
        """Starts a term if it may. The new epoch shuts out commits in flight from the last term."""
        seen = await leadership.read(self._database, self._pool)
        # The address counts only at start-up, or two backends that share one would take turns.
        if self._own_epoch is None:
            ours = seen.address == self._address
        else:
            ours = seen.epoch == self._own_epoch
        if not (seen.expired or ours or self._has_stood_still((seen.epoch, seen.expires_at))):
            return None
        asked_ms = _monotonic_ms()
        taken = await leadership.take_over(
            self._database, self._pool, seen, self._address, self._timeout
        )
        if taken is None:
            return None
        self._own_epoch = taken.epoch
        term = Term(self._database, self._pool, taken.epoch, self._timeout)
        term.extend(asked_ms, taken.database_ms)
        return term

    def _has_stood_still(self, row: object) -> bool:
        """Notices a dead leader even if the database's clock has stepped back."""
        if row != self._last_sight[0]:
            self._last_sight = (row, time.monotonic())
        return time.monotonic() - self._last_sight[1] > self._timeout
