"""What the API tells Prometheus about the stored state.

It is read on a timer, so a scrape costs the database nothing, however many scrapers there are.
"""

import asyncio
import time

import structlog
from prometheus_client import Gauge

from slotwise.db.database import Database
from slotwise.tasks.queries.status import stored_status
from slotwise.tasks.store.rows import seconds_of

log = structlog.get_logger()

_INTERVAL_SECONDS = 15.0
# Counting a huge backlog is slow, so it is done less often: for at most this share of the time.
_MAX_DUTY = 0.02


class StateMetrics:
    """Made only by the API, since a gauge that another role left at zero would mislead."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._tasks = Gauge("slotwise_tasks", "Unfinished tasks and elements.", ["state"])
        self._items = Gauge("slotwise_push_queue_items", "Items on the push queue.")
        self._age = Gauge("slotwise_push_queue_age_seconds", "The age of its oldest item.")
        self._dead = Gauge("slotwise_dead_letters", "Items that failed for good.")
        self._led = Gauge("slotwise_pool_has_leader", "1 while a backend leads it.", ["pool"])
        self._can_store = Gauge("slotwise_can_store", "1 while the database takes writes.")
        self._has_worker = Gauge("slotwise_has_worker", "1 while a worker runs.")
        self._read_at = Gauge(
            "slotwise_state_read_timestamp_seconds", "When these gauges were last read."
        )

    async def run(self) -> None:
        while True:
            started = time.monotonic()
            try:
                await self._read()
            except Exception as error:
                log.warning("could not read the state for metrics", error=str(error))
                started = time.monotonic()
            await asyncio.sleep(max(_INTERVAL_SECONDS, (time.monotonic() - started) / _MAX_DUTY))

    async def _read(self) -> None:
        self._can_store.set(await self._database.storage.trouble() is None)
        status = await stored_status(self._database)
        self._has_worker.set(status.has_worker)
        for state, count in status.tasks.items():
            self._tasks.labels(state).set(count)
        for backend in status.backends:
            self._led.labels(backend.pool).set(backend.alive)
        self._items.set(status.push_queue_items)
        self._age.set(seconds_of(status.push_queue_age))
        self._dead.set(status.dead_letters)
        self._read_at.set_to_current_time()
