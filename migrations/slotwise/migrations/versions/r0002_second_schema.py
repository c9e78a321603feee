"""The second schema. Each step carries the existing rows over."""

import sqlalchemy as sa
from alembic import op

from slotwise.tasks.abridging import SMALL_BYTES
from slotwise.tasks.specs import Spec
from slotwise.v1.task_pb2 import Task

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    _abridge_large_tasks()
    op.add_column(
        "task_to_run",
        sa.Column("cancel_forced", sa.Boolean, nullable=False, server_default="false"),
    )
    op.add_column("attempt", sa.Column("unreported", sa.LargeBinary))


def _abridge_large_tasks() -> None:
    """Reads one at a time, since each may have 4 MiB."""
    op.add_column("task", sa.Column("outline", sa.LargeBinary))
    op.add_column("task", sa.Column("summary", sa.LargeBinary))
    op.add_column("task", sa.Column("shards", sa.ARRAY(sa.SmallInteger)))
    task = sa.table("task", *map(sa.column, ("id", "spec", "outline", "summary", "shards")))
    execute = op.get_bind().execute
    large = sa.select(task.c.id).where(sa.func.octet_length(task.c.spec) > SMALL_BYTES)
    for number in execute(large).scalars().all():
        stored = execute(sa.select(task.c.spec).where(task.c.id == number)).scalar_one()
        forms = Spec(Task.FromString(stored), len(stored)).shorter_forms()
        execute(task.update().where(task.c.id == number).values(forms))
