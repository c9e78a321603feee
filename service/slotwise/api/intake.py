"""The way in for new tasks: admission, limits on load, and the shared commit."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import TypeVar

from slotwise.api.admission import Admission, link_names
from slotwise.api.allowance import Allowance
from slotwise.api.commits import isolating_failures
from slotwise.common.arrays import parse_array
from slotwise.common.batching import Batcher
from slotwise.server.errors import RefusedError, invalid, overloaded
from slotwise.server.tokens import Caller
from slotwise.tasks.enqueue import NewTask, Submission, enqueue
from slotwise.tasks.store import PAGE_SIZE, TaskStore
from slotwise.v1.tasks_pb2 import EnqueueTaskRequest

Item = TypeVar("Item")

MAX_UNCOMMITTED = 100_000
"""Tasks that one API process holds in memory on their way to the database; 4 KiB counts as one."""

_BYTES_PER_UNIT = 4096
_SECONDS_BETWEEN_BREAKS = 0.01
_GATHER_SECONDS = 0.003


class Intake:
    def __init__(self, store: TaskStore, admission: Admission, max_unfinished: int) -> None:
        self.admission = admission
        self._store = store
        self._allowance = Allowance(store.database, max_unfinished)
        self._uncommitted = 0
        self._commits: Batcher[Submission, None] = Batcher(
            lambda group: isolating_failures(self._commit, group), PAGE_SIZE, _GATHER_SECONDS
        )

    async def submit(
        self, requests: Sequence[EnqueueTaskRequest], caller: Caller, size_bytes: int, atomic: bool
    ) -> list[NewTask]:
        """One for each request, with its `number` or its `refusal`."""
        load = len(requests) + size_bytes // _BYTES_PER_UNIT
        if self._uncommitted + load > MAX_UNCOMMITTED:
            raise overloaded("tasks are arriving faster than they can be stored; try again shortly")
        self._uncommitted += load
        try:
            batch = await self._admit_all(requests, caller, atomic)
            if atomic:
                _raise_first_refusal(batch)
                link_names(batch)
            await self.store([new for new in batch if not new.refusal], atomic, load)
        finally:
            self._uncommitted -= load
        if atomic:
            _raise_first_refusal(batch)
        return batch

    async def store(self, admitted: list[NewTask], atomic: bool, load: int = 1) -> None:
        if not admitted:
            return
        user = admitted[0].task.user
        sizes = [(new, _size(new)) async for new in _with_breaks(admitted)]
        taken = sum(size for _, size in sizes)
        try:
            await self._allowance.take(user, taken)
        except RefusedError:
            taken = await self._without_repeats(sizes)
            await self._allowance.take(user, taken)
        # If the call is cut off, the commit may go ahead all the same.
        stored = taken
        try:
            await self._commits.submit(Submission(admitted, atomic), load)
            stored = sum(size for new, size in sizes if new.view)
        finally:
            self._allowance.settle(user, taken, stored)

    async def _without_repeats(self, sizes: Sequence[tuple[NewTask, int]]) -> int:
        """The sum of the sizes, less those of tasks whose request id is already in use."""
        keyed = {new.request_key: size for new, size in sizes if new.request_key}
        known = await self._store.numbers.known(list(keyed)) if keyed else {}
        plain = sum(size for new, size in sizes if not new.request_key)
        return plain + sum(size for key, size in keyed.items() if key not in known)

    async def _admit_all(
        self, requests: Sequence[EnqueueTaskRequest], caller: Caller, atomic: bool
    ) -> list[NewTask]:
        batch: list[NewTask] = []
        async for request in _with_breaks(requests):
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
    return parse_array(new.task.array).size if new.task.array else 1


async def _with_breaks(items: Iterable[Item]) -> AsyncIterator[Item]:
    """Lets other calls run. By the clock, since one task can cost as much as a thousand."""
    next_break = time.monotonic() + _SECONDS_BETWEEN_BREAKS
    for item in items:
        yield item
        if time.monotonic() > next_break:
            await asyncio.sleep(0)
            next_break = time.monotonic() + _SECONDS_BETWEEN_BREAKS


def _raise_first_refusal(batch: Sequence[NewTask]) -> None:
    for position, new in enumerate(batch):
        if refusal := new.refusal:
            field = ".".join(filter(None, (f"requests[{position}]", refusal.field)))
            raise RefusedError(refusal.code, refusal.message, field=field)
