"""Slurm's ids for tasks.

The element `12[7]` is `12_7`, and also has a plain number of its own: the array's, then the index
in eight digits. No task has such a number until the farm is a hundred million times as old.
"""

import re
from collections.abc import Iterable

from slotwise.client import Client, Task
from slotwise.common.arrays import parse_array
from slotwise.common.errors import InputError, quoted
from slotwise.common.ids import MAX_ARRAY_INDEX, parse_task_id
from slotwise.compat.jobs import find_job

_INDEX_DIGITS = 8
ELEMENT_NUMBER_TEMPLATE = f"%{{number}}%{{index:{_INDEX_DIGITS}}}"
INVALID_ID = "Invalid job id specified"

_ID = re.compile(r"([0-9]{1,18})(?:_([0-9]{1,8})|_\[([^\]]+)\]|_\*)?(?:\.\w+)?")


def split_id(task_id: str) -> tuple[str, str]:
    """Returns the task's number, and its array index or nothing."""
    number, _, index = task_id.removesuffix("]").partition("[")
    return number, index


def job_number(task_id: str) -> str:
    number, index = split_id(task_id)
    return number + index.zfill(_INDEX_DIGITS) if index else number


def split_list(texts: Iterable[str]) -> list[str]:
    """Splits at the commas and spaces that are outside brackets."""
    return re.findall(r"(?:\[[^\]]*\]|[^\s,])+", ",".join(texts))


def task_ids(client: Client, text: str) -> list[str]:
    """Returns the ids that `12`, `12_7`, `12_[1-5]` or an element's number stands for."""
    if not (match := _ID.fullmatch(text)):
        raise InputError(f"{INVALID_ID}: {quoted(text)}")
    number, index, indexes = int(match[1]), match[2], match[3]
    if index or indexes:
        return [f"{number}[{one}]" for one in parse_array(index or indexes).indices()]
    array, low = divmod(number, 10**_INDEX_DIGITS)
    if array and low <= MAX_ARRAY_INDEX and not find_task(client, str(number)):
        return [f"{array}[{low}]"]
    return [str(number)]


def find_task(client: Client, task_id: str) -> Task | None:
    try:
        parse_task_id(task_id)
    except InputError:
        return None
    return find_job(client, task_id)


def require_tasks(client: Client, text: str) -> list[Task]:
    found = (find_task(client, one) for one in task_ids(client, text))
    if tasks := [task for task in found if task]:
        return tasks
    raise InputError(f"{INVALID_ID}: {text}")
