"""Rebuilding the leader's memory from the database."""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from slotwise.backend.bots import sessions
from slotwise.backend.leader.loop import Leader
from slotwise.backend.model import wire
from slotwise.backend.model.records import Bot, Holding, Reservation, Run
from slotwise.backend.model.requirements import Requirement, requirement_of
from slotwise.backend.model.validation import ShapeChecker
from slotwise.backend.parsing.parser import wait_for_all
from slotwise.backend.reservations import assignments, queueing
from slotwise.backend.settings import BackendSettings
from slotwise.backend.state.pool import State, ms
from slotwise.backend.store.archive import Archive
from slotwise.backend.store.changes import ValueKind
from slotwise.backend.store.reads import BotRow, ReservationRow, ValueRow
from slotwise.db.database import Database
from slotwise.farmfile.load import load_farm
from slotwise.recording.recorder import Recorder
from slotwise.remoteworkers import bots_pb2, reservations_pb2
from slotwise.scheduler.core import Core
from slotwise.scheduler.events import RunningJob, Snapshot
from slotwise.scheduler.plugins.load import check_plugins
from slotwise.v1.scheduling_pb2 import Revocation

Values = dict[str, dict[str, Any]]

_PARSE_SECONDS = 1.0
"""Requests that are not parsed by then join the scheduler later."""


def restore_reservation(row: ReservationRow, requirement: Requirement | None = None) -> Reservation:
    """What a placed one holds does not depend on its requirement, which `check` leaves out."""
    message = reservations_pb2.Reservation.FromString(row.body)
    created_ms = row.created_ms
    job = wire.job_of(row.id, message, created_ms, row.sequence, row.not_before_ms, requirement)
    timeouts = wire.timeouts_of(message, created_ms)
    reservation = Reservation(job, created_ms, timeouts, row.body, requirement)
    if row.placement is not None:
        assert row.started_ms is not None
        run = assignments.new_run(reservation, wire.allocation_of(row.placement), row.started_ms)
        for lease in run.leases:
            lease.sent = True
        if row.progress is not None:
            restore_run(run, json.loads(row.progress))
    return reservation


def restore_run(run: Run, progress: dict[str, Any]) -> None:
    for lease, (holding, awaited, revocation) in zip(run.leases, progress["leases"], strict=True):
        lease.holding, lease.awaited = Holding(holding), awaited
        if revocation is not None:
            lease.revocation = Revocation.FromString(bytes.fromhex(revocation))
    run.awaited = sum(lease.awaited for lease in run.leases)
    run.holding = sum(lease.holding is not Holding.NOTHING for lease in run.leases)
    if progress["outcome"] is not None:
        run.outcome = assignments.Outcome.FromString(bytes.fromhex(progress["outcome"]))
    run.ready, run.decided = progress["ready"], progress["decided"]
    run.settled, run.evicted_for = progress["settled"], progress["evicted_for"]
    run.hold_until_ms = progress["hold_until_ms"]


def restore_bot(row: BotRow) -> Bot:
    description = bots_pb2.BotSession.FromString(row.description)
    host = wire.host_of(row.name, description.worker)
    bot = Bot(row.name, row.token_id, description, host, row.session, row.last_seen_ms)
    bot.draining, bot.drain_deadline_ms = row.draining, row.drain_deadline_ms
    bot.lately_online = row.lately_online
    bot.in_core = replace(host, accepting=False) if row.session else None
    return bot


def restore_values(rows: Iterable[ValueRow]) -> Values:
    values: Values = defaultdict(dict)
    for row in rows:
        values[row.kind][row.key] = json.loads(row.value)
    return values


def snapshot_of(
    farm_text: str, reservations: Iterable[Reservation], bots: Iterable[Bot], values: Values
) -> Snapshot:
    pending, running = [], []
    for reservation in reservations:
        if run := reservation.run:
            gone = tuple(lease.host for lease in run.leases if lease.holding is Holding.NOTHING)
            running.append(
                RunningJob(reservation.job, run.allocation, run.started_ms, run.evicted_for, gone)
            )
        else:
            pending.append(reservation.job)
    return Snapshot(
        farm=load_farm(farm_text, check_plugins),
        hosts=tuple(bot.in_core for bot in bots if bot.in_core),
        pending=tuple(pending),
        running=tuple(running),
        stopped_queues=tuple(values[ValueKind.STOPPED_QUEUE]),
        shared_counts=values[ValueKind.SHARED_COUNT],
        memory=values[ValueKind.MEMORY],
    )


