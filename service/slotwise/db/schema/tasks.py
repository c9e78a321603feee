"""The service's tables. A `key` is a task or an array's element; see `slotwise.common.ids`.

Only `task_to_run` and `array_delta` are updated as work flows. The tables that grow are written
once for each row, so they need next to no vacuuming however large they get.
"""

from sqlalchemy import (
    ARRAY,
    DDL,
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    Sequence,
    SmallInteger,
    Table,
    Text,
    Uuid,
    column,
    event,
    table,
    text,
)
from sqlalchemy.dialects.postgresql import JSONB

from slotwise.db.schema.base import HOT_TABLE, Timestamp, metadata

task_id_sequence = Sequence("task_id_seq", metadata=metadata)

# One row for each submission, be it one command or an array.
task = Table(
    "task",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("user_name", Text, nullable=False),
    # A hash of the user and their request id.
    Column("request_key", Uuid(as_uuid=False)),
    # A hash of the task as it was sent, to tell a repeat from another use of the request id.
    Column("fingerprint", Uuid(as_uuid=False)),
    Column("retry_of", BigInteger),
    Column("pool", Text, nullable=False),
    Column("namespace", Text, nullable=False),
    Column("name", Text),
    Column("tags", ARRAY(Text)),
    Column("created_at", Timestamp, nullable=False),
    # A `slotwise.v1.Task`, with defaults filled in.
    Column("spec", LargeBinary, nullable=False),
    # Shorter forms of a large spec; see `slotwise.tasks.store.abridging`.
    Column("outline", LargeBinary),
    Column("summary", LargeBinary),
    # The shard of each slice, which a summary is too short to tell.
    Column("shards", ARRAY(SmallInteger)),
    # The token that submitted it, whose limits also hold for the tokens of its commands.
    Column("token_id", BigInteger),
    Column("project", Text),
    Index(None, "request_key", unique=True, postgresql_where=text("request_key IS NOT NULL")),
    Index(None, "retry_of", postgresql_where=text("retry_of IS NOT NULL")),
    Index(None, "user_name", "id"),
    Index(None, "name", "id", postgresql_where=text("name IS NOT NULL")),
    Index(None, "tags", postgresql_using="gin", postgresql_where=text("tags IS NOT NULL")),
)

# One row for each unfinished task, array and element. Every transition locks it.
task_to_run = Table(
    "task_to_run",
    metadata,
    Column("key", BigInteger, primary_key=True, autoincrement=False),
    Column("state", Text, nullable=False),
    Column("user_name", Text, nullable=False),
    Column("pool", Text, nullable=False),
    Column("queue", Text, nullable=False),
    Column("priority", Integer, nullable=False, default=0),
    Column("to_run_id", Integer, nullable=False, default=0),
    Column("slice_index", SmallInteger, nullable=False, default=0),
    Column("reservation_id", Text),
    Column("secret", Text),
    Column("queued_at", Timestamp),
    Column("expires_at", Timestamp),
    Column("attempts", Integer, nullable=False, default=0),
    Column("retries_used", Integer, nullable=False, default=0),
    Column("resubmits", Integer, nullable=False, default=0),
    Column("backoffs", Integer, nullable=False, default=0),
    Column("avoid_bots", ARRAY(Text)),
    Column("held", Boolean, nullable=False, default=False),
    Column("blocked", Boolean, nullable=False, default=False),
    Column("watched", Boolean, nullable=False, default=False),
    Column("start_watched", Boolean, nullable=False, default=False, server_default="false"),
    Column("cancel_requested", Boolean, nullable=False, default=False),
    Column("cancel_forced", Boolean, nullable=False, default=False, server_default="false"),
    Column("skip_reason", Text),
    # A `slotwise.v1.Claims`.
    Column("claims", LargeBinary),
    # The hosts of the running attempt, copied out of `claims` for listings.
    Column("bots", ARRAY(Text)),
    # Only on an array's own row: its elements by state, with UNMADE for those that have no row yet.
    # These and its `state` lag behind by whatever is in `array_delta`.
    Column("array_counts", JSON),
    # The name that was given, if its namespace maps that name to `queue`.
    Column("queue_alias", Text),
    # Which of an array's hold, queue and priority were changed; see `ToRun.changes`.
    Column("changes", JSON),
    # Only on an array's own row: whether the notice of its start has been queued.
    Column("begin_told", Boolean),
    # Set by a move, in place of the time limit that the task was submitted with.
    Column("time_limit_ms", BigInteger),
    # 1 for a suspended task. On an array's own row, how many of its elements are suspended.
    Column("suspended", Integer, nullable=False, default=0, server_default="0"),
    Index(None, "expires_at", postgresql_where=text("expires_at IS NOT NULL")),
    Index(None, "key", postgresql_where=text("array_counts IS NOT NULL")),
    # Room on each page lets a claim rewrite its row without touching the indexes.
    postgresql_with={**HOT_TABLE, "fillfactor": "70"},
)

