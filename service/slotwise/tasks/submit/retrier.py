"""Running an ended task again, and with it the tasks that were skipped because of it."""

from slotwise.common.ids import INDEX_MASK, format_task_id, head_key, parse_task_id, task_key
from slotwise.pushqueue.items import Kind
from slotwise.pushqueue.store import dead_letters
from slotwise.server.errors import failed_precondition, not_found
from slotwise.server.tokens import Caller
from slotwise.server.turns import in_slices
from slotwise.tasks.queries.finder import TaskFinder
from slotwise.tasks.queries.views import View
from slotwise.tasks.store.retries import dependent_retries, skipped_dependants, unmet_dependencies
from slotwise.tasks.store.rows import TaskState
from slotwise.tasks.store.specs import Detail
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.submit.enqueue import NewTask, digest
from slotwise.tasks.submit.retry import notes_on_retry, task_to_repeat
from slotwise.tasks.submit.submitter import Submitter
from slotwise.v1.task_pb2 import Task
from slotwise.v1.tasks_pb2 import RetryTaskRequest, RetryTaskResponse

_MAX_DEPENDANTS_BYTES = 64 * 2**20


class Retrier:
    def __init__(self, store: TaskStore, finder: TaskFinder, submitter: Submitter) -> None:
        self._store = store
        self._finder = finder
        self._submitter = submitter

    async def retry(self, request: RetryTaskRequest, caller: Caller) -> RetryTaskResponse:
        view = await self._finder.owned(request.id, caller, "retry")
        first = await self._admit(view, request.request_id, caller)
        if view.row.state == TaskState.SKIPPED:
            await self._refuse_if_doomed(
                await self._finder.in_detail(view, Detail.WHOLE, caller), first.task
            )
        dependants = await self._owned_by(
            await skipped_dependants(self._store.database, view.key), caller
        )
        batch = {view.key: first}
        room_bytes = _MAX_DEPENDANTS_BYTES
        async for other in in_slices(dependants if request.with_dependants else ()):
            if room_bytes <= 0:
                break
            request_id = request.request_id and digest(f"{request.request_id}/{other.key}".encode())
            batch[other.key] = await self._admit(other, request_id, caller)
            room_bytes -= batch[other.key].task.ByteSize()
        _point_at_each_other(batch)
        await self._submitter.store(list(batch.values()), caller, atomic=True)
        for new in batch.values():
            if new.refusal:
                raise new.refusal
        keys = [task_key(new.number) for new in batch.values()]
        if request.with_dependants and request.request_id:
            # A repeat of the call finds none left to retry, and must still name them.
            keys += await dependent_retries(self._store.database, keys[0])
        stored = await self._owned_by(list(dict.fromkeys(keys)), caller)
        tasks = [one.to_task() for one in stored]
        for task in tasks:
            task.notes.extend(await notes_on_retry(self._store, task))
        return RetryTaskResponse(
            tasks=tasks,
            skipped_dependants=[format_task_id(d.key) for d in dependants if d.key not in batch],
        )

    async def retry_dead_letter(self, letter_id: int, caller: Caller) -> str:
        """Queues the item again. If it was to run a task that has ended, gives a retry's id."""
        database = self._store.database
        letter = await dead_letters.get_dead_letter(database, letter_id)
        if letter is None:
            raise not_found("id", f"there is no dead letter {letter_id}")
        views = await self._finder.existing([letter.task_key]) if letter.task_key else []
        if not views or views[0].live or letter.kind == Kind.NOTICE:
            await dead_letters.requeue_dead_letter(database, letter_id)
            return ""
        again = RetryTaskRequest(
            id=format_task_id(views[0].key), request_id=f"dead letter {letter_id}"
        )
        retried = await self.retry(again, caller)
        await dead_letters.delete_dead_letter(database, letter_id)
        return retried.tasks[0].id

    async def _owned_by(self, keys: list[int], caller: Caller) -> list[View]:
        return [
            view
            for view in await self._finder.existing(keys)
            if caller.owns(view.spec.task.user) and caller.sees(view.spec.task.namespace)
        ]

    async def _admit(self, view: View, request_id: str, caller: Caller) -> NewTask:
        task = await task_to_repeat(
            self._store, await self._finder.in_detail(view, Detail.WHOLE, caller)
        )
        new = await self._submitter.admission.admit(task, request_id, caller, view.spec.task.user)
        new.task.retry_of = format_task_id(view.key)
        if request_id:
            # Its dependencies may resolve otherwise when the call is repeated.
            new.fingerprint = digest(f"retry {view.key}".encode())
        return new

    async def _refuse_if_doomed(self, view: View, task: Task) -> None:
        original = {one.id for one in view.spec.task.after if not (one.group or one.paired)}
        unchanged = [parse_task_id(after.id) for after in task.after if after.id in original]
        unmet = await unmet_dependencies(self._store.database, view.key)
        for other in await self._finder.existing([key for key in unchanged if key in unmet]):
            if not other.live:
                raise failed_precondition(
                    f"task {format_task_id(view.key)} would be skipped again; "
                    f"retry {format_task_id(other.key)}, which it depends on, first"
                )


def _point_at_each_other(batch: dict[int, NewTask]) -> None:
    """A dependency on a task that is being retried becomes one on its retry."""
    for new in batch.values():
        for position, after in enumerate(new.task.after):
            key = parse_task_id(after.id)
            other = batch.get(key) or batch.get(head_key(key))
            if other and not after.paired and (not key & INDEX_MASK or _has_element(other, key)):
                new.named.append((position, other))


def _has_element(new: NewTask, key: int) -> bool:
    return new.array is not None and (key & INDEX_MASK) - 1 in new.array
