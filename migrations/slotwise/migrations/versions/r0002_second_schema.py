"""The second schema. Each step carries the existing rows over."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("attempt", sa.Column("unreported", sa.LargeBinary))
