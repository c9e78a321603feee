"""Giving a task the result of an identical one.

A task with `reuse` starts out blocked, since its inputs are known only once its dependencies have
ended. A WAKE item then ends it or lets it go. Each element of an array is decided by itself.
"""

import asyncio
from collections.abc import Collection
from contextlib import suppress

from slotwise.common.errors import InputError
from slotwise.common.ids import array_index, format_task_id, task_number
from slotwise.tasks.files.digests import digest_of
from slotwise.tasks.files.passing import passed_files
from slotwise.tasks.store import carried
from slotwise.tasks.store import reuse as stored
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.rows import TaskState, ToRun, set_time
from slotwise.tasks.store.specs import Detail
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.transitions.hold import let_go
from slotwise.tasks.transitions.locking import change_tasks
from slotwise.v1.task_pb2 import Attempt


async def reuse_or_queue(store: TaskStore, keys: Collection[int]) -> None:
    """Decides these tasks, whose dependencies are met. One that is held waits for its release."""
    known = await _digests(store, keys)
    async with change_tasks(store, keys) as change:
        rows = [
            row
            for row in filter(None, map(change.to_run, sorted(keys)))
            if row.blocked and not (row.held or change.head(row).cancel_requested)
        ]
        digests = {row.key: known[row.key] for row in rows if row.key in known}
        successes = await stored.find_successes(change, digests.values())
        sources: dict[int, int] = {}
        links: set[tuple[int, int, str]] = set()
        for row in rows:
            if success := successes.get(digests.get(row.key, "")):
                sources[row.key], result = success.key, Attempt.FromString(success.detail)
                ids = task_number(row.key), task_number(success.key)
                links.update((*ids, file.sha256) for file in result.collected)
                _take_result(change, row, format_task_id(success.key), result)
            else:
                row.blocked = False
                let_go(change, row)
        stored.note(change, digests, sources)
        await carried.share(change.connection, links)


async def _digests(store: TaskStore, keys: Collection[int]) -> dict[int, str]:
    of_tasks = {}
    for number in set(map(task_number, keys)):
        for spec in (await store.specs.load(store.database, [number], Detail.WHOLE)).values():
            # If its files can't be put together, its attempt fails and says why.
            with suppress(InputError):
                passed = [one.file for one in await passed_files(store, spec.task)]
                of_tasks[number] = await asyncio.to_thread(digest_of, spec.task, passed)
    return {
        key: digest + ("" if array_index(key) is None else f"[{array_index(key)}]")
        for key in keys
        if (digest := of_tasks.get(task_number(key)))
    }


def _take_result(change: Change, row: ToRun, source: str, result: Attempt) -> None:
    """Ends the task with an attempt that took no time and had no host."""
    attempt = Attempt(
        number=1,
        state=Attempt.SUCCEEDED,
        exit_code=0,
        collected=result.collected,
        output_truncated=result.output_truncated,
        reused_from=source,
    )
    for moment in (attempt.queue_time, attempt.start_time, attempt.end_time):
        set_time(moment, change.now)
    row.queued_at = change.now
    change.record_attempt(row, attempt)
    change.finish(row, TaskState.SUCCEEDED, f"reused the result of task {source}")
