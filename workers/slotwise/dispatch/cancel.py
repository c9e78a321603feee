"""Cancel items: taking back a reservation."""

from slotwise.dispatch.backends import Backends
from slotwise.dispatch.calls import Reply
from slotwise.dispatch.statuses import classify
from slotwise.pushqueue.items import FORCE, Kind
from slotwise.pushqueue.outcomes import Item, Verdict


async def cancel(backends: Backends, items: list[Item]) -> list[Verdict]:
    """Cancels the reservations of items that are all of one pool."""
    by_id: dict[tuple[str, bool], Reply] = {}
    for force in (True, False):
        if ids := [item.reservation_id for item in items if (item.body == FORCE) == force]:
            answers = await backends.cancel(items[0].pool, ids, force=force)
            by_id |= {(one, force): reply for one, reply in zip(ids, answers, strict=True)}
    replies = [by_id[item.reservation_id, item.body == FORCE] for item in items]
    return [reply.verdict(classify(Kind.CANCEL, reply.code).outcome) for reply in replies]
