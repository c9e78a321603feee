"""The third schema. Each step carries the existing rows over."""

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    pass
