"""One transaction's worth of transitions, gathered in memory and written in one statement."""

from slotwise.blobs.interface import BlobStore, NewOutput
from slotwise.common.ids import INDEX_BITS, INDEX_MASK, head_key
from slotwise.db.bulk import Writes, insert_sql, integers, upsert_sql
from slotwise.db.database import Database, SqlConnection
from slotwise.db.notifications import Channel
from slotwise.db.schema import tasks as tables
from slotwise.pushqueue.items import Kind, NewItem, dependency_item, push
from slotwise.tasks.store.rows import UNFINISHED, UNMADE, TaskState, ToRun
from slotwise.tasks.store.specs import Spec
from slotwise.v1.task_pb2 import Attempt, OutputChunk

_SAVE_TO_RUN = upsert_sql(tables.task_to_run)
_DELETE_TO_RUN = "DELETE FROM task_to_run WHERE key = ANY(%s::bigint[])"
_INSERT_RESULTS = insert_sql(tables.task_result)
_INSERT_ATTEMPTS = insert_sql(tables.attempt)

_MAX_MESSAGE_LENGTH = 2000


def storable(message: str) -> str:
    return message[:_MAX_MESSAGE_LENGTH].replace("\0", "")


class Change:
    """The locked rows, and what is to become of them. Whoever alters a row calls `save`."""

    def __init__(
        self,
        session: SqlConnection | Database,
        now: float,
        rows: dict[int, ToRun],
        specs: dict[int, Spec],
    ) -> None:
        self.session = session
        self.now = now
        self.rows = rows
        self.specs = specs
        self.items: list[NewItem] = []
        self.writes = Writes()
        self._saved: dict[int, ToRun] = {}
        self._results: list[dict[str, object]] = []
        self._ended_keys: list[int] = []
        self._attempts: list[dict[str, object]] = []
        self._output: list[NewOutput] = []

    def spec(self, row: ToRun) -> Spec:
        return self.specs[row.key >> INDEX_BITS]

    def head(self, row: ToRun) -> ToRun:
        """The row of its array, or itself if it is in none."""
        return self.rows[head_key(row.key)]

    def save(self, row: ToRun) -> None:
        self._saved[row.key] = row

    def add(self, row: ToRun) -> None:
        self.rows[row.key] = row
        self.save(row)

    def set_state(self, row: ToRun, state: TaskState) -> None:
        if row.key & INDEX_MASK:
            head = self.head(row)
            assert head.array_counts is not None
            head.array_counts[row.state] -= 1
            head.array_counts[state] = head.array_counts.get(state, 0) + 1
            self.save(head)
        row.state = state
        self.save(row)

    def finish(self, row: ToRun, state: TaskState, message: str = "") -> None:
        self.set_state(row, state)
        del self.rows[row.key], self._saved[row.key]
        self._ended_keys.append(row.key)
        result: dict[str, object] = {
            "key": row.key,
            "state": state,
            "queue": row.queue,
            "priority": row.priority,
            "ended_at": self.now,
        }
        if row.queue_alias:
            result["queue_alias"] = row.queue_alias
        if message:
            result["message"] = storable(message)
        if row.array_counts:
            result["array_counts"] = row.array_counts
        self._results.append(result)
        if row.watched:
            self.watch(row)

    def watch(self, row: ToRun) -> None:
        """Has the row's dependants told when it ends, which may be in this very change."""
        row.watched = True
        if row.key in self.rows:
            self.save(row)
        else:
            self.items.append(dependency_item(Kind.RESOLVE, row.pool, row.key))

    def record_attempt(self, row: ToRun, attempt: Attempt, unreported: bytes = b"") -> None:
        slots = sum(host.resources.get("slots", 0) for host in attempt.allocation.hosts)
        self._attempts.append(
            {
                "key": row.key,
                "number": attempt.number,
                "user_name": row.user_name,
                "queue": row.queue,
                "slots": slots or 1,
                "queued_at": row.queued_at,
                "started_at": attempt.start_time.seconds + attempt.start_time.nanos / 1e9,
                "ended_at": self.now,
                "detail": attempt.SerializeToString(),
            }
        )
        if unreported:
            self._attempts[-1]["unreported"] = unreported

    def record_output(self, key: int, attempt: int, rank: int, chunk: OutputChunk) -> None:
        self._output.append(NewOutput(key, attempt, rank, chunk.sequence, chunk.stream, chunk.data))

    async def write(self, blobs: BlobStore) -> None:
        for head in [row for row in self._saved.values() if row.array_counts is not None]:
            self._sum_up(head)
        writes = self.writes
        writes.add_rows(_SAVE_TO_RUN, [row.to_row() for row in self._saved.values()])
        writes.add_rows(_INSERT_ATTEMPTS, self._attempts)
        if self._results:
            writes.add(_DELETE_TO_RUN, integers(self._ended_keys))
            writes.add_rows(_INSERT_RESULTS, self._results)
            writes.notify(Channel.TASKS_ENDED)
        if self._output:
            await blobs.put_output(self._output, writes)
            writes.notify(Channel.OUTPUT)
        for item in self.items:
            if spec := self.specs.get(item.get("task_key", 0) >> INDEX_BITS):
                item["user_name"] = spec.task.user
        push(writes, self.items)
        await writes.run(self.session)

    def _sum_up(self, head: ToRun) -> None:
        """An array's state follows from its elements'."""
        counts = head.array_counts = {s: n for s, n in (head.array_counts or {}).items() if n}
        if TaskState.RUNNING in counts:
            head.state = TaskState.RUNNING
        elif TaskState.PENDING in counts or (UNMADE in counts and not (head.held or head.blocked)):
            head.state = TaskState.PENDING
        elif counts.keys() & {UNMADE, *UNFINISHED}:
            head.state = TaskState.WAITING
        else:
            self.finish(head, _outcome_of_array(head, counts), head.skip_reason or "")


def _outcome_of_array(head: ToRun, counts: dict[str, int]) -> TaskState:
    others = counts.keys() - {TaskState.SUCCEEDED}
    if not others:
        return TaskState.SUCCEEDED
    if head.cancel_requested:
        return TaskState.CANCELLED
    return TaskState(others.pop()) if len(others) == 1 else TaskState.FAILED
