"""What one tick has changed, and the statement that stores it."""

import json
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from slotwise.backend.model.records import Bot, Holding, Reservation, Run
from slotwise.backend.model.requirements import Requirement
from slotwise.backend.model.wire import placed
from slotwise.db.bulk import Writes, insert_sql, row_parameters, rows_sql, upsert_sql
from slotwise.db.notifications import Channel
from slotwise.db.schema import backend as tables
from slotwise.pushqueue.items import push, reconcile_item, remap_item


def select_sql(columns: str, table: str, key: str = "pool = %s AND id") -> str:
    """Finds a row for each key in a JSON list, which is the first parameter.

    For `= ANY`, a plan made while the table was empty would read all of the pool's rows.
    """
    return (
        "SELECT found.* FROM json_array_elements_text(%s::json) AS wanted, "
        f"LATERAL (SELECT {columns} FROM {table} WHERE {key} = wanted.value LIMIT 1) AS found"
    )


def _delete_sql(table: str, key: str) -> str:
    return f"DELETE FROM {table} WHERE ctid = ANY(ARRAY({select_sql('ctid', table, key)}))"


_PUT_RESERVATIONS = upsert_sql(tables.reservation)
_PUT_REQUIREMENTS = (
    f"{insert_sql(tables.requirement)} "
    "ON CONFLICT (pool, digest) DO UPDATE SET used_ms = excluded.used_ms"
)
_PUT_BOTS = upsert_sql(tables.bot)
_PUT_VALUES = upsert_sql(tables.scheduler_state)
_DROP_RESERVATIONS = _delete_sql("reservation", "pool = %s AND id")
_DROP_BOTS = _delete_sql("bot", "pool = %s AND name")
_DROP_VALUES = _delete_sql("scheduler_state", "pool = %s AND kind = %s AND key")
# A body that is already stored is copied over inside the database.
_PUT_ENDED = f"""
INSERT INTO ended_reservation (pool, id, body, outcome, requirement, ended_ms)
SELECT %s, e.id, coalesce(
    e.body, (SELECT body FROM reservation r WHERE r.pool = %s AND r.id = e.id)
), e.outcome, e.requirement, %s
FROM ({rows_sql(tables.ended_reservation.c["id", "body", "outcome", "requirement"])})
    AS e(id, body, outcome, requirement)
ON CONFLICT (pool, id) DO UPDATE
SET body = excluded.body, outcome = excluded.outcome, requirement = excluded.requirement,
    ended_ms = excluded.ended_ms
"""
_PUT_POOL = """
UPDATE pool SET farm_text = %s, farm_version = %s, known_resources = %s::text[] WHERE name = %s
"""


class Kind(StrEnum):
    """Of a row in `scheduler_state`."""

    MEMORY = "memory"
    SHARED_COUNT = "shared_count"
    STOPPED_QUEUE = "stopped_queue"
    MARK = "mark"


RECONFIGURED = "reconfigured_ms"
"""The mark of when a cap last changed. Work that started before may rightly exceed it."""


@dataclass(slots=True)
class PoolRow:
    farm_text: str
    farm_version: int
    known_resources: frozenset[str]


@dataclass(slots=True)
class Changes:
    reservations: dict[str, Reservation] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)
    ended: dict[str, dict[str, str | bytes]] = field(default_factory=dict)
    requirements: dict[str, Requirement] = field(default_factory=dict)
    to_reconcile: list[str] = field(default_factory=list)
    queues_remapped: bool = False
    bots: dict[str, Bot | None] = field(default_factory=dict)
    values: dict[tuple[Kind, str], Any] = field(default_factory=dict)
    """None deletes the row, as it does in `bots`."""
    pool_row: PoolRow | None = None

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
        rows = [_reservation_row(pool, one) for one in self.reservations.values()]
        writes.add_rows(_PUT_RESERVATIONS, rows)
        self._add_requirements(writes, pool, now_ms)
        if self.dropped:
            writes.add(_DROP_RESERVATIONS, json.dumps(self.dropped), pool)
        if self.ended:
            writes.add(_PUT_ENDED, pool, pool, now_ms, *row_parameters([*self.ended.values()]))
        items = [reconcile_item(pool, ended) for ended in self.to_reconcile]
        push(writes, [*items, remap_item(pool)] if self.queues_remapped else items)
        if self.bots:
            self._add_bots(writes, pool)
        if self.values:
            self._add_values(writes, pool)
        if row := self.pool_row:
            known = sorted(row.known_resources)
            writes.add(_PUT_POOL, row.farm_text, row.farm_version, known, pool)
            writes.notify(Channel.POOLS)

    def _add_requirements(self, writes: Writes, pool: str, now_ms: int) -> None:
        for reservation in self.reservations.values():
            if (requirement := reservation.requirement) and not reservation.stored:
                self.requirements[requirement.digest] = requirement
        rows = [
            {"pool": pool, "digest": digest, "body": one.body, "used_ms": now_ms}
            for digest, one in self.requirements.items()
        ]
        writes.add_rows(_PUT_REQUIREMENTS, rows)

    def _add_bots(self, writes: Writes, pool: str) -> None:
        writes.add_rows(_PUT_BOTS, [_bot_row(pool, bot) for bot in self.bots.values() if bot])
        if gone := [name for name, bot in self.bots.items() if bot is None]:
            writes.add(_DROP_BOTS, json.dumps(gone), pool)

    def _add_values(self, writes: Writes, pool: str) -> None:
        rows = []
        gone: dict[Kind, list[str]] = {}
        for (kind, key), value in self.values.items():
            if value is None:
                gone.setdefault(kind, []).append(key)
            else:
                rows.append({"pool": pool, "kind": kind, "key": key, "value": json.dumps(value)})
        writes.add_rows(_PUT_VALUES, rows)
        for kind, keys in gone.items():
            writes.add(_DROP_VALUES, json.dumps(keys), pool, kind.value)


def _reservation_row(pool: str, reservation: Reservation) -> dict[str, object]:
    job = reservation.job
    assert reservation.body is not None
    row = {
        "pool": pool,
        "id": job.id,
        "body": reservation.body,
        "created_ms": reservation.created_ms,
        "sequence": job.sequence,
        "not_before_ms": job.not_before_ms,
    }
    if reservation.requirement:
        row["requirement"] = reservation.requirement.digest
    if run := reservation.run:
        row["started_ms"] = run.started_ms
        row["placement"] = placed(run.allocation).stored_placement
        if run.ready or run.outcome or run.evicted_for or run.awaited < len(run.leases):
            row["progress"] = _progress(run)
    return row


def _progress(run: Run) -> str:
    """`loading.restore_run` reads this."""
    leases = [
        (
            lease.holding,
            lease.awaited,
            lease.revocation.SerializeToString().hex()
            if lease.revocation and lease.holding is Holding.ROOM
            else None,
        )
        for lease in run.leases
    ]
    return json.dumps(
        {
            "leases": leases,
            "ready": run.ready,
            "outcome": run.outcome.SerializeToString().hex() if run.outcome else None,
            "decided": run.decided,
            "settled": run.settled,
            "evicted_for": run.evicted_for,
            "hold_until_ms": run.hold_until_ms,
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
    }
