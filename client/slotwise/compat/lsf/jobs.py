"""Finding tasks the way LSF finds jobs."""

import fnmatch
import itertools
import re
import time
from collections.abc import Iterator

from slotwise.client import Client, Task, task_filter
from slotwise.common.arrays import parse_array
from slotwise.common.errors import InputError, quoted
from slotwise.common.ids import parse_task_id

UNFINISHED = ("WAITING", "PENDING", "RUNNING")
FINISHED = tuple(name for name, number in Task.State.items() if number >= Task.SUCCEEDED)
PROJECT_TAG = "project="
HOST_TAG = "from-host="

# LSF forgets a job an hour after its end, and scripts that reuse job names count on that.
_REMEMBERED_SECONDS = 3600
_FINISHED_JOBS_SEARCHED = 10_000


def find_jobs(
    client: Client,
    *,
    user: str = "",
    name: str = "",
    queue: str = "",
    project: str = "",
    with_finished: bool = False,
) -> list[Task]:
    """The jobs that match, oldest first. An empty `user` is the caller; `name` may have `*`."""
    where = task_filter(
        user="" if user == "all" else user or client.user_name(),
        name="" if "*" in name else name,
        queue=queue,
        tags=[PROJECT_TAG + project] if project else [],
        states=UNFINISHED,
    )
    found = {task.id: task for task in client.list_tasks(where)}
    if with_finished:
        where.states[:] = task_filter(states=FINISHED).states
        for task in itertools.islice(client.list_tasks(where), _FINISHED_JOBS_SEARCHED):
            if task.end_time.seconds > time.time() - _REMEMBERED_SECONDS:
                found[task.id] = task
    pattern = re.sub(r"([\[?])", r"[\1]", name or "*")
    named = (task for task in found.values() if fnmatch.fnmatchcase(task.name, pattern))
    return sorted(named, key=lambda task: parse_task_id(task.id))


def expand_id(text: str) -> Iterator[str]:
    """The ids that `12`, `12[7]` or `12[1-5,9]` stands for."""
    match = re.fullmatch(r"([0-9]{1,11})(?:\[([^\]%]+)\])?", text.strip())
    if not match:
        raise InputError(f"{quoted(text)}: Illegal job ID.")
    if match[2] is None:
        return iter([str(int(match[1]))])
    return (f"{int(match[1])}[{index}]" for index in parse_array(match[2]).indices())
