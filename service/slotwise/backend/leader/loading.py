"""Rebuilding the leader's memory from the database."""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from slotwise.backend.bots import drains, sessions
from slotwise.backend.leader.loop import Leader
from slotwise.backend.model import wire
from slotwise.backend.model.records import Assignment, Bot, Charge, Line, Maintenance, Reservation
from slotwise.backend.model.requirements import Requirement, requirement_of
from slotwise.backend.parsing.parser import wait_for_all
from slotwise.backend.reservations import assignments, queueing
from slotwise.backend.settings import BackendSettings
from slotwise.backend.state.bots import BotTable
from slotwise.backend.state.configuration import PoolConfiguration
from slotwise.backend.state.ended import MAX_LISTED
from slotwise.backend.state.journal import Journal
from slotwise.backend.state.lines import LineTable
from slotwise.backend.state.matches import BotMatcher
from slotwise.backend.state.pool import PoolState, ms
from slotwise.backend.state.reservations import ReservationTable
from slotwise.backend.state.scheduler import SchedulerFeed
from slotwise.backend.state.suspects import Suspects
from slotwise.backend.store.archive import Archive
from slotwise.backend.store.changes import ValueKind
from slotwise.backend.store.reads import BotRow, ReservationRow, ValueRow
from slotwise.db.database import Database
from slotwise.farmfile.load import load_farm
from slotwise.recording.recorder import Recorder
from slotwise.remoteworkers import bots_pb2, reservations_pb2
from slotwise.scheduler.core import Core
from slotwise.scheduler.events import RunningJob, Snapshot, Window
from slotwise.scheduler.plugins.load import check_plugins
from slotwise.v1.scheduling_pb2 import Revocation

Values = dict[str, dict[str, Any]]

_PARSE_SECONDS = 1.0
"""Requests that are not parsed by then join the scheduler later."""


def restore_reservation(row: ReservationRow, requirement: Requirement | None = None) -> Reservation:
    """Rebuilds a reservation. `check` passes no requirement, as what is leased is the same."""
    message = reservations_pb2.Reservation.FromString(row.body)
    created_ms = row.created_ms
    job = wire.job_of(row.id, message, created_ms, row.sequence, row.not_before_ms, requirement)
    timeouts = wire.timeouts_of(message, created_ms)
    reservation = Reservation(job, created_ms, timeouts, row.body, requirement)
    if row.placement is not None:
        assert row.started_ms is not None
        assignment = reservation.assign(wire.allocation_of(row.placement), row.started_ms)
        for lease in assignment.leases:
            lease.sent = True
        if row.progress is not None:
            restore_assignment(assignment, json.loads(row.progress))
    return reservation


def restore_assignment(assignment: Assignment, progress: dict[str, Any]) -> None:
    assignment.behind = progress.get("behind", "")
    if "leases" not in progress:
        return
    for lease, (charge, awaited, revocation) in zip(
        assignment.leases, progress["leases"], strict=True
    ):
        lease.charge, lease.awaited = Charge(charge), awaited
        if revocation is not None:
            lease.revocation = Revocation.FromString(bytes.fromhex(revocation))
    assignment.awaited = sum(lease.awaited for lease in assignment.leases)
    assignment.charged = sum(lease.charge is not Charge.NOTHING for lease in assignment.leases)
    if progress["outcome"] is not None:
        assignment.outcome = assignments.ReservationOutcome.FromString(
            bytes.fromhex(progress["outcome"])
        )
    assignment.ready, assignment.decided = progress["ready"], progress["decided"]
    assignment.settled, assignment.evicted_for = progress["settled"], progress["evicted_for"]
    assignment.charged_until_ms = progress["hold_until_ms"]
    assignment.retimings, assignment.time_limit_ms = progress.get("retiming", (0, 0))


def restore_lines(reservations: Mapping[str, Reservation]) -> None:
    """Puts each lease ahead behind the one that it names, and takes it back.

    A hand-over is not stored: the lease has the room if the one before is gone or was placed anew.
    """
    placed = {key: one.assignment for key, one in reservations.items() if one.assignment}
    after = {
        before: one
        for one in placed.values()
        if (before := placed.get(one.behind)) and before.started_ms <= one.started_ms
    }
    for last in after.keys() - after.values():
        line = last.leases[0].line = Line(None, [last.leases[0]])
        while last in after:
            last = after[last]
            (lease,) = last.leases
            lease.line, lease.taken_back = line, True
            line.leases.append(lease)


def restore_bot(row: BotRow) -> Bot:
    description = bots_pb2.BotSession.FromString(row.description)
    host = wire.host_of(row.name, description.worker)
    bot = Bot(row.name, row.token_id, description, host, row.session, row.last_seen_ms)
    bot.draining, bot.drain_deadline_ms = row.draining, row.drain_deadline_ms
    bot.lately_online = row.lately_online
    bot.maintenance = tuple(
        Maintenance(Window(*window), *rest) for window, *rest in json.loads(row.maintenance or "[]")
    )
    windows = tuple(one.window for one in bot.maintenance)
    bot.in_core = replace(host, accepting=False, windows=windows) if row.session else None
    return bot


