from sqlalchemy import (
    ARRAY,
    BigInteger,
    Boolean,
    Column,
    Computed,
    Identity,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
    func,
    text,
)

from slotwise.db.schema.base import HOT_TABLE, Timestamp, metadata

# A row is one item, or a bundle of several; see `slotwise.pushqueue.store.bundles`.
push_queue = Table(
    "push_queue",
    metadata,
    Column("id", BigInteger, Identity(), primary_key=True),
    Column("kind", Text, nullable=False),
    # Lower is taken first.
    Column("urgency", Integer, nullable=False),
    Column("pool", Text, nullable=False),
    Column("task_key", BigInteger),
    Column("reservation_id", Text),
    Column("body", LargeBinary),
    # Moved ahead by a worker's lease and by backoff.
    Column("available_at", Timestamp, nullable=False, server_default=func.now()),
    Column("created_at", Timestamp, nullable=False, server_default=func.now()),
    Column("tries", Integer, nullable=False, server_default="0"),
    Column("backing_off", Boolean, nullable=False, server_default="false"),
    # Where a notice goes.
    Column("channel", Text),
    # Lanes are served side by side: one for each pool's backend, one for each of its channels, and
    # one for what needs neither.
    Column(
        "lane",
        Text,
        Computed(
            "CASE WHEN kind IN ('resolve', 'wake') THEN '' "
            "ELSE pool || coalesce('/' || channel, '') END",
            persisted=True,
        ),
        nullable=False,
    ),
    # Whose task it is about, where that is known. Within a lane, users take turns.
    Column("user_name", Text, nullable=False, default="", server_default=""),
    # Only in a bundle: each item's task and reservation, and where its part of `body` ends.
    Column("task_keys", ARRAY(BigInteger)),
    Column("reservation_ids", ARRAY(Text)),
    Column("body_ends", ARRAY(Integer)),
    Index(None, "lane", "user_name", "urgency", "available_at", "id"),
    Index(None, "lane", postgresql_where=text("backing_off")),
    Index(None, "task_key"),
    # A row that fits a page is stored as it is, since compressing it would cost more than it saves.
    postgresql_with={**HOT_TABLE, "toast_tuple_target": "8160"},
)

dead_letter = Table(
    "dead_letter",
    metadata,
    Column("id", BigInteger, Identity(), primary_key=True),
    Column("kind", Text, nullable=False),
    Column("urgency", Integer, nullable=False),
    Column("pool", Text, nullable=False),
    Column("task_key", BigInteger),
    Column("reservation_id", Text),
    Column("body", LargeBinary),
    Column("channel", Text),
    Column("error", Text, nullable=False),
    Column("created_at", Timestamp, nullable=False, server_default=func.now()),
)

# Whose turn it is to do a background job, and how far the job has got.
chore = Table(
    "chore",
    metadata,
    Column("name", Text, primary_key=True),
    Column("position", BigInteger, nullable=False),
    Column("due_at", Timestamp, nullable=False),
    postgresql_with=HOT_TABLE,
)
