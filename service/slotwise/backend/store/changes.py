"""What one tick has changed, and the statement that stores it."""

import json
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from slotwise.backend.model.records import Assignment, Bot, Charge, Reservation
from slotwise.backend.model.requirements import Requirement
from slotwise.backend.model.wire import forms_of
from slotwise.backend.store.lookup import by_keys_sql
from slotwise.db.bulk import Writes, insert_sql, rows_sql, upsert_sql
from slotwise.db.notifications import Channel
from slotwise.db.schema import backend as tables
from slotwise.db.statements import Statement
from slotwise.pushqueue.items import push, reconcile_item, remap_item


def _delete_sql(table: str, key: str) -> str:
    return f"DELETE FROM {table} WHERE ctid = ANY(ARRAY({by_keys_sql('ctid', table, key)}))"


_ADD_RESERVATIONS = Statement(insert_sql(tables.reservation))
_CHANGEABLE = ("started_ms", "placement", "progress")
# Each row is found as in `by_keys_sql`, and for the same reason.
_UPDATE_RESERVATIONS = Statement(f"""
UPDATE reservation SET {", ".join(f"{name} = new.{name}" for name in _CHANGEABLE)}
FROM ({rows_sql(tables.reservation.c["id", *_CHANGEABLE])}) AS new(id, {", ".join(_CHANGEABLE)}),
    LATERAL (SELECT ctid FROM reservation WHERE pool = %(pool)s AND id = new.id LIMIT 1) AS found
WHERE reservation.ctid = found.ctid
""")
_PUT_REQUIREMENTS = Statement(
    f"{insert_sql(tables.requirement)} "
    "ON CONFLICT (pool, digest) DO UPDATE SET used_ms = excluded.used_ms"
)
_PUT_BOTS = Statement(upsert_sql(tables.bot))
_PUT_VALUES = Statement(upsert_sql(tables.scheduler_state))
_DROP_RESERVATIONS = Statement(_delete_sql("reservation", "id"))
_DROP_BOTS = Statement(_delete_sql("bot", "name"))
_DROP_VALUES = Statement(_delete_sql("scheduler_state", "kind = %(kind)s AND key"))
# A body that is already stored is copied over inside the database.
_PUT_ENDED = Statement(f"""
INSERT INTO ended_reservation (pool, id, body, outcome, requirement, ended_ms)
SELECT %(pool)s, e.id, coalesce(
    e.body, (SELECT body FROM reservation r WHERE r.pool = %(pool)s AND r.id = e.id)
), e.outcome, e.requirement, %(now_ms)s::bigint
FROM ({rows_sql(tables.ended_reservation.c["id", "body", "outcome", "requirement"])})
    AS e(id, body, outcome, requirement)
ON CONFLICT (pool, id) DO UPDATE
SET body = excluded.body, outcome = excluded.outcome, requirement = excluded.requirement,
    ended_ms = excluded.ended_ms
""")
_PUT_POOL = Statement("""
UPDATE pool SET farm_text = %(text)s, farm_version = %(version)s,
    known_resources = %(known)s::text[]
WHERE name = %(pool)s
""")


class ValueKind(StrEnum):
    """The kind of value that a row of `scheduler_state` stores."""

    MEMORY = "memory"
    SHARED_COUNT = "shared_count"
    STOPPED_QUEUE = "stopped_queue"
    MARK = "mark"


RECONFIGURED = "reconfigured_ms"
"""The key of the time when a cap last changed. Work that started earlier may exceed the cap."""


@dataclass(slots=True)
class PublishedPool:
    """What the leader publishes about its pool for the other roles to read."""

    farm_text: str
    farm_version: int
    known_resources: frozenset[str]


