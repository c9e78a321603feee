"""The rows of `task_to_run` that this process last wrote or read, each with its version.

Nothing here is trusted: `unlocked.py` checks the version of every row that a transition has seen.
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from slotwise.tasks.store.rows import Contents, LiveRow, TaskState, ToRun

# A version is the id of the transaction that wrote the row, which every writer moves unasked. A
# restored or promoted server gives ids out again, so the time of its start is mixed in.
_SERVER = "((date_part('epoch', pg_postmaster_start_time()) * 1e6)::bigint << 32)"
VERSION = f"({_SERVER} | xmin::text::bigint)"
"""SQL for a row's version."""

CLOCK = "date_part('epoch', clock_timestamp()) AS now"
STAMP = f"{_SERVER} | pg_current_xact_id()::xid::text::bigint AS version, {CLOCK}"
"""SQL for the columns of a `Stamp`."""

_MAX_CLAIMS_BYTES = 1024


class Stamp(NamedTuple):
    version: int
    """That of each row which the statement's transaction writes."""
    now: float


class RowCache:
    """The newest rows, up to a number."""

    def __init__(self, max_rows: int) -> None:
        self.max_rows = max_rows
        self.rows: OrderedDict[int, tuple[int, Contents]] = OrderedDict()
        """The version and the contents, by key."""

    def add(self, row: LiveRow, version: int) -> None:
        """Keeps a committed row, unless it is large, or must wait for a worker to change it."""
        contents = row.contents()
        is_task = isinstance(row, ToRun)
        if (is_task and row.state == TaskState.WAITING) or (
            len(contents[2] or b"") > _MAX_CLAIMS_BYTES
        ):
            self.rows.pop(row.key, None)
            return
        self.rows[row.key] = version, contents
        self.rows.move_to_end(row.key)
        if len(self.rows) > self.max_rows:
            self.rows.popitem(last=False)

    def forget(self, keys: Iterable[int]) -> None:
        for key in keys:
            self.rows.pop(key, None)