_RATES_BUT_SLOTS = ("cpus", "gpus", "memory_mib", "idle_slots", "idle_memory_mib")

# What each database session has added to an unfinished array's counts; see `tasks.store.deltas`.
array_delta = Table(
    "array_delta",
    metadata,
    Column("key", BigInteger, primary_key=True, autoincrement=False),
    Column("state", Text, primary_key=True),
    Column("session", Integer, primary_key=True, autoincrement=False),
    Column("difference", Integer, nullable=False),
    postgresql_with=HOT_TABLE,
)

# One row for each task, array and element that has ended. Its key admits one final state.
task_result = Table(
    "task_result",
    metadata,
    Column("key", BigInteger, primary_key=True, autoincrement=False),
    Column("state", Text, nullable=False),
    Column("queue", Text, nullable=False),
    Column("priority", Integer, nullable=False),
    Column("ended_at", Timestamp, nullable=False),
    Column("message", Text),
    Column("array_counts", JSON),
    Column("queue_alias", Text),
    Column("time_limit_ms", BigInteger),
    # The attempt that it ended with, unless that is in `attempt`, whose columns these are.
    Column("number", Integer),
    Column("user_name", Text),
    Column("slots", Integer),
    Column("queued_at", Timestamp),
    Column("started_at", Timestamp),
    Column("attempt_ended_at", Timestamp),
    Column("detail", LargeBinary),
    Column("bots", ARRAY(Text)),
    Column("namespace", Text),
    Column("project", Text),
    Column("licences", JSONB),
    *(Column(name, Double) for name in _RATES_BUT_SLOTS),
    Index(None, "state", "key", postgresql_where=text("state <> 'SUCCEEDED'")),
    Index(None, "key", postgresql_where=text("array_counts IS NOT NULL")),
    Index(
        None,
        "ended_at",
        "attempt_ended_at",
        postgresql_using="brin",
        postgresql_with={"autosummarize": "on"},
    ),
)


def _rates(*names: str) -> list[Column[float]]:
    """Columns for the fields of `slotwise.tasks.store.rates.Rates`."""
    return [Column(name, Double, nullable=False, default=0, server_default="0") for name in names]


# The ended attempts that are not in `task_result`, such as those that were followed by another.
# Read both through `ended_attempt`. A running attempt is in its task's `claims`.
attempt = Table(
    "attempt",
    metadata,
    Column("key", BigInteger, primary_key=True, autoincrement=False),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("user_name", Text, nullable=False),
    Column("queue", Text, nullable=False),
    Column("slots", Integer, nullable=False),
    Column("queued_at", Timestamp, nullable=False),
    Column("started_at", Timestamp, nullable=False),
    Column("ended_at", Timestamp, nullable=False),
    # A `slotwise.v1.Attempt`.
    Column("detail", LargeBinary, nullable=False),
    # A `slotwise.v1.Claims` of the members whose result the farm gave up on. It may yet come.
    Column("unreported", LargeBinary),
    # Its hosts, copied out of `detail` for listings.
    Column("bots", ARRAY(Text)),
    # A bill reads these without the task, which may have been deleted.
    Column("namespace", Text, nullable=False, default="", server_default=""),
    Column("project", Text),
    Column("licences", JSONB),
    *_rates(*_RATES_BUT_SLOTS),
    Index(None, "ended_at", postgresql_using="brin", postgresql_with={"autosummarize": "on"}),
)

