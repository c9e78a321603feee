"""The SQL that adds items, and with which a worker settles what it has done and takes more."""

import json
import math
from collections.abc import Collection
from dataclasses import dataclass, field

from slotwise.db.bulk import insert_sql, integers
from slotwise.db.database import Database
from slotwise.db.schema.pushqueue import push_queue
from slotwise.db.statements import Query, Statement
from slotwise.pushqueue.outcomes import Item
from slotwise.pushqueue.store.bundles import BUNDLE_COLUMNS, ITEM_COUNT, items_sql

ITEM_COLUMNS = "kind, urgency, pool, task_key, reservation_id, body, channel"
"""The columns that an item and a dead letter have in common."""

ADD_ITEMS = Statement(
    insert_sql(push_queue, [*ITEM_COLUMNS.split(", "), "user_name", *BUNDLE_COLUMNS])
)

_FEW_ITEMS = 20
_BYTES_PER_USER = 2**20
_MAX_TAKEN = 5000

# It repeats a row for each of its items. A LIMIT then counts items, and reads no row past the last.
_EACH_ITEM = "generate_series(1, item_count)"

# Rows are found through `= ANY` and LATERAL, never by a free join, so the plan is the same for a
# queue of any size. `senders` hops through the index from each user of each lane to the next.
# Users with a backlog split a lane's batch evenly, and those with a few items get theirs on top.
# The commit waits for no disk, since to lose a lease or a deletion only repeats a delivery.
EXCHANGE = Query(
    Item,
    f"""
WITH RECURSIVE
deleted AS (DELETE FROM push_queue WHERE id = ANY(%(deleted)s::bigint[])),
senders AS (
    (SELECT lane, user_name FROM push_queue ORDER BY lane, user_name LIMIT 1)
    UNION ALL
    SELECT next.* FROM senders, LATERAL (
        SELECT lane, user_name FROM push_queue
        WHERE (lane, user_name) > (senders.lane, senders.user_name)
        ORDER BY lane, user_name LIMIT 1
    ) AS next
),
taken AS (
    UPDATE push_queue
    SET available_at = now() + make_interval(secs => %(lease_seconds)s),
        tries = tries + 1, backing_off = false
    WHERE id = ANY(ARRAY(
        SELECT due.id FROM (
            SELECT lane, user_name, ceil(%(batch_size)s::float8 / greatest(1, count((
                SELECT {_EACH_ITEM} FROM (
                    SELECT {ITEM_COUNT} AS item_count FROM push_queue
                    WHERE lane = senders.lane AND user_name = senders.user_name
                        AND available_at <= now()
                    ORDER BY urgency, available_at, id LIMIT {_FEW_ITEMS + 1}
                ) AS first OFFSET {_FEW_ITEMS} LIMIT 1
            )) OVER (PARTITION BY lane)))::bigint AS share
            FROM senders WHERE lane <> ALL(%(closed_lanes)s::text[])
        ) AS sender, LATERAL (
            SELECT id, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS bytes_before FROM (
                SELECT id, row_size / item_count AS size, {_EACH_ITEM} FROM (
                    SELECT id, coalesce(octet_length(body), 0) AS row_size,
                        {ITEM_COUNT} AS item_count
                    FROM push_queue
                    WHERE lane = sender.lane AND user_name = sender.user_name
                        AND available_at <= now()
                    ORDER BY urgency, available_at, id
                    LIMIT sender.share FOR UPDATE SKIP LOCKED
                ) AS locked LIMIT sender.share
            ) AS first
        ) AS due
        WHERE bytes_before < {_BYTES_PER_USER} ORDER BY bytes_before LIMIT {_MAX_TAKEN}
    ))
    RETURNING *
)
SELECT id, position, {ITEM_COUNT} AS items_in_row, lane, kind, pool, item.task_key,
    coalesce(item.reservation_id, '') AS reservation_id, coalesce(item.body, '') AS body, tries,
    age_seconds, (SELECT date_part('epoch', now())) AS taken_at, slice.key IS NOT NULL AS reapable,
    date_part('epoch', slice.expires_at) AS expires_at
FROM (
    SELECT *, date_part('epoch', now() - created_at) AS age_seconds FROM taken ORDER BY urgency, id
) AS taken CROSS JOIN LATERAL {items_sql("taken")} AS item LEFT JOIN LATERAL (
    SELECT key, expires_at FROM task_to_run
    WHERE kind = 'enqueue' AND key = item.task_key
        AND reservation_id = item.reservation_id AND state = 'PENDING'
    LIMIT 1
) AS slice ON true
WHERE (SELECT set_config('synchronous_commit', 'off', true)) IS NOT NULL
ORDER BY urgency, id, position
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

# Each item of these rows is deleted, becomes a dead letter, or gets a row of its own.
_BREAK_UP = Statement(f"""
WITH broken AS (DELETE FROM push_queue WHERE id = ANY(%(ids)s::bigint[]) RETURNING *),
items AS (
    SELECT id, kind, urgency, pool, channel, user_name, tries, created_at, available_at, item.*,
        fates -> id::text -> position AS fate
    FROM broken, LATERAL {items_sql("broken")} AS item,
        (SELECT %(fates)s::jsonb AS fates OFFSET 0) AS parameters
    ORDER BY id, position
),
buried AS (
    INSERT INTO dead_letter ({ITEM_COLUMNS}, error)
    SELECT {ITEM_COLUMNS}, fate ->> 'error' FROM items WHERE fate ? 'error'
)
INSERT INTO push_queue ({ITEM_COLUMNS}, user_name, tries, created_at, available_at, backing_off)
SELECT {ITEM_COLUMNS}, user_name, tries, created_at,
    coalesce(now() + make_interval(secs => (fate ->> 'backoff')::float8), available_at),
    fate ? 'backoff'
FROM items WHERE NOT fate ?| ARRAY['done', 'error']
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

_Fate = dict[str, object]
_DONE: _Fate = {"done": True}
_STILL_LEASED: _Fate = {}


@dataclass(slots=True)
class Settlement:
    """The changes to write for items that were taken. Writing them twice does no harm."""

    postponed: dict[int, tuple[int, float, bool]] = field(default_factory=dict)
    """The rows that stay as they are, but for when they are due."""
    fates: dict[int, list[_Fate]] = field(default_factory=dict)
    """The rows that go, with what becomes of each item."""
    shortest_backoff_seconds: float = math.inf

    def delete(self, item: Item) -> None:
        self._decide(item, _DONE)

    def set_lease(self, item: Item, seconds: float) -> None:
        """Makes the lease on the item's row end that long from now."""
        self.postponed[item.id] = (item.tries, seconds, False)

    def back_off(self, item: Item, seconds: float) -> None:
        """Has the item tried again by itself, so that it can't keep failing its bundle."""
        self.shortest_backoff_seconds = min(self.shortest_backoff_seconds, seconds)
        if item.items_in_row == 1:
            self.postponed[item.id] = (item.tries, seconds, True)
        else:
            self._decide(item, {"backoff": seconds})

    def bury(self, item: Item, error: str) -> None:
        self._decide(item, {"error": error[:_MAX_ERROR_LENGTH].replace("\0", "?")})

    def _decide(self, item: Item, fate: _Fate) -> None:
        if item.id not in self.fates:
            self.fates[item.id] = [_STILL_LEASED] * item.items_in_row
        self.fates[item.id][item.position] = fate


async def exchange(
    database: Database,
    settlement: Settlement,
    *,
    batch_size: int,
    lease_seconds: float = 0,
    closed_lanes: Collection[str] = (),
) -> list[Item]:
    """Writes the settlement, and leases each user's most urgent items in each open lane.

    A bundle is taken whole, so a user may get up to one bundle more than their share.
    When every item went well, which is nearly always, this is one round trip.
    """
    if postponed := settlement.postponed:
        await database.execute(POSTPONE, wanted=json.dumps(postponed), ids=integers(postponed))
    fates = settlement.fates
    if mixed := {row: each for row, each in fates.items() if each.count(_DONE) < len(each)}:
        await database.execute(_BREAK_UP, ids=integers(mixed), fates=json.dumps(mixed))
    return await database.fetch(
        EXCHANGE,
        deleted=integers(fates.keys() - mixed.keys()),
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
