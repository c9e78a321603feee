"""The third schema. Each step carries the existing rows over."""

import json

import sqlalchemy as sa
from alembic import op

from slotwise.v1.stored_pb2 import Claims
from slotwise.v1.task_pb2 import Attempt

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    _note_submitting_tokens()
    _add_notices()
    _bundle_items()
    _let_tokens_expire()
    _add_projects()
    _add_bills()
    _add_instructions()
    _add_objects()
    _add_file_lists()
    _add_deletion()
    _add_reuse_and_checkpoints()
    _add_suspension_and_moved_time_limits()
    _add_kinds_of_dependency()
    _note_bots_of_attempts()
    _add_maintenance_windows()
    _add_array_deltas()
    _index_arrays()
    _store_last_attempts_with_results()


def _add_suspension_and_moved_time_limits() -> None:
    op.execute("ALTER TABLE task_to_run ADD COLUMN time_limit_ms bigint")
    op.execute("ALTER TABLE task_to_run ADD COLUMN suspended integer NOT NULL DEFAULT 0")
    op.execute("ALTER TABLE task_result ADD COLUMN time_limit_ms bigint")


def _add_kinds_of_dependency() -> None:
    op.execute("ALTER TABLE task_to_run ADD start_watched boolean NOT NULL DEFAULT false")
    op.execute("""ALTER TABLE dependency ADD group_number integer NOT NULL DEFAULT 0,
        DROP CONSTRAINT dependency_pkey,
        ADD PRIMARY KEY (task_key, on_key, condition, group_number)""")


def _add_array_deltas() -> None:
    """An array with no deltas has its whole counts on its own row, as every existing one does."""
    op.execute("""CREATE TABLE array_delta (
        key bigint, state text, session integer, difference integer NOT NULL,
        PRIMARY KEY (key, state, session))
        WITH (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 2000,
            autovacuum_vacuum_cost_delay = 1, vacuum_truncate = false)""")


def _index_arrays() -> None:
    for table in ("task_to_run", "task_result"):
        op.execute(f"CREATE INDEX ON {table} (key) WHERE array_counts IS NOT NULL")


def _add_maintenance_windows() -> None:
    op.execute("ALTER TABLE bot ADD maintenance text")


def _note_bots_of_attempts() -> None:
    """Copies the bots of each ended and each running attempt out of its message."""
    execute = op.get_bind().execute
    for table, number, message, wanted, read in (
        ("attempt", "number", "detail", "true", Attempt.FromString),
        (
            "task_to_run",
            "attempts",
            "claims",
            "state = 'RUNNING' AND claims IS NOT NULL",
            _attempt_in,
        ),
    ):
        op.execute(f"ALTER TABLE {table} ADD bots text[]")
        page = sa.text(f"""SELECT key, {number}, {message} FROM {table}
            WHERE key >= :key AND (key, {number}) > (:key, :number) AND {wanted}
            ORDER BY key, {number} LIMIT 5000""")
        update = sa.text(f"""UPDATE {table} AS t SET bots = r.bots
            FROM json_to_recordset(CAST(:rows AS json))
                AS r(key bigint, number integer, bots text[])
            WHERE t.key = r.key AND t.{number} = r.number AND t.key BETWEEN :first AND :last""")
        after = {"key": 0, "number": 0}
        while rows := execute(page, after).all():
            filled = [{"key": k, "number": n, "bots": _bots_of(read(data))} for k, n, data in rows]
            execute(update, {"rows": json.dumps(filled), "first": rows[0][0], "last": rows[-1][0]})
            after = {"key": rows[-1][0], "number": rows[-1][1]}


def _attempt_in(claims: bytes) -> Attempt:
    return Claims.FromString(claims).attempt


def _bots_of(attempt: Attempt) -> list[str]:
    return [share.host for share in attempt.allocation.hosts] or [attempt.bot]


