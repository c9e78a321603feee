"""The second schema. Each step carries the existing rows over.

It has its own copy of every rule that it needs, so that no later change alters what it does.
"""

import zlib
from collections.abc import MutableSequence

import sqlalchemy as sa
from alembic import op
from google.protobuf.unknown_fields import UnknownFieldSet

from slotwise.v1.task_pb2 import Task, Template

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    _share_requirements()
    _excuse_caps_of_lost_bots()
    _let_elements_follow_their_arrays()
    _keep_real_queues()
    _write_templates()  # The shorter forms are made from what this writes.
    _abridge_large_tasks()
    _give_users_turns_in_the_push_queue()
    op.add_column(
        "task_to_run",
        sa.Column("cancel_forced", sa.Boolean, nullable=False, server_default="false"),
    )
    op.add_column("attempt", sa.Column("unreported", sa.LargeBinary))


_LSF_ENVIRONMENT_FIELD = 24
# A quick test for tasks that may need rewriting: that field's encoding, or the text `%{`.
_MAY_NEED_TEMPLATES = sa.text(r"""
    SELECT id FROM task
    WHERE position('\xc00101'::bytea IN spec) > 0 OR position('\x257b'::bytea IN spec) > 0""")
_SPECS_AT_ONCE = 50


def _write_templates() -> None:
    """Tasks with the flag `lsf_environment` get templates for the variables that it stood for."""
    task = sa.table("task", sa.column("id"), sa.column("spec"))
    update = task.update().where(task.c.id == sa.bindparam("number"))
    execute = op.get_bind().execute
    numbers = execute(_MAY_NEED_TEMPLATES).scalars().all()
    for start in range(0, len(numbers), _SPECS_AT_ONCE):
        batch = task.c.id.in_(numbers[start : start + _SPECS_AT_ONCE])
        rows = execute(task.select().where(batch)).all()
        execute(update, [{"number": row.id, "spec": _with_templates(row.spec)} for row in rows])


def _with_templates(stored: bytes) -> bytes:
    task = Task.FromString(stored)
    # In these paths, `%{` used to be plain text.
    for file in (task.stdout_file, task.stderr_file):
        if "%{" in file.path:
            file.path = file.path.replace("%{", "%{percent}{")
    unknown = UnknownFieldSet(task)
    if any(unknown[at].field_number == _LSF_ENVIRONMENT_FIELD for at in range(len(unknown))):
        task.DiscardUnknownFields()
        if "%J" in task.cwd or "%I" in task.cwd:
            task.cwd, task.make_cwd = task.cwd.replace("%{", "%{percent}{"), True
        name = "%{name}" if task.name else task.command[-1][:200].replace("%", "%{percent}")
        for variable, text, repeat in (
            ("LSB_JOBID", "%{number}", Template.ONCE),
            ("LSB_JOBINDEX", "%{index}", Template.ONCE),
            ("LSB_JOBNAME", name + "[%{index}]" if task.array else name, Template.ONCE),
            ("LSB_QUEUE", "%{queue}", Template.ONCE),
            ("LSB_DJOB_NUMPROC", "%{slots}", Template.ONCE),
            ("LSB_MAX_NUM_PROCESSORS", "%{slots}", Template.ONCE),
            ("LSB_MCPU_HOSTS", "%{host} %{host_slots}", Template.EACH_HOST),
            ("LSB_HOSTS", "%{host}", Template.EACH_SLOT),
            ("LS_SUBCWD", "%{submit_dir}", Template.ONCE),
        ):
            template = task.env_templates[variable]
            template.text, template.repeat = text, repeat
            template.separator = "" if repeat == Template.ONCE else " "
    return task.SerializeToString()


_SMALL_BYTES = 16 * 2**10


def _abridge_large_tasks() -> None:
    """Reads one at a time, since each may have 4 MiB."""
    op.add_column("task", sa.Column("outline", sa.LargeBinary))
    op.add_column("task", sa.Column("summary", sa.LargeBinary))
    op.add_column("task", sa.Column("shards", sa.ARRAY(sa.SmallInteger)))
    task = sa.table("task", *map(sa.column, ("id", "spec", "outline", "summary", "shards")))
    execute = op.get_bind().execute
    large = sa.select(task.c.id).where(sa.func.octet_length(task.c.spec) > _SMALL_BYTES)
    for number in execute(large).scalars().all():
        stored = execute(sa.select(task.c.spec).where(task.c.id == number)).scalar_one()
        forms = _shorter_forms(Task.FromString(stored))
        execute(task.update().where(task.c.id == number).values(forms))


