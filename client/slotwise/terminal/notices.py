"""Telling the person at the terminal of tasks' notices."""

from collections.abc import Iterable, Iterator

from slotwise.client import Client, Task, task_filter
from slotwise.client.tasks import is_array
from slotwise.common.notices import notices_of
from slotwise.terminal.output import say
from slotwise.v1.task_pb2 import Attempt

_MAX_LINES = 20
_INTERRUPTIONS = (Attempt.EVICTED, Attempt.BOT_DIED)


def say_notices(client: Client, tasks: Iterable[Task], attempt: int | None = None) -> None:
    """Says each notice once, however many tasks or elements have it.

    They are those of the given attempt, or else of the last.
    """
    ids_by_notice: dict[str, list[str]] = {}
    for task in _with_elements(client, tasks):
        for notice in dict.fromkeys(_notices(task, attempt)):
            ids_by_notice.setdefault(notice, []).append(task.id)
    for notice, ids in list(ids_by_notice.items())[:_MAX_LINES]:
        others = f" and {len(ids) - 1:,} more" if len(ids) > 1 else ""
        say(f"Task {ids[0]}{others}: {notice}")
    if (more := len(ids_by_notice) - _MAX_LINES) > 0:
        say(f"There are {more:,} more notices. `slotwise show ID` gives all of a task's.")


def _with_elements(client: Client, tasks: Iterable[Task]) -> Iterator[Task]:
    for task in tasks:
        if is_array(task):
            yield from client.list_tasks(task_filter(array=task.id), outlast_outages=True)
        else:
            yield task


def _notices(task: Task, number: int | None) -> Iterator[str]:
    for attempt in task.attempts:
        if attempt.number == (number or task.attempts[-1].number):
            yield from notices_of(attempt)
        elif not number and attempt.state in _INTERRUPTIONS:
            ending = f"an attempt on {attempt.bot} ended {Attempt.State.Name(attempt.state)}"
            cause = f" ({attempt.message})" if attempt.message else ""
            yield f"{ending}{cause}, so it ran again"
