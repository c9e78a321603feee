"""A bundle is one row of the push queue that holds several items.

One commit's items about reservations share a row if they are alike and their tasks are neighbours.
The row's `task_key` is then the start of the neighbourhood. So a task's item is under one of two
keys, and the index needs no entry for each task.
"""

from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any

from slotwise.common.ids import INDEX_BITS, INDEX_MASK

_NEIGHBOURS = 64
_NEIGHBOURING_ELEMENTS = ~(_NEIGHBOURS - 1)
_NEIGHBOURING_TASKS = _NEIGHBOURING_ELEMENTS << INDEX_BITS

# A bundle fits one of PostgreSQL's pages.
_MAX_BYTES = 7500
_BYTES_BESIDE_A_BODY = 48

BUNDLE_COLUMNS = ("task_keys", "reservation_ids", "body_ends")

ITEM_COUNT = "coalesce(cardinality(task_keys), 1)"
"""SQL for how many items a row holds."""

Row = Mapping[str, Any]


def items_sql(row: str) -> str:
    """A subquery that gives a row's items, each with its `position`, from zero."""
    return f"""(
        SELECT (n - 1)::integer AS position, task_key, reservation_id, CASE
            WHEN {row}.body_ends IS NULL THEN {row}.body
            ELSE substr({row}.body, start + 1, {row}.body_ends[n] - start) END AS body
        FROM unnest(
            coalesce({row}.task_keys, ARRAY[{row}.task_key]),
            coalesce({row}.reservation_ids, ARRAY[{row}.reservation_id])
        ) WITH ORDINALITY AS item(task_key, reservation_id, n),
        LATERAL (SELECT coalesce({row}.body_ends[n - 1], 0) AS start) AS part
    )"""


def has_item_sql(key: str, reservation_id: str) -> str:
    """SQL for whether the queue has an item about a task's reservation."""
    neighbourhood = f"""{key} & CASE WHEN {key} & {INDEX_MASK} <> 0
        THEN {_NEIGHBOURING_ELEMENTS} ELSE {_NEIGHBOURING_TASKS} END"""
    return f"""(
        SELECT true FROM push_queue AS queued
        WHERE queued.task_key = ANY(ARRAY[{key}, {neighbourhood}])
            AND {reservation_id} = ANY(queued.reservation_ids || queued.reservation_id)
        LIMIT 1
    ) IS NOT NULL"""


def to_rows(items: Iterable[Row]) -> list[Row]:
    """The rows that store one commit's items."""
    groups: list[list[Row]] = []
    filling: dict[object, list[Row]] = {}
    room: dict[object, int] = {}
    for item in items:
        if "task_key" not in item or "reservation_id" not in item:
            groups.append([item])
            continue
        near = _neighbourhood(item["task_key"])
        sort = (near, item["kind"], item["pool"], item["urgency"], item.get("user_name"))
        size = len(item.get("body", b"")) + _BYTES_BESIDE_A_BODY
        if room.get(sort, 0) < size:
            filling[sort], room[sort] = [], _MAX_BYTES
            groups.append(filling[sort])
        filling[sort].append(item)
        room[sort] -= size
    return [group[0] if len(group) == 1 else _bundle(group) for group in groups]


def _neighbourhood(key: int) -> int:
    return key & (_NEIGHBOURING_ELEMENTS if key & INDEX_MASK else _NEIGHBOURING_TASKS)


def _bundle(items: list[Row]) -> Row:
    bodies = [item.get("body", b"") for item in items]
    return {
        **items[0],
        "task_key": _neighbourhood(items[0]["task_key"]),
        "reservation_id": None,
        "task_keys": [item["task_key"] for item in items],
        "reservation_ids": [item["reservation_id"] for item in items],
        "body": b"".join(bodies),
        "body_ends": list(accumulate(map(len, bodies))),
    }