def _shorter_forms(task: Task) -> dict[str, object]:
    """Cuts the task down to its outline, and then to its summary if it is still large."""
    for private in ("env", "env_templates", "inputs"):
        task.ClearField(private)
    if task.ByteSize() > _SMALL_BYTES:
        task.abridged = True
        _keep_start(task.command, 2000)
        _keep_start(task.collect, 500)
        del task.after[20:]
    forms: dict[str, object] = {"outline": task.SerializeToString()}
    if task.ByteSize() > _SMALL_BYTES:
        forms["shards"] = [
            zlib.crc32("\n".join(sorted(part.dimensions)).encode()) % 16 for part in task.slices
        ]
        _keep_start(task.tags, 2000)
        task.array = task.array[:500]
        for part in task.slices:
            part.request = part.request[:500]
            _keep_start(part.dimensions, 500)
        forms["summary"] = task.SerializeToString()
    return forms


def _keep_start(texts: MutableSequence[str], length: int) -> None:
    kept = []
    for text in texts:
        if length <= 0:
            break
        kept.append(text[:length])
        length -= len(text) + 1
    texts[:] = kept


# An element is left behind if it has not been touched since its array was held or released, or if
# it still has the queue or priority that its array was submitted with. Any other difference from
# its array is taken to be a change to that element alone.
_MARK_OWN_CHANGES = sa.text("""
    UPDATE task_to_run AS element SET changes = json_strip_nulls(json_build_object(
        'held', CASE WHEN element.held <> head.held AND (element.queued_at > head.queued_at
            OR element.held AND element.queued_at = head.queued_at) THEN 1 END,
        'queue', CASE WHEN element.queue NOT IN (head.queue, :queue) THEN 1 END,
        'priority', CASE WHEN element.priority NOT IN (head.priority, :priority) THEN 1 END))
    FROM task_to_run AS head
    WHERE head.key = :key AND element.key > :key AND element.key <= :last_key
        AND (element.held, element.queue, element.priority)
            <> (head.held, head.queue, head.priority)""")


def _let_elements_follow_their_arrays() -> None:
    """A hold, release or move that was cut off part of the way through an array is finished."""
    op.add_column("task_to_run", sa.Column("changes", sa.JSON))
    op.execute("""
        UPDATE task_to_run SET changes = json_build_object('held', 1, 'queue', 1, 'priority', 1)
        WHERE array_counts IS NOT NULL""")
    connection = op.get_bind()
    arrays = sa.text("SELECT key FROM task_to_run WHERE array_counts IS NOT NULL")
    spec = sa.text("SELECT spec FROM task WHERE id = :id")
    for key in connection.scalars(arrays).all():
        task = Task.FromString(connection.execute(spec, {"id": key >> 25}).scalar_one())
        span = {"key": key, "last_key": key + 2**25 - 1}
        submitted = {"queue": task.queue, "priority": task.priority}
        connection.execute(_MARK_OWN_CHANGES, span | submitted)
    op.execute("DELETE FROM push_queue WHERE kind = 'wake' AND task_key & (1 << 25) - 1 <> 0")
    op.execute("""
        INSERT INTO push_queue (kind, urgency, pool, task_key)
        SELECT 'align', 0, '', key FROM task_to_run WHERE array_counts IS NOT NULL""")


def _keep_real_queues() -> None:
    """Rows hold the name that was given. A worker reads the farm file, and writes the queue."""
    op.add_column("task_to_run", sa.Column("queue_alias", sa.Text))
    op.add_column("task_result", sa.Column("queue_alias", sa.Text))
    op.execute("""
        INSERT INTO push_queue (kind, urgency, pool, task_key)
        SELECT 'remap', -2147483647, name, 0 FROM pool
        WHERE name IN (SELECT pool FROM task_to_run)""")


def _give_users_turns_in_the_push_queue() -> None:
    op.add_column("push_queue", sa.Column("user_name", sa.Text, nullable=False, server_default=""))
    op.drop_index("push_queue_lane_urgency_available_at_id_idx")
    op.create_index(
        "push_queue_lane_user_name_urgency_available_at_id_idx",
        "push_queue",
        ["lane", "user_name", "urgency", "available_at", "id"],
    )


def _share_requirements() -> None:
    """Existing reservations keep their whole bodies, and name no requirement."""
    key = sa.Text(collation="C")
    op.create_table(
        "requirement",
        sa.Column("pool", key, primary_key=True),
        sa.Column("digest", key, primary_key=True),
        sa.Column("body", sa.LargeBinary, nullable=False),
        sa.Column("used_ms", sa.BigInteger, nullable=False),
    )
    for table in ("reservation", "ended_reservation"):
        op.add_column(table, sa.Column("requirement", key))
        op.create_index(
            f"{table}_requirement_idx",
            table,
            ["requirement"],
            postgresql_where=sa.text("requirement IS NOT NULL"),
        )


def _excuse_caps_of_lost_bots() -> None:
    """A lost bot's tasks count against limits again, though others may have taken their place."""
    op.execute(
        """
        INSERT INTO scheduler_state (pool, kind, key, value)
        SELECT pool, 'mark', 'reconfigured_ms', (extract(epoch FROM now()) * 1000)::bigint::text
        FROM reservation WHERE strpos(progress, '"licences"') > 0 GROUP BY pool
        ON CONFLICT (pool, kind, key) DO UPDATE SET value = excluded.value
        """
    )
