"""Running an ended task again, and with it the tasks that were skipped because of it."""

from collections import defaultdict

from slotwise.common.ids import array_index, format_task_id, head_key, parse_task_id, task_key
from slotwise.pushqueue.items import Kind
from slotwise.pushqueue.store import dead_letters
from slotwise.server.errors import failed_precondition, not_found
from slotwise.server.tokens import Caller
from slotwise.server.turns import in_slices
from slotwise.tasks.queries.finder import TaskFinder
from slotwise.tasks.queries.views import View
from slotwise.tasks.store.retries import (
    dependent_retries,
    pairings,
    skipped_dependants,
    unmet_dependencies,
)
from slotwise.tasks.store.rows import TaskState
from slotwise.tasks.store.specs import Detail
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.submit.enqueue import NewTask, digest
from slotwise.tasks.submit.retry import latest_retries, notes_on_retry, task_to_repeat
from slotwise.tasks.submit.submitter import Submitter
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
                await self._finder.in_detail(view, Detail.WHOLE, caller), first
            )
        dependants = await self._owned_by(await skipped_dependants(self._store, view.key), caller)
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
        await self._pair_with_latest(view.key, new)
        if request_id:
            # Its dependencies may resolve otherwise when the call is repeated.
            new.fingerprint = digest(f"retry {view.key}".encode())
        return new

    async def _pair_with_latest(self, key: int, new: NewTask) -> None:
        """Has each element wait for the latest retry of its partner, unless that one was met."""
        paired = [(position, one) for position, one in enumerate(new.task.after) if one.paired]
        if not (paired and new.array):
            return
        met = {one for one, was in (await pairings(self._store.database, key)).items() if was}
        for position, after in paired:
            partners = [parse_task_id(after.id) + index + 1 for index in new.array.indices()]
            latest = await latest_retries(self._store, partners, met)
            new.partners[position] = [latest[one] for one in partners]

    async def _refuse_if_doomed(self, view: View, new: NewTask) -> None:
        original = {one.id for one in view.spec.task.after if not (one.group or one.paired)}
        unchanged = [parse_task_id(after.id) for after in new.task.after if after.id in original]
        unmet = await unmet_dependencies(self._store.database, view.key)
        others = await self._finder.existing([key for key in unchanged if key in unmet])
        causes = [other.key for other in others if not other.live]
        if not causes and new.partners:
            causes = _failed_partners(new, await pairings(self._store.database, view.key))
        if causes:
            raise failed_precondition(
                f"task {format_task_id(view.key)} would be skipped again; "
                f"retry {format_task_id(causes[0])}, which it depends on, first"
            )


def _failed_partners(new: NewTask, was_met: dict[int, bool | None]) -> list[int]:
    """For each element a partner that has already failed it, or nothing if one can still run."""
    failed = {
        array_index(key): key
        for keys in new.partners.values()
        for key in keys
        if was_met.get(key) is False
    }
    return list(failed.values()) if new.array and len(failed) == new.array.size else []


def _point_at_each_other(batch: dict[int, NewTask]) -> None:
    """A dependency on a task that is being retried becomes one on its retry."""
    awaited = {parse_task_id(after.id) for new in batch.values() for after in new.task.after}
    awaited.update(*(keys for new in batch.values() for keys in new.partners.values()))
    retries = _retried_elements(batch, awaited) | batch
    for new in batch.values():
        for position, after in enumerate(new.task.after):
            if after.paired:
                new.retried_partners |= {
                    key: retries[key] for key in new.partners[position] if key in retries
                }
            elif other := retries.get(parse_task_id(after.id)):
                new.named.append((position, other))


def _retried_elements(batch: dict[int, NewTask], keys: set[int]) -> dict[int, NewTask]:
    """The retry of each of the keys that is an element which its array's retry has."""
    indices = defaultdict(set)
    for key in keys:
        if (index := array_index(key)) is not None:
            indices[head_key(key)].add(index)
    return {
        head + index + 1: new
        for head, some in indices.items()
        if (new := batch.get(head)) and new.array
        for index in new.array.among(some)
    }