def _store_last_attempts_with_results() -> None:
    """The attempts that exist stay in `attempt`, where the view finds them too."""
    op.execute("""ALTER TABLE task_result ADD number integer, ADD user_name text, ADD slots integer,
        ADD queued_at timestamptz, ADD started_at timestamptz, ADD attempt_ended_at timestamptz,
        ADD detail bytea, ADD bots text[], ADD namespace text, ADD project text, ADD licences jsonb,
        ADD cpus float8, ADD gpus float8, ADD memory_mib float8, ADD idle_slots float8,
        ADD idle_memory_mib float8""")
    op.execute("""CREATE INDEX ON task_result USING brin (ended_at, attempt_ended_at)
        WITH (autosummarize = on)""")
    columns = """key, number, user_name, queue, slots, queued_at, started_at, {} AS ended_at,
        detail, bots, namespace, project, licences, cpus, gpus, memory_mib, idle_slots,
        idle_memory_mib"""
    op.execute(f"""CREATE VIEW ended_attempt AS
        SELECT {columns.format("ended_at")} FROM attempt UNION ALL
        SELECT {columns.format("attempt_ended_at")} FROM task_result WHERE number IS NOT NULL""")


def _add_instructions() -> None:
    op.create_table(
        "instruction",
        sa.Column("id", sa.BigInteger, sa.Identity(always=False), primary_key=True),
        sa.Column("bot", sa.Text, nullable=False),
        sa.Column("key", sa.BigInteger, nullable=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("rank", sa.Integer, nullable=False),
        sa.Column("attempt_token", sa.Text, nullable=False),
        sa.Column("body", sa.LargeBinary, nullable=False),
        sa.Column("expires_at", sa.DateTime(timezone=True)),
        sa.Column("answer", sa.LargeBinary),
        postgresql_with={
            "autovacuum_vacuum_scale_factor": "0.01",
            "autovacuum_vacuum_threshold": "2000",
            "autovacuum_vacuum_cost_delay": "1",
            "vacuum_truncate": "false",
        },
    )
    op.create_index("instruction_bot_idx", "instruction", ["bot"])


def _add_notices() -> None:
    """Gives each channel a lane of the push queue. The items that exist keep their lanes."""
    op.execute("ALTER TABLE task_to_run ADD begin_told boolean")
    op.execute("ALTER TABLE dead_letter ADD channel text")
    op.execute("ALTER TABLE push_queue ADD channel text, DROP lane")
    op.execute("""ALTER TABLE push_queue ADD lane text NOT NULL GENERATED ALWAYS AS (
        CASE WHEN kind IN ('resolve', 'wake') THEN '' ELSE pool || coalesce('/' || channel, '') END
        ) STORED""")
    op.execute("CREATE INDEX ON push_queue (lane, user_name, urgency, available_at, id)")
    op.execute("CREATE INDEX ON push_queue (lane) WHERE backing_off")


def _bundle_items() -> None:
    """Lets a row of the push queue hold several items. The rows that exist hold one each."""
    op.execute("""ALTER TABLE push_queue ADD task_keys bigint[], ADD reservation_ids text[],
        ADD body_ends integer[], SET (toast_tuple_target = 8160)""")


def _let_tokens_expire() -> None:
    op.execute("ALTER TABLE token ADD expires_at timestamptz")


def _add_projects() -> None:
    op.execute("ALTER TABLE task ADD project text")


def _add_bills() -> None:
    """Copies what each attempt reserved and used out of its message, so that SQL can sum it."""
    names = ("cpus", "gpus", "memory_mib", "idle_slots", "idle_memory_mib")
    rates = [f"{name} float8 NOT NULL DEFAULT '0'" for name in names]
    op.execute(f"""CREATE TABLE past_use (
        user_name text NOT NULL, queue text NOT NULL, namespace text NOT NULL, project text,
        started_at timestamptz NOT NULL, ended_at timestamptz NOT NULL, attempts integer NOT NULL,
        licences jsonb, running float8 NOT NULL DEFAULT '0', slots float8 NOT NULL DEFAULT '0',
        {", ".join(rates)})""")
    op.execute("CREATE INDEX ON past_use (ended_at)")
    op.execute(f"""ALTER TABLE attempt ADD namespace text NOT NULL DEFAULT '', ADD project text,
        ADD licences jsonb, ADD {", ADD ".join(rates)}""")
    page = sa.text("""
        SELECT key, number, slots, detail, date_part('epoch', ended_at - started_at) AS seconds
        FROM attempt WHERE (key, number) > (:key, :number) ORDER BY key, number LIMIT 5000""")
    update = sa.text(f"""
        UPDATE attempt SET licences = new.licences,
            namespace = coalesce((SELECT namespace FROM task WHERE id = attempt.key >> 25), ''),
            {", ".join(f"{name} = coalesce(new.{name}, 0)" for name in names)}
        FROM json_to_recordset(CAST(:rows AS json)) AS new(
            key bigint, number integer, licences jsonb, {" float8, ".join(names)} float8)
        WHERE attempt.key BETWEEN :first AND :last
            AND (attempt.key, attempt.number) = (new.key, new.number)""")
    execute = op.get_bind().execute
    after = {"key": 0, "number": 0}
    while rows := execute(page, after).all():
        new = [
            {"key": row.key, "number": row.number, **_rates(row.detail, row.slots, row.seconds)}
            for row in rows
        ]
        execute(update, {"rows": json.dumps(new), "first": rows[0].key, "last": rows[-1].key})
        after = {"key": rows[-1].key, "number": rows[-1].number}


def _rates(detail: bytes, slots: int, seconds: float) -> dict[str, object]:
    attempt = Attempt.FromString(detail)
    hosts = attempt.allocation.hosts
    memory_mib = sum(host.resources.get("mem", 0) for host in hosts)
    rates: dict[str, object] = {
        "gpus": sum(host.resources.get("gpu", 0) for host in hosts),
        "memory_mib": memory_mib,
        "licences": dict(attempt.allocation.shared) or None,
    }
    if attempt.HasField("cpu_time") and seconds > 0:
        rates["cpus"] = cpus = attempt.cpu_time.ToNanoseconds() / 1e9 / seconds
        if len(hosts) <= 1:
            rates["idle_slots"] = max(0, slots - cpus)
            rates["idle_memory_mib"] = max(0, memory_mib - attempt.peak_memory_bytes / 2**20)
    return rates


def _note_submitting_tokens() -> None:
    """Older tasks have none, so their commands' tokens keep to the task's own namespace."""
    op.execute("ALTER TABLE task ADD COLUMN token_id bigint")


def _add_objects() -> None:
    """Lets the bytes of output and files be in an object store. Those that exist stay in place."""
    for table in ("output", "file_chunk"):
        op.execute(f"ALTER TABLE {table} ALTER data DROP NOT NULL, ADD object uuid")
        op.execute(f"CREATE INDEX {table}_object_idx ON {table} (object) WHERE object IS NOT NULL")
    op.execute("ALTER TABLE output ADD object_start integer, ADD object_bytes integer")
    op.execute("CREATE TABLE object_folder (id integer PRIMARY KEY, name uuid NOT NULL)")
    op.execute("CREATE TABLE dropped_object (object uuid PRIMARY KEY)")


def _add_file_lists() -> None:
    op.execute("""CREATE TABLE file_list (
        id bigint GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY,
        sha256 text REFERENCES file ON DELETE SET NULL,
        user_name text NOT NULL,
        entries integer NOT NULL,
        created_at timestamptz NOT NULL DEFAULT now())""")
    op.execute("CREATE UNIQUE INDEX ON file_list (sha256, user_name)")
    op.execute("""CREATE TABLE listed_file (
        list_id bigint, sha256 text REFERENCES file, PRIMARY KEY (list_id, sha256))""")
    op.execute("CREATE INDEX listed_file_sha256_idx ON listed_file (sha256)")


def _add_reuse_and_checkpoints() -> None:
    op.execute("""CREATE TABLE reuse (
        key bigint PRIMARY KEY, digest text NOT NULL, source_key bigint)""")
    op.execute("CREATE INDEX reuse_digest_key_idx ON reuse (digest, key) WHERE source_key IS NULL")
    op.execute(
        "CREATE INDEX reuse_source_key_idx ON reuse (source_key) WHERE source_key IS NOT NULL"
    )
    op.execute("""CREATE TABLE checkpoint (
        key bigint, rank integer, attempt integer NOT NULL, files bytea NOT NULL,
        PRIMARY KEY (key, rank))""")


def _add_deletion() -> None:
    op.execute("ALTER TABLE purge ADD ended_at timestamptz")
