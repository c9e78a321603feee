"""One transaction's worth of transitions, gathered in memory and written in one statement."""

from collections import defaultdict

from prometheus_client import Counter

from slotwise.blobs.content import BlobStore, NewOutput, Place
from slotwise.common.ids import INDEX_BITS, INDEX_MASK, head_key
from slotwise.db.bulk import IF_GUARD_HOLDS, Writes, insert_sql, integers, upsert_sql
from slotwise.db.database import Database, SqlConnection
from slotwise.db.notifications import Channel
from slotwise.db.schema import tasks as tables
from slotwise.db.statements import Statement
from slotwise.instructions.members import Member, running_members
from slotwise.instructions.store import tell
from slotwise.pushqueue.items import Kind, NewItem, dependency_item, push
from slotwise.tasks.store.metrics import ATTEMPTS_ENDED, TASKS_ENDED
from slotwise.tasks.store.notices import notice_items
from slotwise.tasks.store.rates import rates_of
from slotwise.tasks.store.rows import (
    ArrayRow,
    Contents,
    LiveRow,
    TaskState,
    ToRun,
    bots_of,
    seconds_of,
)
from slotwise.tasks.store.specs import Spec
from slotwise.v1.instructions_pb2 import Instruction
from slotwise.v1.task_pb2 import Attempt, OutputChunk

_SAVE_TO_RUN = Statement(upsert_sql(tables.task_to_run))
_INSERT_TO_RUN = Statement(insert_sql(tables.task_to_run))
_DELETE_TO_RUN = Statement(
    f"DELETE FROM task_to_run WHERE key = ANY(%(keys)s::bigint[]) AND {IF_GUARD_HOLDS}"
)
_INSERT_RESULTS = Statement(insert_sql(tables.task_result))
_INSERT_ATTEMPTS = Statement(insert_sql(tables.attempt))

_MAX_MESSAGE_LENGTH = 2000


def storable(message: str) -> str:
    return message[:_MAX_MESSAGE_LENGTH].replace("\0", "")


