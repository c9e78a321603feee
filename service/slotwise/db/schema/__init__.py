"""Every table. Importing this package fills `metadata`."""

from slotwise.db.schema import access, backend, files, instructions, pools, pushqueue, tasks, web
from slotwise.db.schema.base import metadata

__all__ = [
    "access",
    "backend",
    "files",
    "instructions",
    "metadata",
    "pools",
    "pushqueue",
    "tasks",
    "web",
]
