"""What an attempt gets beyond its task's inputs: files of other tasks, and its checkpoint."""

from collections.abc import AsyncIterator, Sequence

from slotwise.common.errors import InputError, quoted
from slotwise.common.files import MAX_TASK_FILES, relative_path
from slotwise.common.ids import array_index, parse_task_id, task_key, task_number
from slotwise.common.inputs import check_entries
from slotwise.common.scratch import is_within
from slotwise.server.checks import check_count
from slotwise.server.errors import failed_precondition, reading
from slotwise.server.turns import aside, turn
from slotwise.tasks.files.access import collecting_member, running_member
from slotwise.tasks.files.downloads import sizes_in_task
from slotwise.tasks.files.passing import passed_files
from slotwise.tasks.store import carried
from slotwise.tasks.store.specs import Detail
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.transitions.claims import ATTEMPT_OVER
from slotwise.v1.attempts_pb2 import AttemptRef
from slotwise.v1.files_pb2 import CarriedFiles
from slotwise.v1.task_pb2 import File, FileList, Task

_PAGE_SIZE = 2000


async def list_carried(store: TaskStore, key: int, token: str) -> AsyncIterator[CarriedFiles]:
    """Gives the files in pages, and makes them the task's own so that its bot may read them."""
    _, rank = await running_member(store, key, token)
    task, number = await _whole_task(store, key), task_number(key)
    try:
        async with turn(task.user):
            passed = await passed_files(store, task)
    except InputError as error:
        raise failed_precondition(str(error)) from None
    for start in range(0, len(passed), _PAGE_SIZE):
        page = passed[start : start + _PAGE_SIZE]
        await carried.share(store.database, ((number, giver, one.sha256) for giver, one in page))
        yield CarriedFiles(passed=(one.file for one in page))
    if task.checkpoint:
        saver, saved = await _latest_checkpoint(store, key, rank)
        await carried.share(store.database, ((number, saver, one.sha256) for one in saved))
        for start in range(0, len(saved), _PAGE_SIZE):
            yield CarriedFiles(checkpoint=saved[start : start + _PAGE_SIZE])


async def save_checkpoint(
    store: TaskStore, key: int, ref: AttemptRef, entries: Sequence[File]
) -> None:
    """Replaces a member's checkpoint in one step, provided that all of the new one is stored."""
    attempt, rank = await collecting_member(store, key, ref)
    task = await _whole_task(store, key)
    with reading("files"):
        await aside(task.user, _check_checkpoint, entries, task.checkpoint)
    await sizes_in_task(store, key, list({one.sha256 for one in entries if one.sha256}), "")
    await carried.write_checkpoint(store.database, key, rank, attempt, FileList(files=entries))


def _check_checkpoint(entries: Sequence[File], path: str) -> None:
    if not (entries and path):
        raise InputError("there must be some, and the task must have a checkpoint")
    check_count(entries, MAX_TASK_FILES)
    check_entries(entries)
    for entry in entries:
        if not is_within(relative_path(entry.path), path):
            raise InputError(f"{quoted(entry.path)} is outside the checkpoint")


async def _latest_checkpoint(store: TaskStore, key: int, rank: int) -> tuple[int, Sequence[File]]:
    """The id of the task that saved it, and its files. A retry goes on from what it repeats."""
    while not (saved := await carried.read_checkpoint(store.database, key, rank)):
        spec = (await store.specs.load(store.database, [task_number(key)])).get(task_number(key))
        if not (spec and spec.task.retry_of):
            return 0, ()
        key = task_key(task_number(parse_task_id(spec.task.retry_of)), array_index(key))
        if not await store.ended_among([task_key(task_number(key))]):
            return 0, ()
    return task_number(key), saved.files


async def _whole_task(store: TaskStore, key: int) -> Task:
    for spec in (await store.specs.load(store.database, [task_number(key)], Detail.WHOLE)).values():
        return spec.task
    raise failed_precondition(ATTEMPT_OVER)
