"""Putting items on the push queue, in the transaction of the change that causes them."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NotRequired, TypedDict

from slotwise.db.bulk import Writes
from slotwise.db.notifications import Channel
from slotwise.pushqueue.store.bundles import to_rows
from slotwise.pushqueue.store.leases import ADD_ITEMS


class Kind(StrEnum):
    ENQUEUE = "enqueue"
    CANCEL = "cancel"
    RECONCILE = "reconcile"
    RETIME = "retime"
    """Tell the backend when a running task is now expected to end."""
    EXPAND = "expand"
    """Make the next elements of an array."""
    RESOLVE = "resolve"
    """Tell the dependants of a task that it has ended."""
    WAKE = "wake"
    """Queue or skip a task, if its dependencies now decide that."""
    ALIGN = "align"
    """Bring the next elements of an array into line with it."""
    NOTICE = "notice"
    """Tell a channel that a task has started or ended."""
    REMAP = "remap"
    """Note the queue of the next tasks of a pool whose namespaces' queue names have changed."""


FORCE = b"force"
"""The body of a cancel item whose command is to get no grace."""

# Below that of any enqueue, whose urgency follows its task's priority.
_CANCEL_URGENCY = -(2**31)
_FOLLOW_UP_URGENCY = _CANCEL_URGENCY + 1


class NewItem(TypedDict):
    kind: Kind
    urgency: int
    pool: str
    task_key: NotRequired[int]
    reservation_id: NotRequired[str]
    body: NotRequired[bytes]
    channel: NotRequired[str]
    user_name: NotRequired[str]
    """The user whose share of a batch the item uses. Items with no user share one."""


def enqueue_item(
    pool: str, task_key: int, reservation_id: str, priority: int, in_array: bool, body: bytes
) -> NewItem:
    """An item that creates a reservation. `body` is the part of it that the service knows.

    The worker adds what depends on the time of sending: `queuing_timeout`, `expire_time`, and the
    length of `match_timeout`, which is present if the slice waits for capacity. It also adds a
    slice that was left out.
    """
    return {
        "kind": Kind.ENQUEUE,
        # Within a priority, single tasks go ahead of arrays' elements.
        "urgency": priority * 2 + in_array,
        "pool": pool,
        "task_key": task_key,
        "reservation_id": reservation_id,
        "body": body,
    }


def cancel_item(
    pool: str, task_key: int, reservation_id: str, running: bool, force: bool = False
) -> NewItem:
    """An item that cancels a reservation. Running ones go first, as others may be millions."""
    item: NewItem = {
        "kind": Kind.CANCEL,
        "urgency": _CANCEL_URGENCY if running else _FOLLOW_UP_URGENCY + 1,
        "pool": pool,
        "task_key": task_key,
        "reservation_id": reservation_id,
    }
    if force and running:
        item["body"] = FORCE
    return item


def retime_item(pool: str, task_key: int, reservation_id: str, body: bytes) -> NewItem:
    """An item that changes a placed reservation's time limit. `body` is a `Retiming`."""
    return {
        "kind": Kind.RETIME,
        "urgency": _FOLLOW_UP_URGENCY,
        "pool": pool,
        "task_key": task_key,
        "reservation_id": reservation_id,
        "body": body,
    }


def reconcile_item(pool: str, reservation_id: str) -> NewItem:
    return {
        "kind": Kind.RECONCILE,
        "urgency": _FOLLOW_UP_URGENCY,
        "pool": pool,
        "reservation_id": reservation_id,
    }


def dependency_item(kind: Kind, pool: str, task_key: int) -> NewItem:
    return {"kind": kind, "urgency": _FOLLOW_UP_URGENCY, "pool": pool, "task_key": task_key}


def expand_item(pool: str, task_key: int, priority: int) -> NewItem:
    """An item that makes more elements. It queues behind those made so far, to avoid a flood."""
    return {"kind": Kind.EXPAND, "urgency": priority * 2 + 1, "pool": pool, "task_key": task_key}


def wind_up_item(task_key: int) -> NewItem:
    """An item that expands a cancelled or skipped array. It needs no backend, so has no pool."""
    return {"kind": Kind.EXPAND, "urgency": 0, "pool": "", "task_key": task_key}


def align_item(after_key: int) -> NewItem:
    """An item that aligns the elements after `after_key`, which is at first the array's key."""
    return {"kind": Kind.ALIGN, "urgency": 0, "pool": "", "task_key": after_key}


def remap_item(pool: str, after_key: int = 0) -> NewItem:
    return {"kind": Kind.REMAP, "urgency": _FOLLOW_UP_URGENCY, "pool": pool, "task_key": after_key}


def notice_item(pool: str, task_key: int, channel: str, body: bytes) -> NewItem:
    """An item in the channel's own lane. `body` is a `slotwise.v1.Notice`."""
    return {
        "kind": Kind.NOTICE,
        "urgency": 0,
        "pool": pool,
        "task_key": task_key,
        "channel": channel,
        "body": body,
    }


def push(writes: Writes, items: Sequence[NewItem]) -> None:
    if items:
        writes.add_rows(ADD_ITEMS, to_rows(items))
        writes.notify(Channel.PUSH_QUEUE)
