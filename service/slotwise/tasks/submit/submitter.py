"""The way in for new tasks: admission, limits on load, and the shared commit."""

from collections import Counter
from collections.abc import Iterator, Sequence

from slotwise.common.batching import Batcher
from slotwise.server.errors import RefusedError, invalid, overloaded
from slotwise.server.tokens import Caller
from slotwise.server.turns import in_slices, turn
from slotwise.tasks.store.tasks import PAGE_SIZE, TaskStore
from slotwise.tasks.submit.admission import Admission, link_names
from slotwise.tasks.submit.enqueue import NewTask, Submission, enqueue
from slotwise.tasks.submit.unfinished_limit import UnfinishedLimit
from slotwise.tasks.transitions.commits import isolating_failures
from slotwise.v1.tasks_pb2 import EnqueueTaskRequest

MAX_UNCOMMITTED = 100_000
"""How many tasks one API process may hold on their way to the database; 4 KiB counts as one."""

MAX_ATOMIC_DEPENDENCIES = 100_000

_BYTES_PER_UNIT = 4096
_DEPENDENCIES_PER_UNIT = 10
_LIGHT_LOAD = 500
"""The load, in plain tasks, that one user may have in the shared commits at once."""


class Submitter:
    def __init__(self, store: TaskStore, admission: Admission, max_unfinished: int) -> None:
        self.admission = admission
        self._store = store
        self._limit = UnfinishedLimit(store.database, max_unfinished)
        self._uncommitted = 0
        self._uncommitted_by_user: Counter[str] = Counter()
        self._shared_by_user: Counter[str] = Counter()
        self._commits: Batcher[Submission, None] = Batcher(
            lambda group: isolating_failures(self._commit, group), PAGE_SIZE
        )

    async def submit(
        self, requests: Sequence[EnqueueTaskRequest], caller: Caller, size_bytes: int, atomic: bool
    ) -> list[NewTask]:
        """Stores the tasks, and gives each with its `number` or its `refusal`."""
        load = len(requests) + size_bytes // _BYTES_PER_UNIT
        is_light = self._uncommitted_by_user[caller.name] + load <= _LIGHT_LOAD
        if self._uncommitted + load > MAX_UNCOMMITTED and not is_light:
            raise overloaded("tasks are arriving faster than they can be stored; try again shortly")
        self._uncommitted += load
        self._uncommitted_by_user[caller.name] += load
        try:
            batch = await self._admit_all(requests, caller, atomic)
            if atomic:
                _raise_first_refusal(batch)
                _check_dependency_count(batch)
                link_names(batch)
            await self.store([new for new in batch if not new.refusal], caller, atomic)
        finally:
            self._uncommitted -= load
            self._uncommitted_by_user[caller.name] -= load
        if atomic:
            _raise_first_refusal(batch)
        return batch

    async def store(self, admitted: list[NewTask], caller: Caller, atomic: bool) -> None:
        if not admitted:
            return
        user = admitted[0].task.user
        sizes = [(new, _size(new)) for new in admitted]
        taken = sum(size for _, size in sizes)
        try:
            await self._limit.take(user, taken)
        except RefusedError:
            taken = await self._without_repeats(sizes)
            await self._limit.take(user, taken)
        # If the call is cut off, the commit may go ahead all the same.
        stored = taken
        try:
            await self._write(admitted, caller.name, atomic)
            stored = sum(size for new, size in sizes if new.view)
        finally:
            self._limit.settle(user, taken, stored)

    async def _write(self, admitted: list[NewTask], user: str, atomic: bool) -> None:
        """Commits the tasks. Light calls share a commit; a heavy one has its own."""
        loads = [(new, _load(new)) async for new in in_slices(admitted)]
        load = sum(one for _, one in loads)
        if self._shared_by_user[user] + load > _LIGHT_LOAD:
            async with turn(user):
                for page in [admitted] if atomic else _pages(loads):
                    await enqueue(self._store, [Submission(page, atomic)])
            return
        self._shared_by_user[user] += load
        try:
            await self._commits.submit(Submission(admitted, atomic), load)
        finally:
            self._shared_by_user[user] -= load

    async def _without_repeats(self, sizes: Sequence[tuple[NewTask, int]]) -> int:
        """The sum of the sizes, less those of tasks whose request id is already in use."""
        keyed = {new.request_key: size for new, size in sizes if new.request_key}
        known = await self._store.new_ids.known(list(keyed)) if keyed else {}
        plain = sum(size for new, size in sizes if not new.request_key)
        return plain + sum(size for key, size in keyed.items() if key not in known)

    async def _admit_all(
        self, requests: Sequence[EnqueueTaskRequest], caller: Caller, atomic: bool
    ) -> list[NewTask]:
        batch: list[NewTask] = []
        async for request in in_slices(requests):
            try:
                new = await self.admission.admit(request.task, request.request_id, caller)
                if not atomic and new.task.after and any(after.name for after in new.task.after):
                    raise invalid("task.after", "a name can be used only in an atomic batch")
            except RefusedError as refusal:
                new = NewTask(request.task, refusal=refusal)
            batch.append(new)
        return batch

    async def _commit(self, group: list[Submission]) -> list[None]:
        await enqueue(self._store, group)
        return [None] * len(group)


def _size(new: NewTask) -> int:
    return new.array.size if new.array else 1


def _load(new: NewTask) -> int:
    """What it costs to store, in plain tasks."""
    task = new.task
    return 1 + task.ByteSize() // _BYTES_PER_UNIT + len(task.after) // _DEPENDENCIES_PER_UNIT


def _pages(loads: Sequence[tuple[NewTask, int]]) -> Iterator[list[NewTask]]:
    page: list[NewTask] = []
    room = PAGE_SIZE
    for new, load in loads:
        if page and load > room:
            yield page
            page, room = [], PAGE_SIZE
        page.append(new)
        room -= load
    yield page


def _check_dependency_count(batch: Sequence[NewTask]) -> None:
    """Bounds a batch's dependencies, since the tasks they are on stay locked while it is stored."""
    count, most = sum(len(new.task.after) for new in batch), MAX_ATOMIC_DEPENDENCIES
    if count > most:
        problem = f"they have {count:,} dependencies, and an atomic batch may have {most:,}"
        raise invalid("requests", problem)


def _raise_first_refusal(batch: Sequence[NewTask]) -> None:
    for position, new in enumerate(batch):
        if refusal := new.refusal:
            field = ".".join(filter(None, (f"requests[{position}]", refusal.field)))
            raise RefusedError(refusal.code, refusal.message, field=field)
