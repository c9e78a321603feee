"""The backend's own tables. Only a pool's leader writes them, and only `check` also reads them.

Times are milliseconds since the epoch, as the scheduler counts them.
"""

from sqlalchemy import BigInteger, Boolean, Column, Index, LargeBinary, Table, Text, text

from slotwise.db.schema.base import HOT_TABLE, metadata

# Compared byte by byte, which makes an index several times cheaper than a language's rules do.
_Key = Text(collation="C")

# Those that wait, or that still hold room.
reservation = Table(
    "reservation",
    metadata,
    Column("pool", _Key, primary_key=True),
    Column("id", _Key, primary_key=True),
    # The `Reservation` as it was created.
    Column("body", LargeBinary, nullable=False),
    Column("created_ms", BigInteger, nullable=False),
    Column("sequence", BigInteger, nullable=False),
    Column("not_before_ms", BigInteger, nullable=False),
    Column("started_ms", BigInteger),
    # A `Placement`. Each of its hosts has one lease.
    Column("placement", LargeBinary),
    # JSON: what has happened to the leases. NULL while they all simply run.
    Column("progress", Text),
    # The digest of the part that `body` lacks, if any.
    Column("requirement", _Key),
    Index(None, "requirement", postgresql_where=text("requirement IS NOT NULL")),
    postgresql_with=HOT_TABLE,
)

# Those that ended lately, but for the settled ones, whose results the API has.
ended_reservation = Table(
    "ended_reservation",
    metadata,
    Column("pool", _Key, primary_key=True),
    Column("id", _Key, primary_key=True),
    # NULL for a tombstone: a name that was cancelled before it was created.
    Column("body", LargeBinary),
    # A `Reservation` with the fields that say how it ended.
    Column("outcome", LargeBinary, nullable=False),
    Column("ended_ms", BigInteger, nullable=False),
    Column("requirement", _Key),
    Index(None, "requirement", postgresql_where=text("requirement IS NOT NULL")),
    # With `pool` in front, the planner could take this for a way to find a reservation by its id.
    Index(None, "ended_ms"),
    postgresql_with=HOT_TABLE,
)

# Long requests and constraints, each stored once for all the reservations that have it.
requirement = Table(
    "requirement",
    metadata,
    Column("pool", _Key, primary_key=True),
    Column("digest", _Key, primary_key=True),
    # A `Reservation` with only those fields.
    Column("body", LargeBinary, nullable=False),
    # When a reservation was last created with it.
    Column("used_ms", BigInteger, nullable=False),
)

bot = Table(
    "bot",
    metadata,
    Column("pool", _Key, primary_key=True),
    Column("name", _Key, primary_key=True),
    # The name of its open session, if it has one.
    Column("session", Text),
    Column("token_id", BigInteger, nullable=False),
    # A `BotSession` without leases.
    Column("description", LargeBinary, nullable=False),
    # As of the row's last change: a heartbeat writes nothing.
    Column("last_seen_ms", BigInteger, nullable=False),
    Column("lately_online", Boolean, nullable=False),
    Column("draining", Boolean, nullable=False),
    Column("drain_deadline_ms", BigInteger),
    # JSON: its maintenance windows, if it has any.
    Column("maintenance", Text),
)

# Stopped queues, shared counts and the scheduler's memory, each value as JSON.
scheduler_state = Table(
    "scheduler_state",
    metadata,
    Column("pool", _Key, primary_key=True),
    Column("kind", _Key, primary_key=True),
    Column("key", _Key, primary_key=True),
    Column("value", Text, nullable=False),
    postgresql_with=HOT_TABLE,
)

recording_chunk = Table(
    "recording_chunk",
    metadata,
    Column("pool", _Key, primary_key=True),
    # How many bytes the pool had recorded before it.
    Column("position", BigInteger, primary_key=True),
    Column("time_ms", BigInteger, nullable=False),
    Column("starts_segment", Boolean, nullable=False),
    Column("data", LargeBinary, nullable=False),
    Index(None, "pool", "time_ms", "position", postgresql_where=text("starts_segment")),
)
