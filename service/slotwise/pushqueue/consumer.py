"""A worker's loop: take a batch from each lane, have it handled, settle it."""

import asyncio
import contextlib
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import structlog

from slotwise.common.backoff import doubling_delay
from slotwise.common.waiting import wait_for
from slotwise.db.database import OUTAGE_ERRORS, Database
from slotwise.db.notifications import Channel, Listener
from slotwise.pushqueue.outcomes import Item, Outcome, Verdict
from slotwise.pushqueue.store.leases import Settlement, end_backoffs, exchange

log = structlog.get_logger()

Handler = Callable[[list[Item]], Awaitable[Sequence[Verdict]]]
"""A handler gives a verdict for each item, in order. It neither raises nor hangs."""

BATCH_SIZE = 500
POLL_SECONDS = 1.0
FIRST_BACKOFF_SECONDS = 0.2
MAX_BACKOFF_SECONDS = 30.0
_MAX_PAUSE_SECONDS = 2.0
_GATHER_SECONDS_PER_ITEM = 0.003
_MAX_GATHER_SECONDS = 0.1
_SHUTDOWN_GRACE_SECONDS = 2.0
_SHUTDOWN_LIMIT_SECONDS = 5.0


def backoff_seconds(failures: int, most: float = MAX_BACKOFF_SECONDS) -> float:
    return doubling_delay(failures, FIRST_BACKOFF_SECONDS, most) * random.uniform(0.5, 1)


def gather_seconds(taken: int) -> float:
    """How long after a batch of this size the next may be taken.

    A batch costs the whole farm as much as some thirty tasks do, so a fast stream of single tasks
    is gathered into fewer. A lone item is followed by no wait, and neither is a backlog.
    """
    if taken >= BATCH_SIZE:
        return 0
    return min(_MAX_GATHER_SECONDS, (taken - 1) * _GATHER_SECONDS_PER_ITEM)


@dataclass(slots=True)
class _Batch:
    items: list[Item]
    handling: asyncio.Future[Sequence[Verdict]]
    leased_at: float


@dataclass(slots=True)
class _Outage:
    """The pause of a lane whose backend is down, which saves retrying its whole backlog."""

    failures: int = 0
    paused_until: float = 0


class Consumer:
    """The loop that drains the push queue, with at most one batch under way for each lane."""

    def __init__(
        self, database: Database, listener: Listener, handle: Handler, lease_seconds: float
    ) -> None:
        self._database = database
        self._handle = handle
        self._lease_seconds = lease_seconds
        self._wake = asyncio.Event()
        self._batches: dict[str, _Batch] = {}
        self._outages: dict[str, _Outage] = {}
        self._settlement = Settlement()
        self._backend_returned = False
        self._database_down = False
        self._gather_until = 0.0
        listener.subscribe(Channel.PUSH_QUEUE, self._wake.set)
        listener.subscribe(Channel.POOLS, self._on_pools_changed)

    async def run(self, stop: asyncio.Event) -> None:
        """Serves until `stop`, then gives back whatever it could not finish in a moment."""
        serving = asyncio.create_task(self._serve(stop))
        serving.add_done_callback(lambda _: stop.set())
        try:
            await stop.wait()
            self._wake.set()
            with contextlib.suppress(TimeoutError, *OUTAGE_ERRORS):
                async with asyncio.timeout(_SHUTDOWN_LIMIT_SECONDS):
                    await serving
                    await self._wind_down()
        finally:
            serving.cancel()
            for batch in self._batches.values():
                batch.handling.cancel()

    async def _serve(self, stop: asyncio.Event) -> None:
        while not stop.is_set():
            self._wake.clear()
            self._collect()
            rest_seconds = self._rest_seconds()
            try:
                await self._turn()
                self._database_down = False
            except OUTAGE_ERRORS as error:
                if not self._database_down:
                    log.warning("cannot reach the push queue", error=str(error))
                self._database_down = True
                rest_seconds = FIRST_BACKOFF_SECONDS
            await wait_for(self._wake, rest_seconds)
            if (seconds := self._gather_until - time.monotonic()) > 0:
                await asyncio.sleep(seconds)

    async def _turn(self) -> None:
        now = time.monotonic()
        self._renew_leases(now)
        paused = [lane for lane, outage in self._outages.items() if outage.paused_until > now]
        items = await exchange(
            self._database,
            self._settlement,
            batch_size=BATCH_SIZE,
            lease_seconds=self._lease_seconds,
            closed_lanes=[*self._batches, *paused],
        )
        self._settlement = Settlement()
        self._start(items, now)
        self._gather_until = now + gather_seconds(len(items))
        if self._backend_returned:
            self._backend_returned = False
            await end_backoffs(self._database)
            self._wake.set()

    def _start(self, items: list[Item], leased_at: float) -> None:
        by_lane = defaultdict(list)
        for item in items:
            by_lane[item.lane].append(item)
        for lane, batch in by_lane.items():
            handling = asyncio.ensure_future(self._handle(batch))
            handling.add_done_callback(lambda _: self._wake.set())
            self._batches[lane] = _Batch(batch, handling, leased_at)

    def _collect(self) -> None:
        for lane, batch in list(self._batches.items()):
            if batch.handling.done():
                del self._batches[lane]
                self._settle(lane, batch.items, batch.handling.result())

    def _settle(self, lane: str, items: list[Item], verdicts: Sequence[Verdict]) -> None:
        backend_down = False
        for item, verdict in zip(items, verdicts, strict=True):
            if verdict.outcome is Outcome.TRANSIENT:
                self._settlement.back_off(item, backoff_seconds(item.tries))
                backend_down |= verdict.backend_down
            elif verdict.outcome is Outcome.FATAL:
                self._settlement.bury(item, f"{verdict.code}: {verdict.message}")
            elif verdict.outcome is Outcome.UNTRIED:
                self._settlement.set_lease(item, 0)
            else:
                self._settlement.delete(item)
        if backend_down:
            outage = self._outages.setdefault(lane, _Outage())
            outage.failures += 1
            pause_seconds = backoff_seconds(outage.failures, _MAX_PAUSE_SECONDS)
            outage.paused_until = time.monotonic() + pause_seconds
        elif self._outages.pop(lane, None):
            self._backend_returned = True

    def _renew_leases(self, now: float) -> None:
        """Extends the leases. They are short, so that a dead worker's items soon move on."""
        for batch in self._batches.values():
            if now - batch.leased_at > self._lease_seconds / 3:
                batch.leased_at = now
                for item in batch.items:
                    self._settlement.set_lease(item, self._lease_seconds)

    def _rest_seconds(self) -> float:
        now = time.monotonic()
        return min(
            POLL_SECONDS,
            self._lease_seconds / 3,
            self._settlement.shortest_backoff_seconds,
            *(one.paused_until - now for one in self._outages.values() if one.paused_until > now),
        )

    def _on_pools_changed(self) -> None:
        for outage in self._outages.values():
            outage.paused_until = 0
        self._backend_returned = True
        self._wake.set()

    async def _wind_down(self) -> None:
        if self._batches:
            under_way = [batch.handling for batch in self._batches.values()]
            await asyncio.wait(under_way, timeout=_SHUTDOWN_GRACE_SECONDS)
        self._collect()
        for batch in self._batches.values():
            batch.handling.cancel()
            for item in batch.items:
                self._settlement.set_lease(item, 0)
        await exchange(self._database, self._settlement, batch_size=0)
