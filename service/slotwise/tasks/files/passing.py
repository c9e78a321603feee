"""The files that a task gets from those that it depends on."""

from collections.abc import AsyncIterator
from typing import NamedTuple

from slotwise.common.errors import InputError, quoted
from slotwise.common.ids import array_index, format_task_id, parse_task_id, task_key, task_number
from slotwise.common.inputs import MAX_INPUT_FILES
from slotwise.common.scratch import by_folder, sources_of
from slotwise.server.turns import in_slices
from slotwise.tasks.store.rows import TaskState
from slotwise.tasks.store.specs import Spec
from slotwise.tasks.store.tasks import TaskStore
from slotwise.v1.task_pb2 import Attempt, File, Task

_ELEMENTS_READ_AT_ONCE = 100


class Passed(NamedTuple):
    giver: int
    """The id of the task that has the file."""
    file: File


async def passed_files(store: TaskStore, task: Task) -> list[Passed]:
    """What the task's sources collected, by path. All must have succeeded. Raises `InputError`."""
    found: dict[str, Passed] = {}
    for source in dict.fromkeys(sources_of(task)):
        async for key, folder, attempt in _results(store, parse_task_id(source)):
            for rank, files in by_folder(attempt.collected).items():
                async for one in in_slices(files):
                    one.path, one.rank = "/".join(filter(None, (folder, rank, one.path))), 0
                    first = found.setdefault(one.path, Passed(task_number(key), one))
                    if first.file != one:
                        both = f"tasks {first.giver} and {task_number(key)}"
                        raise InputError(f"{both} pass on different files as {quoted(one.path)}")
            if len(found) > MAX_INPUT_FILES:
                raise InputError(f"it is passed more than the limit of {MAX_INPUT_FILES:,} inputs")
    most_bytes = store.blobs.limits.task_bytes
    if sum(one.file.size_bytes for one in found.values()) > most_bytes:
        raise InputError(f"it is passed more than the limit of {most_bytes >> 30} GiB")
    return [found[path] for path in sorted(found)]


async def _results(store: TaskStore, source: int) -> AsyncIterator[tuple[int, str, Attempt]]:
    """The key, the folder and the last attempt of a task, or of each element of an array."""
    spec = await _spec_of(store, source)
    if not spec.array or array_index(source) is not None:
        for attempt in (await _successes(store, [source])).values():
            yield source, "", attempt
        return
    done: set[int | None] = set()
    while True:
        assert spec.array
        for start in range(0, spec.array.size, _ELEMENTS_READ_AT_ONCE):
            indices = spec.array.indices(start, start + _ELEMENTS_READ_AT_ONCE)
            keys = [task_key(task_number(source), one) for one in indices if one not in done]
            for key, attempt in (await _successes(store, keys)).items():
                done.add(array_index(key))
                yield key, str(array_index(key)), attempt
        # A retried array has only the elements that failed, and the rest are in the original.
        if not spec.task.retry_of:
            return
        if array_index(source := parse_task_id(spec.task.retry_of)) is not None:
            return
        spec = await _spec_of(store, source)


async def _spec_of(store: TaskStore, key: int) -> Spec:
    # The cache of specs outlasts a deletion.
    specs = await store.specs.load(store.database, [task_number(key)])
    if not specs or not await store.ended_among([key]):
        raise InputError(f"task {format_task_id(key)}, whose files it needs, has been deleted")
    return specs[task_number(key)]


async def _successes(store: TaskStore, keys: list[int]) -> dict[int, Attempt]:
    return {
        key: Attempt.FromString(attempts[-1])
        for key, (row, attempts) in (await store.read_with_attempts(keys)).items()
        if row.state == TaskState.SUCCEEDED
    }
