"""Retime items: telling a backend when running tasks are now expected to end."""

from slotwise.dispatch.backends import Backends
from slotwise.dispatch.statuses import classify
from slotwise.pushqueue.items import Kind
from slotwise.pushqueue.outcomes import Item, Verdict
from slotwise.v1.batch_reservations_pb2 import Retiming


async def retime(backends: Backends, items: list[Item]) -> list[Verdict]:
    """Sends the retimings of items that are all of one pool."""
    retimings = [Retiming.FromString(item.body or b"") for item in items]
    replies = await backends.retime(items[0].pool, retimings)
    return [reply.verdict(classify(Kind.RETIME, reply.code).outcome) for reply in replies]
