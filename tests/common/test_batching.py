import pytest

from slotwise.common.batching import Batcher


def doubling(batches):
    async def process(items):
        batches.append(items)
        return [ValueError(item) if item < 0 else 2 * item for item in items]

    return process


async def test_waiting_items_share_batches_up_to_the_weight_and_fail_alone():
    batches = []
    batcher = Batcher(doubling(batches), max_weight=3)
    good, bad, heavy = batcher.submit(1), batcher.submit(-1), batcher.submit(5, weight=9)
    assert (await good, await heavy) == (2, 10)
    with pytest.raises(ValueError, match="-1"):
        await bad
    assert batches == [[1, -1], [5]]
