"""The names of tasks, pools and reservations.

Users see a task as `12` and an array's element as `12[7]`. The tables hold both as one integer, its
*key*, with the index in the low bits, so that an array is a range of keys that follows its own.
"""

import re
from collections.abc import Sequence

from slotwise.common.errors import InputError

DEFAULT = "default"
"""The pool, namespace and queue of a task that names none."""

INDEX_BITS = 25
INDEX_MASK = (1 << INDEX_BITS) - 1
MAX_ARRAY_INDEX = INDEX_MASK - 1
_MAX_NUMBER = (1 << (63 - INDEX_BITS)) - 2

_TASK_ID = re.compile(r"([0-9]{1,18})(?:\[([0-9]{1,18})\])?")


def task_key(number: int, index: int | None = None) -> int:
    return number << INDEX_BITS if index is None else (number << INDEX_BITS) + index + 1


def task_number(key: int) -> int:
    return key >> INDEX_BITS


def array_index(key: int) -> int | None:
    low = key & INDEX_MASK
    return low - 1 if low else None


def head_key(key: int) -> int:
    """The key of the array that an element belongs to; any other key is its own."""
    return key & ~INDEX_MASK


def last_key(key: int) -> int:
    """The highest key that an element of this array could have."""
    return key | INDEX_MASK


def format_task_id(key: int) -> str:
    low = key & INDEX_MASK
    return f"{key >> INDEX_BITS}[{low - 1}]" if low else str(key >> INDEX_BITS)


def format_first_ids(keys: Sequence[int], most: int) -> str:
    """Such as `3, 4[1] and more`."""
    return ", ".join(map(format_task_id, keys[:most])) + " and more" * (len(keys) > most)


def parse_task_id(text: str) -> int:
    if match := _TASK_ID.fullmatch(text):
        number, index = int(match[1]), None if match[2] is None else int(match[2])
        if number <= _MAX_NUMBER and (index or 0) <= MAX_ARRAY_INDEX:
            return task_key(number, index)
    raise InputError(f"{text[:40]!r} is not a task id; ids look like 12 or 12[7]")


def instance_name(pool: str) -> str:
    return f"pools/{pool}"


def reservation_name(pool: str, reservation_id: str) -> str:
    return f"pools/{pool}/reservations/{reservation_id}"
