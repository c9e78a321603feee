"""The third schema. Each step carries the existing rows over."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    _note_submitting_tokens()
    _add_instructions()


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


def _note_submitting_tokens() -> None:
    """Older tasks have none, so their commands' tokens keep to the task's own namespace."""
    op.execute("ALTER TABLE task ADD COLUMN token_id bigint")
