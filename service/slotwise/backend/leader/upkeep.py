"""The leader's background jobs."""

import asyncio
import contextlib
from collections import Counter
from functools import partial

from slotwise.backend import metrics
from slotwise.backend.bots import sessions
from slotwise.backend.bots.status import bot_state
from slotwise.backend.leader.demand import DemandSurveyor
from slotwise.backend.leader.loop import Leader
from slotwise.backend.settings import BackendSettings
from slotwise.backend.state.pool import PoolState, ms
from slotwise.backend.store import retention
from slotwise.backend.store.archive import Archive
from slotwise.backend.store.samples import LoadSample, add_sample
from slotwise.db.database import OUTAGE_ERRORS, Database
from slotwise.scheduler.model.views import QueueView, UnmetDemand
from slotwise.server.roll_call import RollCall
from slotwise.v1 import pools_pb2

_DELETE_SECONDS = 10.0
_GAUGE_SECONDS = 5.0
_ALWAYS_REPORTED = ("slots", "mem", "gpu")
_ROLL_CALL_SECONDS = 1.0
_LONGEST_EXCUSE_MS = 24 * 3_600_000
"""The most silence that is excused, so that a backend with no API still notices dead bots."""


async def delete_old_rows(database: Database, settings: BackendSettings, leader: Leader) -> None:
    term = leader.term
    archive = Archive(database, settings.pool)
    max_bytes = settings.recording_max_mib * 2**20
    while True:
        await asyncio.sleep(
            min(_DELETE_SECONDS, settings.ended_retention, settings.recording_retention)
        )
        ended_before_ms = term.now_ms() - ms(settings.ended_retention)
        recorded_before_ms = term.now_ms() - ms(settings.recording_retention)
        with contextlib.suppress(*OUTAGE_ERRORS):
            while deletion := await retention.deletion(database, settings.pool, ended_before_ms):
                await term.commit(deletion)
            leader.ended_ids.note_deleted(ended_before_ms)
            while deletion := await archive.deletion(recorded_before_ms, max_bytes):
                await term.commit(deletion)


async def excuse_bots_while_no_api_is_up(
    leader: Leader, roll_call: RollCall, settings: BackendSettings
) -> None:
    """Stops counting bots' silence while no API is up to tell them where the new leader is."""
    seconds = min(_ROLL_CALL_SECONDS, settings.session_timeout / 4)
    excused_ms = 0
    while excused_ms < _LONGEST_EXCUSE_MS and await leader.ask(
        lambda state: bool(state.regrouping.unheard)
    ):
        since_ms = leader.term.awake_ms()
        if not await roll_call.call(seconds):
            spell_ms = leader.term.awake_ms() - since_ms
            excused_ms += spell_ms
            await leader.hear_bot(partial(sessions.excuse_unheard, spell_ms=spell_ms))
    await asyncio.Future()


async def update_gauges(leader: Leader, settings: BackendSettings) -> None:
    if not settings.metrics_listen:
        await asyncio.Future()
    surveyor = DemandSurveyor()
    try:
        while True:
            demand = await surveyor.unmet_demand(leader)
            await leader.ask(partial(_set_gauges, demand=demand))
            await asyncio.sleep(_GAUGE_SECONDS)
    finally:
        _clear_gauges()


def _clear_gauges() -> None:
    for gauge in metrics.POOL_GAUGES:
        gauge.clear()


def _set_gauges(state: PoolState, demand: UnmetDemand) -> None:
    pool = state.settings.pool
    queues = state.core.queues(state.now_ms)
    counts = Counter(bot_state(bot) for bot in state.bots.values())
    _clear_gauges()
    _set_amounts(state, queues, demand)
    for queue in queues:
        metrics.PENDING.labels(pool, queue.name).set(queue.pending)
        metrics.RUNNING.labels(pool, queue.name).set(queue.running)
        metrics.OLDEST_WAIT.labels(pool, queue.name).set(queue.oldest_wait_ms / 1000)
    for name, value in pools_pb2.Bot.State.items():
        if value:
            metrics.BOTS.labels(pool, name.lower()).set(counts[value])


def _set_amounts(state: PoolState, queues: list[QueueView], demand: UnmetDemand) -> None:
    """A resource that the pool knows is reported at 0 too, so that a query of it has an answer."""
    pool = state.settings.pool
    capacity = Counter({shared.resource: shared.total for shared in state.core.shared()})
    for bot in state.bots.values():
        if bot.session:
            capacity.update(bot.host.resources)
    known = {*_ALWAYS_REPORTED, *state.configuration.row.known_resources, *capacity}
    for name in known:
        used = sum(queue.used.get(name, 0) for queue in queues if not queue.parent)
        metrics.CAPACITY.labels(pool, name).set(capacity[name])
        metrics.USED.labels(pool, name).set(used)
    for name in known.union(demand.unmet):
        if not state.core.farm.is_shared(name):
            metrics.UNMET.labels(pool, name).set(demand.unmet.get(name, 0))
            metrics.UNMATCHED.labels(pool, name).set(demand.unmatched.get(name, 0))
    for queue in queues:
        for name, amount in queue.used.items():
            metrics.QUEUE_USED.labels(pool, queue.name, name).set(amount)


async def keep_samples(leader: Leader, database: Database, settings: BackendSettings) -> None:
    """Stores samples of the pool's load, from which the dashboard draws its charts."""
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
        slots_used=min(slots, int(sum(queue.used.get("slots", 0) for queue in roots))),
        pending=sum(queue.pending for queue in roots),
        oldest_wait_seconds=max(queue.oldest_wait_ms for queue in roots) / 1000,
    )
