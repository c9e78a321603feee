"""Finding tasks the way LSF finds jobs."""

import fnmatch
import os
import re
from collections.abc import Iterator, Sequence

from slotwise.client import Client, Task, task_filter
from slotwise.client.tasks import is_array
from slotwise.common.arrays import parse_array
from slotwise.common.errors import InputError, quoted
from slotwise.compat.jobs import farm_user, recent_jobs
from slotwise.compat.options import Options, last

PROJECT_TAG = "project="
HOST_TAG = "from-host="
GROUP_TAG = "group="
FILTERS = ("-u", "-J", "-q", "-P", "-g")
"""The options that choose jobs, in every command that has them."""

# LSF forgets a job an hour after its end, and scripts that reuse job names count on that.
_REMEMBERED_SECONDS = 3600


def find_jobs(client: Client, options: Options, *, with_finished: bool = False) -> list[Task]:
    """The jobs that the `FILTERS` match, oldest first. They are the caller's, unless -u says."""
    user, name, queue, project, group = (last(options, option) for option in FILTERS)
    name = name.removesuffix(named_indexes(options))
    tags = {PROJECT_TAG: project, GROUP_TAG: group.rstrip("/")}
    where = task_filter(
        user="" if user == "all" else farm_user(client, user) if user else client.user_name(),
        name="" if "*" in name else name,
        queue=queue,
        bot=last(options, "-m"),
        tags=[prefix + value for prefix, value in tags.items() if value],
    )
    jobs = recent_jobs(client, where, _REMEMBERED_SECONDS if with_finished else 0)
    pattern = re.sub(r"([\[?])", r"[\1]", name or "*")
    jobs = [task for task in jobs if fnmatch.fnmatchcase(task.name, pattern)]
    return list(filter(is_array, jobs)) if named_indexes(options) else jobs


def named_indexes(options: Options) -> str:
    """The `[1-5]` of `-J "name[1-5]"`, which chooses those elements of the arrays so named."""
    match = re.search(r"(?<=.)\[[0-9,:-]+\]$", last(options, "-J"))
    return match[0] if match else ""


def chosen_elements(
    client: Client, array: Task, options: Options, states: Sequence[str]
) -> Iterator[Task]:
    """The array's elements that -q, -m and -J choose, in those states or, with none, in any."""
    indexes = named_indexes(options)
    named = set(expand_id(array.id + indexes))
    queue, bot = last(options, "-q"), last(options, "-m")
    where = task_filter(array=array.id, states=states, queue=queue, bot=bot)
    return (one for one in client.list_tasks(where) if not indexes or one.id in named)


def expand_id(text: str) -> Iterator[str]:
    """The ids that `12`, `12[7]` or `12[1-5,9]` stands for."""
    match = re.fullmatch(r"([0-9]{1,11})(?:\[([^\]%]+)\])?", text.strip())
    if not match:
        raise InputError(f"{quoted(text)}: Illegal job ID.")
    if match[2] is None:
        return iter([str(int(match[1]))])
    return (f"{int(match[1])}[{index}]" for index in parse_array(match[2]).indices())


def default_queues() -> list[str]:
    return os.environ.get("LSB_DEFAULTQUEUE", "").split()
