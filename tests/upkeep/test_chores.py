import asyncio

import pytest

from slotwise.server import chores
from slotwise.server.chores import Chore, Progress, keep_doing, take_turn
from tests.support.waiting import eventually


def counting(rest_seconds, interval_seconds=3600):
    positions = []

    async def step(position):
        positions.append(position)
        return Progress(position + 10, rest_seconds)

    return Chore("count", step, interval_seconds), positions


async def test_many_workers_take_one_turn_between_them(database):
    chore, positions = counting(rest_seconds=3600)

    await asyncio.gather(*(take_turn(database, chore) for _ in range(12)))

    assert positions == [0]


async def test_each_turn_goes_on_from_the_last(database):
    chore, positions = counting(rest_seconds=0)
    for _ in range(3):
        await take_turn(database, chore)

    assert positions == [0, 10, 20]


async def test_a_clock_that_stepped_back_does_not_stall_a_chore(database):
    chore, positions = counting(rest_seconds=10, interval_seconds=10)
    await take_turn(database, chore)
    await database.run("UPDATE chore SET due_at = due_at + interval '10 minutes'")

    await take_turn(database, chore)

    assert positions == [0, 10]


async def test_a_step_that_fails_is_taken_again(database, monkeypatch):
    monkeypatch.setattr(chores, "_RETRY_SECONDS", 0.01)
    positions = []

    async def step(position):
        positions.append(position)
        raise ValueError("as scripted")

    doing = asyncio.create_task(keep_doing(database, Chore("fail", step, 0.01)))
    await eventually(lambda: len(positions) >= 2)
    doing.cancel()

    assert positions[:2] == [0, 0]
    with pytest.raises(asyncio.CancelledError):
        await doing