def restore_values(rows: Iterable[ValueRow]) -> Values:
    values: Values = defaultdict(dict)
    for row in rows:
        values[row.kind][row.key] = json.loads(row.value)
    return values


def snapshot_of(
    farm_text: str, reservations: Iterable[Reservation], bots: Iterable[Bot], values: Values
) -> Snapshot:
    pending, running, lined_up = [], [], []
    for reservation in reservations:
        assignment = reservation.assignment
        if assignment and assignment.leases[0].is_waiting:
            pending.append(reservation.job)
            lined_up.append(reservation.job.id)
        elif assignment:
            gone = tuple(
                lease.host for lease in assignment.leases if lease.charge is Charge.NOTHING
            )
            running.append(
                RunningJob(
                    assignment.job,
                    assignment.allocation,
                    assignment.started_ms,
                    assignment.evicted_for,
                    gone,
                )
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
        lined_up=tuple(lined_up),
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
            if reservation.assignment is None:
                shape = reservation.job.shape
                reservation.parse = leader.parser.submit(shape.request, shape.user)
    restore_lines(reservations)
    return reservations


async def load(database: Database, settings: BackendSettings, leader: Leader) -> PoolState:
    """Reads the pool into memory. Nobody else writes in the term, so this needs no snapshot."""
    pool, term = settings.pool, leader.term
    pool_row = await leader.reader.pool_row()
    values = restore_values(await leader.reader.values())
    bots = {row.name: restore_bot(row) for row in await leader.reader.bots()}
    reservations = await _load_reservations(leader)
    recorded_bytes, recorded_until_ms = await Archive(database, pool).end()
    term.advance_to(recorded_until_ms)
    leader.ended_ids.note_stored(await leader.reader.ended_ids(MAX_LISTED + 1), term.now_ms())
    await wait_for_all({one.parse for one in reservations.values() if one.parse}, _PARSE_SECONDS)
    ready = []
    for reservation in reservations.values():
        if reservation.parse and reservation.parse.result is None:
            leader.unparsed.add(reservation, is_new=False)
        else:
            ready.append(reservation)

    def build() -> PoolState:
        snapshot = snapshot_of(pool_row.farm_text, ready, bots.values(), values)
        core = Core.restore(snapshot, stopwatch=time.monotonic)
        for running in snapshot.running:
            term.advance_to(running.started_at_ms)
        now_ms = term.now_ms()
        journal = Journal()
        recorder = Recorder(core, now_ms) if settings.recording else None
        bot_table = BotTable(bots, journal)
        state = PoolState(
            settings=settings,
            core=core,
            journal=journal,
            scheduler=SchedulerFeed(core, recorder, journal),
            configuration=PoolConfiguration(pool_row, core.farm, snapshot.stopped_queues, journal),
            reservations=ReservationTable(reservations, leader.unparsed, leader.ended_ids, journal),
            bots=bot_table,
            matcher=BotMatcher(bot_table),
            suspects=Suspects(ms(settings.set_aside), bot_table.mark_name_changed),
            lines=LineTable(ms(settings.claim_within)),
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
    state.configuration.learn_resources(state.core.known_resources())
    return state


def _resume_reservations(state: PoolState) -> None:
    ready_timeout = max(state.core.farm.scheduler.ready_timeout, state.settings.session_timeout)
    for reservation_id, reservation in state.reservations.items():
        assignment = reservation.assignment
        if assignment is None:
            if reservation.timeouts:
                queueing.arm(state, reservation, state.now_ms)
            continue
        for lease in assignment.leases:
            if lease.charge is Charge.ROOM:
                state.bots[lease.host].leases[reservation_id] = lease
            elif lease.charge is Charge.CAPS:
                state.bots[lease.host].lost_leases[reservation_id] = lease
        assignments.arm(state, assignment)
        if len(assignment.leases) > 1 and not assignment.ready:
            state.reservations.gang_deadlines.arm(reservation, state.awake_ms + ms(ready_timeout))


def _resume_bots(state: PoolState) -> None:
    """Starts the bots' timeouts afresh, since nobody could hear them while there was no leader."""
    state.regrouping.begin(state.bots, state.awake_ms + ms(state.settings.regroup_timeout))
    for bot in state.bots.values():
        away_ms = 0 if bot.session else state.now_ms - bot.last_seen_ms
        bot.heard_ms = state.awake_ms - away_ms
        bot.online_ms = state.awake_ms if bot.lately_online else None
        sessions.arm(state, bot)
        drains.arm(state, bot)