_ATTEMPT_COLUMNS = [one for one in attempt.c if one.name != "unreported"]


def attempts_in_results_sql(results: str) -> str:
    """A SELECT of the attempts in some rows of `task_result`, as rows of `ended_attempt`."""
    renamed = {"ended_at": "attempt_ended_at AS ended_at"}
    columns = ", ".join(renamed.get(one.name, one.name) for one in _ATTEMPT_COLUMNS)
    return f"SELECT {columns} FROM {results} WHERE number IS NOT NULL"


# A view of every attempt that has ended, wherever it is stored.
ended_attempt = table("ended_attempt", *(column(one.name, one.type) for one in _ATTEMPT_COLUMNS))
_CREATE_ENDED_ATTEMPT = f"""CREATE VIEW ended_attempt AS
    SELECT {", ".join(ended_attempt.c.keys())} FROM attempt
    UNION ALL {attempts_in_results_sql("task_result")}"""
event.listen(metadata, "after_create", DDL(_CREATE_ENDED_ATTEMPT))  # type: ignore[no-untyped-call]

# The sums of deleted attempts, which are kept for ever. A row lies within one quarter of an hour,
# and its rates are the means over its own span.
past_use = Table(
    "past_use",
    metadata,
    Column("user_name", Text, nullable=False),
    Column("queue", Text, nullable=False),
    Column("namespace", Text, nullable=False),
    Column("project", Text),
    Column("started_at", Timestamp, nullable=False),
    Column("ended_at", Timestamp, nullable=False, index=True),
    # How many ended in it.
    Column("attempts", Integer, nullable=False),
    # What each of its attempts held, and how many of them ran at a time.
    Column("licences", JSONB),
    *_rates("running", "slots", *_RATES_BUT_SLOTS),
)

output = Table(
    "output",
    metadata,
    Column("key", BigInteger, primary_key=True, autoincrement=False),
    Column("attempt", Integer, primary_key=True, autoincrement=False),
    Column("rank", Integer, primary_key=True, autoincrement=False),
    Column("sequence", BigInteger, primary_key=True, autoincrement=False),
    Column("stream", SmallInteger, nullable=False),
    # A chunk's bytes are either here, or a part of an object in the object store.
    Column("data", LargeBinary),
    Column("object", Uuid(as_uuid=False)),
    Column("object_start", Integer),
    Column("object_bytes", Integer),
    Index(None, "object", postgresql_where=text("object IS NOT NULL")),
)

dependency = Table(
    "dependency",
    metadata,
    Column("task_key", BigInteger, primary_key=True, autoincrement=False),
    Column("on_key", BigInteger, primary_key=True, autoincrement=False, index=True),
    Column("condition", Text, primary_key=True),
    # Null until the task that it is on has ended, or for STARTED has started.
    Column("met", Boolean),
    # A task's rows that share a number above zero are alternatives.
    Column("group_number", Integer, primary_key=True, autoincrement=False, server_default="0"),
)

# One row for each task or element with `reuse`, from when its inputs are known.
reuse = Table(
    "reuse",
    metadata,
    Column("key", BigInteger, primary_key=True, autoincrement=False),
    # A hash of all that could change its result.
    Column("digest", Text, nullable=False),
    # The task whose result it took. Null if it was queued to run.
    Column("source_key", BigInteger),
    Index(None, "digest", "key", postgresql_where=text("source_key IS NULL")),
    Index(None, "source_key", postgresql_where=text("source_key IS NOT NULL")),
)

# Tasks that have been deleted, but whose elements, attempts or output are still being cleared.
purge = Table(
    "purge",
    metadata,
    Column("task_id", BigInteger, primary_key=True, autoincrement=False),
    # When the task ended. A file that was uploaded after that is meant for another task.
    Column("ended_at", Timestamp),
    postgresql_with=HOT_TABLE,
)
