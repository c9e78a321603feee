"""Samples of the pool's load, from which the dashboard draws its charts."""

import asyncio
import contextlib

from slotwise.backend.leader.loop import Leader
from slotwise.backend.settings import BackendSettings
from slotwise.backend.state.pool import PoolState
from slotwise.backend.store.samples import LoadSample, add_sample
from slotwise.db.database import OUTAGE_ERRORS, Database


async def keep_samples(leader: Leader, database: Database, settings: BackendSettings) -> None:
    while True:
        await asyncio.sleep(settings.sample_interval)
        sample = await leader.ask(_sample)
        with contextlib.suppress(*OUTAGE_ERRORS):
            await add_sample(database, settings.pool, sample)


def _sample(state: PoolState) -> LoadSample:
    roots = [queue for queue in state.core.queues(state.now_ms) if not queue.parent]
    slots = sum(bot.host.resources.get("slots", 0) for bot in state.bots.values() if bot.session)
    return LoadSample(
        slots=slots,
        slots_used=min(slots, sum(queue.used.get("slots", 0) for queue in roots)),
        pending=sum(queue.pending for queue in roots),
        oldest_wait_seconds=max(queue.oldest_wait_ms for queue in roots) / 1000,
    )
