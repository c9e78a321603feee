"""Samples of the pool's load, from which the dashboard draws its charts."""

import asyncio
import contextlib
from datetime import timedelta

from slotwise.backend.leader.loop import Leader
from slotwise.backend.settings import BackendSettings
from slotwise.backend.state.pool import State
from slotwise.db.database import OUTAGE_ERRORS, Database

KEPT_FOR = timedelta(days=7)

_ADD = """
    WITH old AS (DELETE FROM pool_sample WHERE pool = %s AND sampled_at < now() - %s)
    INSERT INTO pool_sample (pool, sampled_at, slots, slots_used, pending, oldest_wait_seconds)
    VALUES (%s, now(), %s, %s, %s, %s) ON CONFLICT DO NOTHING
"""


async def keep_samples(leader: Leader, database: Database, settings: BackendSettings) -> None:
    while True:
        await asyncio.sleep(settings.sample_interval)
        sample = await leader.ask(_sample)
        with contextlib.suppress(*OUTAGE_ERRORS):
            await database.run(_ADD, settings.pool, KEPT_FOR, settings.pool, *sample)


def _sample(state: State) -> tuple[int, int, int, float]:
    roots = [queue for queue in state.core.queues(state.now_ms) if not queue.parent]
    slots = sum(bot.host.resources.get("slots", 0) for bot in state.bots.values() if bot.session)
    return (
        slots,
        min(slots, sum(queue.used.get("slots", 0) for queue in roots)),
        sum(queue.pending for queue in roots),
        max(queue.oldest_wait_ms for queue in roots) / 1000,
    )
