"""The SQL that adds items, and with which a worker settles what it has done and takes more."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field

from slotwise.db.bulk import insert_sql, integers
from slotwise.db.database import Database
from slotwise.db.schema.pushqueue import push_queue
from slotwise.db.statements import Query, Statement
from slotwise.pushqueue.outcomes import Item

ITEM_COLUMNS = "kind, urgency, pool, task_key, reservation_id, body, channel"
"""The columns that an item and a dead letter have in common."""

ADD_ITEMS = Statement(insert_sql(push_queue, [*ITEM_COLUMNS.split(", "), "user_name"]))

_FEW_ITEMS = 20
_BYTES_PER_USER = 2**20
_MAX_TAKEN = 5000

# Rows are found through `= ANY` and LATERAL, never by a free join, so the plan is the same for a
# queue of any size. `lines` hops through the index from each user of each lane to the next. Users
# with a backlog split a lane's batch evenly, and those with a few items get theirs on top.
EXCHANGE = Query(
    Item,
    f"""
WITH RECURSIVE
deleted AS (DELETE FROM push_queue WHERE id = ANY(%(deleted)s::bigint[])),
lines AS (
    (SELECT lane, user_name FROM push_queue ORDER BY lane, user_name LIMIT 1)
    UNION ALL
    SELECT next.* FROM lines, LATERAL (
        SELECT lane, user_name FROM push_queue
        WHERE (lane, user_name) > (lines.lane, lines.user_name) ORDER BY lane, user_name LIMIT 1
    ) AS next
),
taken AS (
    UPDATE push_queue
    SET available_at = now() + make_interval(secs => %(lease_seconds)s),
        tries = tries + 1, backing_off = false
    WHERE id = ANY(ARRAY(
        SELECT due.id FROM (
            SELECT lane, user_name, ceil(%(batch_size)s::float8 / greatest(1, count((
                SELECT true FROM push_queue
                WHERE lane = lines.lane AND user_name = lines.user_name AND available_at <= now()
                ORDER BY urgency, available_at, id OFFSET {_FEW_ITEMS} LIMIT 1
            )) OVER (PARTITION BY lane)))::bigint AS share
            FROM lines WHERE lane <> ALL(%(closed_lanes)s::text[])
        ) AS line, LATERAL (
            SELECT id, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS bytes_before FROM (
                SELECT id, coalesce(octet_length(body), 0) AS size FROM push_queue
                WHERE lane = line.lane AND user_name = line.user_name AND available_at <= now()
                ORDER BY urgency, available_at, id
                LIMIT line.share FOR UPDATE SKIP LOCKED
            ) AS first
        ) AS due
        WHERE bytes_before < {_BYTES_PER_USER} ORDER BY bytes_before LIMIT {_MAX_TAKEN}
    ))
    RETURNING *
)
SELECT id, lane, kind, pool, task_key, coalesce(reservation_id, '') AS reservation_id,
    coalesce(body, '') AS body, tries, date_part('epoch', now() - created_at) AS age_seconds,
    date_part('epoch', now()) AS taken_at, slice.key IS NOT NULL AS reapable,
    date_part('epoch', slice.expires_at) AS expires_at
FROM taken LEFT JOIN LATERAL (
    SELECT key, expires_at FROM task_to_run
    WHERE kind = 'enqueue' AND key = task_key
        AND reservation_id = taken.reservation_id AND state = 'PENDING'
    LIMIT 1
) AS slice ON true
ORDER BY urgency, id
""",
)

# `tries` is the lease's token: it has moved on if another worker has taken the item since.
POSTPONE = Statement("""
UPDATE push_queue SET
    available_at = now() + make_interval(secs => (wanted -> id::text ->> 1)::float8),
    backing_off = (wanted -> id::text ->> 2)::boolean
FROM (SELECT %(wanted)s::jsonb AS wanted OFFSET 0) AS parameters
WHERE id = ANY(%(ids)s::bigint[]) AND tries = (wanted -> id::text ->> 0)::integer
""")

_BURY = Statement(f"""
WITH dead AS (DELETE FROM push_queue WHERE id = ANY(%(ids)s::bigint[]) RETURNING *)
INSERT INTO dead_letter ({ITEM_COLUMNS}, error)
SELECT {ITEM_COLUMNS}, wanted ->> id::text
FROM dead, (SELECT %(errors)s::jsonb AS wanted OFFSET 0) AS parameters ORDER BY id
""")

HURRY = Statement("""
UPDATE push_queue SET available_at = now(), backing_off = false
WHERE id = ANY(ARRAY(SELECT id FROM push_queue WHERE backing_off FOR UPDATE SKIP LOCKED))
""")

_MAKE_ALL_DUE = Statement("""
UPDATE push_queue SET available_at = now()
WHERE id = ANY(ARRAY(SELECT id FROM push_queue WHERE available_at > now() FOR UPDATE SKIP LOCKED))
""")
_NOW = Query(int, "SELECT date_part('epoch', now())::bigint")

_MAX_ERROR_LENGTH = 2000


@dataclass(slots=True)
class Settlement:
    """The changes to write for items that were taken. Writing them twice does no harm."""

    deleted: list[int] = field(default_factory=list)
    postponed: dict[int, tuple[int, float, bool]] = field(default_factory=dict)
    buried: dict[int, str] = field(default_factory=dict)

    def delete(self, item: Item) -> None:
        self.deleted.append(item.id)

    def set_lease(self, item: Item, seconds: float) -> None:
        """Makes the item's lease end that long from now."""
        self.postponed[item.id] = (item.tries, seconds, False)

    def back_off(self, item: Item, seconds: float) -> None:
        self.postponed[item.id] = (item.tries, seconds, True)

    def bury(self, item: Item, error: str) -> None:
        self.buried[item.id] = error[:_MAX_ERROR_LENGTH].replace("\0", "?")


async def exchange(
    database: Database,
    settlement: Settlement,
    *,
    batch_size: int,
    lease_seconds: float = 0,
    closed_lanes: Collection[str] = (),
) -> list[Item]:
    """Writes the settlement, and leases each user's most urgent items in each open lane.

    When every item went well, which is nearly always, this is one round trip.
    """
    if buried := settlement.buried:
        await database.execute(_BURY, ids=integers(buried), errors=json.dumps(buried))
    if postponed := settlement.postponed:
        await database.execute(POSTPONE, wanted=json.dumps(postponed), ids=integers(postponed))
    return await database.fetch(
        EXCHANGE,
        deleted=integers(settlement.deleted),
        lease_seconds=float(lease_seconds),
        batch_size=batch_size,
        closed_lanes=list(closed_lanes),
    )


async def end_backoffs(database: Database) -> None:
    await database.execute(HURRY)


async def follow_clock(database: Database, last_seen: int) -> int:
    """Reads the database's clock, and makes every item due if it has stepped back.

    Items stamped before the step would otherwise wait until the clock had caught up with them.
    """
    (now,) = await database.fetch(_NOW)
    if now < last_seen:
        await database.execute(_MAKE_ALL_DUE)
    return now