class Change:
    """The rows of one transaction. Each that is altered or added is stored with it."""

    def __init__(
        self,
        connection: SqlConnection | Database,
        now: float,
        rows: dict[int, LiveRow],
        specs: dict[int, Spec],
        as_read: dict[int, Contents] | None = None,
    ) -> None:
        """`as_read` is each row's `contents()`, if the caller has them already."""
        self.connection = connection
        self.now = now
        self.rows = rows
        self.specs = specs
        self.items: list[NewItem] = []
        self.writes = Writes()
        self._as_read = as_read or {key: row.contents() for key, row in rows.items()}
        """The rows that may still be as they were read. Only these need comparing."""
        self._only_adds = not rows
        self.saved: list[LiveRow] = []
        """The unfinished rows that `gather` has found altered or added."""
        self.ended_keys: list[int] = []
        self._results: list[dict[str, object]] = []
        self._endings: defaultdict[tuple[Counter, str, str], int] = defaultdict(int)
        self._attempts: list[dict[str, object]] = []
        self._output: list[NewOutput] = []
        self._instructions: list[tuple[list[Member], Instruction]] = []

    def spec(self, row: LiveRow) -> Spec:
        return self.specs[row.key >> INDEX_BITS]

    def to_run(self, key: int) -> ToRun | None:
        """The row of an unfinished task or element, but not of a whole array."""
        row = self.rows.get(key)
        return row if isinstance(row, ToRun) else None

    def head(self, row: LiveRow) -> LiveRow:
        """The row of its array, or the row itself if it is not an element."""
        return self.rows[head_key(row.key)]

    def add(self, row: LiveRow) -> None:
        self.rows[row.key] = row

    def set_state(self, row: LiveRow, state: TaskState) -> None:
        if row.key & INDEX_MASK:
            head = self.head(row)
            assert isinstance(head, ArrayRow)
            head.count(row.state, -1)
            head.count(state, 1)
        row.state = state
        self._as_read.pop(row.key, None)

    def finish(self, row: LiveRow, state: TaskState, message: str = "") -> None:
        self.set_state(row, state)
        del self.rows[row.key]
        self.ended_keys.append(row.key)
        result = self._take_last_attempt(row.key)
        result |= {
            "key": row.key,
            "state": state,
            "queue": row.queue,
            "priority": row.priority,
            "ended_at": self.now,
        }
        if row.queue_alias:
            result["queue_alias"] = row.queue_alias
        if row.time_limit_ms:
            result["time_limit_ms"] = row.time_limit_ms
        if message:
            result["message"] = storable(message)
        if isinstance(row, ArrayRow):
            result["array_counts"] = row.array_counts
        else:
            self._endings[TASKS_ENDED, row.pool, state] += 1
        self._results.append(result)
        if row.watched:
            self.watch(row)
        if not row.key & INDEX_MASK and (task := self.spec(row).task).notify:
            self.items += notice_items(task, row, state, self.now, storable(message))

    def _take_last_attempt(self, key: int) -> dict[str, object]:
        """The columns of the attempt that a task has just ended with, if any, for its result.

        One that a late result may amend keeps a row of its own, so that no result is ever updated.
        """
        attempts = self._attempts
        if not attempts or attempts[-1]["key"] != key or "unreported" in attempts[-1]:
            return {}
        columns = attempts.pop()
        columns["attempt_ended_at"] = columns.pop("ended_at")
        return columns

    def tell_of_start(self, row: ToRun) -> None:
        """Queues the notices of a task's start, if this is its first or its array's."""
        if row.attempts > 1 or not (task := self.spec(row).task).notify:
            return
        head = self.head(row)
        if isinstance(head, ArrayRow):
            if head.begin_told:
                return
            head.begin_told = True
        self.items += notice_items(task, head, TaskState.RUNNING, self.now)

    def watch(self, row: LiveRow) -> None:
        """Arranges that the row's dependants hear of its end, which may be in this change."""
        row.watched = True
        if row.key not in self.rows:
            self.items.append(dependency_item(Kind.RESOLVE, row.pool, row.key))

    def instruct(self, row: ToRun, instruction: Instruction, rank: int | None = None) -> None:
        """Tells one member of the row's running attempt, or all, once this change is committed."""
        members = [one for one in running_members(row.key, row.claims) if rank in (None, one.rank)]
        self._instructions.append((members, instruction))

    def record_attempt(self, row: ToRun, attempt: Attempt, unreported: bytes = b"") -> None:
        task = self.spec(row).task
        stored: dict[str, object] = {
            "key": row.key,
            "number": attempt.number,
            "user_name": row.user_name,
            "queue": row.queue,
            "namespace": task.namespace,
            "queued_at": row.queued_at,
            "started_at": seconds_of(attempt.start_time),
            "ended_at": seconds_of(attempt.end_time),
            "detail": attempt.SerializeToString(),
            "bots": bots_of(attempt),
            **rates_of(attempt)._asdict(),
        }
        if task.project:
            stored["project"] = task.project
        if attempt.allocation.shared:
            stored["licences"] = dict(attempt.allocation.shared)
        if unreported:
            stored["unreported"] = unreported
        self._attempts.append(stored)
        self._endings[ATTEMPTS_ENDED, row.pool, Attempt.State.Name(attempt.state)] += 1

    def record_output(
        self, key: int, attempt: int, rank: int, chunk: OutputChunk, place: Place | None
    ) -> None:
        self._output.append(
            NewOutput(key, attempt, rank, chunk.sequence, chunk.stream, chunk.data, place)
        )

    def gather(self, blobs: BlobStore) -> None:
        """Adds all that has changed to `writes`. An array ends here, after its last element."""
        altered = [
            row
            for key, row in self.rows.items()
            if key not in self._as_read or row.contents() != self._as_read[key]
        ]
        for row in altered:
            if isinstance(row, ArrayRow) and not row.sum_up():
                self.finish(row, _outcome_of_array(row), row.skip_reason or "")
        self.saved = [row for row in altered if row.key in self.rows]
        writes = self.writes
        save = _INSERT_TO_RUN if self._only_adds else _SAVE_TO_RUN
        writes.add_rows(save, [row.to_row() for row in self.saved])
        writes.add_rows(_INSERT_ATTEMPTS, self._attempts)
        if self._results:
            writes.add(_DELETE_TO_RUN, keys=integers(self.ended_keys))
            writes.add_rows(_INSERT_RESULTS, self._results)
            writes.notify(Channel.TASKS_ENDED)
        if self._output:
            blobs.put_output(self._output, writes)
            writes.notify(Channel.OUTPUT)
        for item in self.items:
            if spec := self.specs.get(item.get("task_key", 0) >> INDEX_BITS):
                item["user_name"] = spec.task.user
        push(writes, self.items)
        tell(writes, self._instructions)

    def count_endings(self) -> None:
        """Adds to the metrics. Call it after the commit, so that what fails is never counted."""
        for (counter, pool, state), count in self._endings.items():
            counter.labels(pool, state).inc(count)


def _outcome_of_array(head: ArrayRow) -> TaskState:
    others = head.array_counts.keys() - {TaskState.SUCCEEDED}
    if not others:
        return TaskState.SUCCEEDED
    if head.cancel_requested:
        return TaskState.CANCELLED
    return TaskState(others.pop()) if len(others) == 1 else TaskState.FAILED