@dataclass(slots=True)
class Changes:
    """The rows that a tick has changed and not yet stored."""

    reservations: dict[str, Reservation] = field(default_factory=dict)
    dropped: dict[str, Reservation] = field(default_factory=dict)
    ended: dict[str, dict[str, str | bytes]] = field(default_factory=dict)
    requirements: dict[str, Requirement] = field(default_factory=dict)
    to_reconcile: list[str] = field(default_factory=list)
    queues_remapped: bool = False
    bots: dict[str, Bot | None] = field(default_factory=dict)
    values: dict[tuple[ValueKind, str], Any] = field(default_factory=dict)
    """A value of None deletes the row, here and in `bots`."""
    pool_row: PublishedPool | None = None

    def __bool__(self) -> bool:
        return bool(
            self.reservations
            or self.dropped
            or self.ended
            or self.bots
            or self.values
            or self.pool_row
        )

    def end(
        self,
        reservation_id: str,
        outcome: bytes,
        unstored_body: bytes | None,
        requirement: Requirement | None,
    ) -> None:
        row = self.ended[reservation_id] = {"id": reservation_id, "outcome": outcome}
        if unstored_body is not None:
            row["body"] = unstored_body
        if requirement:
            row["requirement"] = requirement.digest
            if unstored_body is not None:
                self.requirements[requirement.digest] = requirement

    def add_to(self, writes: Writes, pool: str, now_ms: int) -> None:
        self._add_reservations(writes, pool, now_ms)
        if self.dropped:
            writes.add(_DROP_RESERVATIONS, pool=pool, keys=json.dumps([*self.dropped]))
        writes.add_rows(_PUT_ENDED, [*self.ended.values()], pool=pool, now_ms=now_ms)
        items = [reconcile_item(pool, ended) for ended in self.to_reconcile]
        push(writes, [*items, remap_item(pool)] if self.queues_remapped else items)
        if self.bots:
            self._add_bots(writes, pool)
        if self.values:
            self._add_values(writes, pool)
        if row := self.pool_row:
            known = sorted(row.known_resources)
            writes.add(
                _PUT_POOL, pool=pool, text=row.farm_text, version=row.farm_version, known=known
            )
            writes.notify(Channel.POOLS)

    def _add_reservations(self, writes: Writes, pool: str, now_ms: int) -> None:
        added, updated = [], []
        for reservation in self.reservations.values():
            if reservation.stored:
                updated.append(_changeable_part(reservation))
                continue
            added.append(_whole_row(pool, reservation))
            if requirement := reservation.requirement:
                self.requirements[requirement.digest] = requirement
        writes.add_rows(_ADD_RESERVATIONS, added)
        writes.add_rows(_UPDATE_RESERVATIONS, updated, pool=pool)
        rows = [
            {"pool": pool, "digest": digest, "body": one.body, "used_ms": now_ms}
            for digest, one in self.requirements.items()
        ]
        writes.add_rows(_PUT_REQUIREMENTS, rows)

    def _add_bots(self, writes: Writes, pool: str) -> None:
        writes.add_rows(_PUT_BOTS, [_bot_row(pool, bot) for bot in self.bots.values() if bot])
        if gone := [name for name, bot in self.bots.items() if bot is None]:
            writes.add(_DROP_BOTS, pool=pool, keys=json.dumps(gone))

    def _add_values(self, writes: Writes, pool: str) -> None:
        rows = []
        gone: dict[ValueKind, list[str]] = {}
        for (kind, key), value in self.values.items():
            if value is None:
                gone.setdefault(kind, []).append(key)
            else:
                rows.append({"pool": pool, "kind": kind, "key": key, "value": json.dumps(value)})
        writes.add_rows(_PUT_VALUES, rows)
        for kind, keys in gone.items():
            writes.add(_DROP_VALUES, pool=pool, kind=kind.value, keys=json.dumps(keys))


def _whole_row(pool: str, reservation: Reservation) -> dict[str, object]:
    job = reservation.job
    row = _changeable_part(reservation)
    row["pool"], row["body"], row["created_ms"] = pool, reservation.body, reservation.created_ms
    row["sequence"], row["not_before_ms"] = job.sequence, job.not_before_ms
    if reservation.requirement:
        row["requirement"] = reservation.requirement.digest
    return row


def _changeable_part(reservation: Reservation) -> dict[str, object]:
    row: dict[str, object] = {"id": reservation.job.id}
    if assignment := reservation.assignment:
        row["started_ms"] = assignment.started_ms
        row["placement"] = forms_of(assignment.allocation).stored_placement
        if (
            assignment.ready
            or assignment.outcome
            or assignment.evicted_for
            or assignment.retimings
            or assignment.awaited < len(assignment.leases)
        ):
            row["progress"] = _progress(assignment)
        elif assignment.behind:
            row["progress"] = f'{{"behind":{json.dumps(assignment.behind)}}}'
    return row


def _progress(assignment: Assignment) -> str:
    """The `progress` column: JSON that says what has happened to the leases."""
    leases = [
        (
            lease.charge,
            lease.awaited,
            lease.revocation.SerializeToString().hex()
            if lease.revocation and lease.charge is Charge.ROOM
            else None,
        )
        for lease in assignment.leases
    ]
    return json.dumps(
        {
            "behind": assignment.behind,
            "leases": leases,
            "ready": assignment.ready,
            "outcome": assignment.outcome.SerializeToString().hex() if assignment.outcome else None,
            "decided": assignment.decided,
            "settled": assignment.settled,
            "evicted_for": assignment.evicted_for,
            "hold_until_ms": assignment.charged_until_ms,
            "retiming": (assignment.retimings, assignment.time_limit_ms),
        }
    )


def _bot_row(pool: str, bot: Bot) -> dict[str, object]:
    return {
        "pool": pool,
        "name": bot.name,
        "session": bot.session,
        "token_id": bot.token_id,
        "description": bot.description.SerializeToString(),
        "last_seen_ms": bot.last_seen_ms,
        "lately_online": bot.lately_online,
        "draining": bot.draining,
        "drain_deadline_ms": bot.drain_deadline_ms,
        "maintenance": json.dumps(bot.maintenance) if bot.maintenance else None,
    }
