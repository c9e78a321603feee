"""Rebuilding the leader's memory from the database."""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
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
from slotwise.backend.store.changes import Kind, PoolRow, select_sql
from slotwise.db.database import Database
from slotwise.farmfile.load import load_farm
from slotwise.recording.recorder import Recorder
from slotwise.remoteworkers import bots_pb2, reservations_pb2
from slotwise.scheduler.core import Core
from slotwise.scheduler.events import RunningJob, Snapshot
from slotwise.scheduler.plugins.load import check_plugins
from slotwise.v1.scheduling_pb2 import Revocation

Values = dict[str, dict[str, Any]]

_PAGE_ROWS = 2000
_PARSE_SECONDS = 1.0
"""Requests that are not parsed by then join the scheduler later."""

RESERVATION_COLUMNS = (
    "id, body, created_ms, sequence, not_before_ms, started_ms, placement, progress, requirement"
)
_REQUIREMENTS = select_sql("digest, body", "requirement", "pool = %s AND digest")
BOT_COLUMNS = (
    "name, session, token_id, description, last_seen_ms, lately_online, draining, drain_deadline_ms"
)


def restore_reservation(row: Sequence[Any], requirement: Requirement | None = None) -> Reservation:
    """What a placed one holds does not depend on its requirement, which `check` leaves out."""
    reservation_id, body, created_ms, sequence, not_before_ms, started_ms, placement = row[:7]
    progress = row[7]
    message = reservations_pb2.Reservation.FromString(body)
    job = wire.job_of(reservation_id, message, created_ms, sequence, not_before_ms, requirement)
    timeouts = wire.timeouts_of(message, created_ms)
    reservation = Reservation(job, created_ms, timeouts, body, requirement)
    if placement is not None:
        run = assignments.new_run(reservation, wire.allocation_of(placement), started_ms)
        for lease in run.leases:
            lease.sent = True
        if progress is not None:
            restore_run(run, json.loads(progress))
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


def restore_bot(row: Sequence[Any]) -> Bot:
    name, session, token_id, stored, last_seen_ms, lately_online, draining, deadline_ms = row
    description = bots_pb2.BotSession.FromString(stored)
    host = wire.host_of(name, description.worker)
    bot = Bot(name, token_id, description, host, session, last_seen_ms, draining, deadline_ms)
    bot.lately_online = lately_online
    bot.in_core = replace(host, accepting=False) if session else None
    return bot


def restore_values(rows: Iterable[Sequence[Any]]) -> Values:
    values: Values = defaultdict(dict)
    for kind, key, value in rows:
        values[kind][key] = json.loads(value)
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
        stopped_queues=tuple(values[Kind.STOPPED_QUEUE]),
        shared_counts=values[Kind.SHARED_COUNT],
        memory=values[Kind.MEMORY],
    )


async def _load_reservations(
    database: Database, pool: str, leader: Leader
) -> dict[str, Reservation]:
    reservations: dict[str, Reservation] = {}
    requirements: dict[str, Requirement] = {}
    after = ""
    while rows := await database.rows(
        f"SELECT {RESERVATION_COLUMNS} FROM reservation WHERE pool = %s AND id > %s "
        f"ORDER BY id LIMIT {_PAGE_ROWS}",
        pool,
        after,
    ):
        if digests := {row[-1] for row in rows if row[-1]} - requirements.keys():
            for digest, body in await database.rows(_REQUIREMENTS, json.dumps([*digests]), pool):
                requirements[digest] = requirement_of(body)
        for row in rows:
            reservation = reservations[row[0]] = restore_reservation(row, requirements.get(row[-1]))
            reservation.mark_stored(len(reservations))
            if reservation.run is None:
                shape = reservation.job.shape
                reservation.reading = leader.requests.read(shape.request, shape.user)
        after = rows[-1][0]
    return reservations


async def load(database: Database, settings: BackendSettings, leader: Leader) -> State:
    """Nobody else writes during the term, so the pages need no common snapshot."""
    pool, term = settings.pool, leader.term
    ((text, version, known),) = await database.rows(
        "SELECT farm_text, farm_version, known_resources FROM pool WHERE name = %s", pool
    )
    values = restore_values(
        await database.rows("SELECT kind, key, value FROM scheduler_state WHERE pool = %s", pool)
    )
    bot_rows = await database.rows(f"SELECT {BOT_COLUMNS} FROM bot WHERE pool = %s", pool)
    bots = {row[0]: restore_bot(row) for row in bot_rows}
    reservations = await _load_reservations(database, pool, leader)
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
        snapshot = snapshot_of(text, ready, bots.values(), values)
        core = Core.restore(snapshot, stopwatch=time.monotonic)
        for running in snapshot.running:
            term.advance_to(running.started_at_ms)
        now_ms = term.now_ms()
        state = State(
            settings=settings,
            core=core,
            recorder=Recorder(core, now_ms) if settings.recording else None,
            pool_row=PoolRow(text, version, frozenset(known)),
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