async def _load_reservations(leader: Leader) -> dict[str, Reservation]:
    reservations: dict[str, Reservation] = {}
    requirements: dict[str, Requirement] = {}
    async for rows in leader.reader.reservation_pages():
        digests = {row.requirement for row in rows if row.requirement} - requirements.keys()
        for digest, body in (await leader.reader.requirements(digests)).items():
            requirements[digest] = requirement_of(body)
        for row in rows:
            requirement = requirements.get(row.requirement) if row.requirement else None
            reservation = reservations[row.id] = restore_reservation(row, requirement)
            reservation.mark_stored(len(reservations))
            if reservation.run is None:
                shape = reservation.job.shape
                reservation.reading = leader.requests.read(shape.request, shape.user)
    return reservations


async def load(database: Database, settings: BackendSettings, leader: Leader) -> State:
    """Nobody else writes during the term, so the pages need no common snapshot."""
    pool, term = settings.pool, leader.term
    pool_row = await leader.reader.pool_row()
    values = restore_values(await leader.reader.values())
    bots = {row.name: restore_bot(row) for row in await leader.reader.bots()}
    reservations = await _load_reservations(leader)
    recorded_bytes, recorded_until_ms = await Archive(database, pool).end()
    term.advance_to(recorded_until_ms)
    await wait_for_all(
        {one.reading for one in reservations.values() if one.reading}, _PARSE_SECONDS
    )
    ready = []
    for reservation in reservations.values():
        if reservation.reading and reservation.reading.result is None:
            leader.unread.add(reservation, is_new=False)
        else:
            ready.append(reservation)

    def build() -> State:
        snapshot = snapshot_of(pool_row.farm_text, ready, bots.values(), values)
        core = Core.restore(snapshot, stopwatch=time.monotonic)
        for running in snapshot.running:
            term.advance_to(running.started_at_ms)
        now_ms = term.now_ms()
        state = State(
            settings=settings,
            core=core,
            recorder=Recorder(core, now_ms) if settings.recording else None,
            pool_row=pool_row,
            shapes=ShapeChecker(core.farm),
            reservations=reservations,
            unread=leader.unread,
            bots=bots,
            stopped_queues=set(snapshot.stopped_queues),
            recorded_bytes=recorded_bytes,
            now_ms=now_ms,
            awake_ms=term.awake_ms(),
        )
        _resume_reservations(state)
        return state

    # With a long queue this takes seconds, in which the loop must go on hearing of renewals.
    state = await asyncio.to_thread(build)
    state.now_ms, state.awake_ms = term.now_ms(), term.awake_ms()
    _resume_bots(state)
    state.learn_resources(state.core.known_resources())
    return state


def _resume_reservations(state: State) -> None:
    ready_timeout = max(state.core.farm.scheduler.ready_timeout, state.settings.session_timeout)
    for reservation_id, reservation in state.reservations.items():
        run = reservation.run
        if run is None:
            if reservation.timeouts:
                queueing.arm(state, reservation, state.now_ms)
            continue
        for lease in run.leases:
            if lease.holding is Holding.ROOM:
                state.bots[lease.host].leases[reservation_id] = lease
            elif lease.holding is Holding.CAPS:
                state.bots[lease.host].lost_leases[reservation_id] = lease
        assignments.arm(state, reservation, run)
        if len(run.leases) > 1 and not run.ready:
            state.gang_deadlines.arm(reservation, state.awake_ms + ms(ready_timeout))


def _resume_bots(state: State) -> None:
    """Nobody could hear a bot while the pool had no leader, so its timeouts start afresh."""
    state.absent = {bot for bot in state.bots.values() if bot.session}
    state.unheard = state.absent.copy()
    state.regroup_by_ms = state.awake_ms + ms(state.settings.regroup_timeout)
    for bot in state.bots.values():
        away_ms = 0 if bot.session else state.now_ms - bot.last_seen_ms
        bot.heard_ms = state.awake_ms - away_ms
        bot.online_ms = state.awake_ms if bot.lately_online else None
        sessions.arm(state, bot)
        if bot.drain_deadline_ms is not None:
            state.drain_deadlines.arm(bot, bot.drain_deadline_ms)
