"""Requests that are slow to parse hold up nobody else."""

import asyncio

import pytest
from google.rpc import code_pb2

from slotwise.backend.leader import loading
from slotwise.backend.parsing import parser as requests
from slotwise.recording.frames import MAGIC, unpack
from slotwise.recording.reader import Recording
from slotwise.request import parser
from slotwise.scheduler.events import JobAdded
from tests.backend.harness import code_of, reservation, seconds
from tests.support.waiting import eventually


def long_demand(number, ending="]"):
    terms = " && ".join(f"hname!=h{number}x{other}" for other in range(100))
    return {"request": f"select[{terms}{ending}", "user": "heavy"}


@pytest.fixture(autouse=True)
def parsed_here(monkeypatch):
    """No test may parse a long request in the leader's process."""
    lengths, parse_tree = [], parser.parse_tree
    monkeypatch.setattr(parser, "parse_tree", lambda t: lengths.append(len(t)) or parse_tree(t))
    yield
    assert max(lengths, default=0) < 1000


@pytest.fixture
def child(monkeypatch):
    """The child process parses one request for each `release`."""
    allowed, ask = asyncio.Semaphore(0), requests._ask

    async def ask_when_allowed(process, text):
        await allowed.acquire()
        return await ask(process, text)

    monkeypatch.setattr(requests, "_ask", ask_when_allowed)
    monkeypatch.setattr(loading, "_PARSE_SECONDS", 0.05)
    return allowed


async def test_another_users_task_starts_while_40_long_requests_wait_to_be_parsed(backend, child):
    bot = await backend.join(slots=50)
    heavy = [reservation(f"h{n}", demand=long_demand(n)) for n in range(40)]
    results = await backend.create_many([*heavy, reservation("light")])
    assert not any(result.status.code for result in results)
    await bot.take("light")
    await backend.restart()
    await backend.create("after-takeover")
    await bot.take("after-takeover")
    assert await backend.cancel("h7") == "CANCELED"
    for _ in heavy:
        child.release()

    async def all_started():
        return len(await bot.check_in()) == 41

    await eventually(all_started)


async def test_users_take_turns_at_the_parser(backend, child):
    bot = await backend.join(slots=50)
    await backend.create_many([reservation(f"h{n}", demand=long_demand(n)) for n in range(10)])
    await backend.create_many([reservation("other", demand=long_demand(99) | {"user": "other"})])
    for _ in range(3):
        child.release()
    await bot.take("other")


async def test_applying_a_farm_file_parses_no_request_again(backend):
    bot = await backend.join(slots=40)
    await backend.pools("StopQueue", queue="default")
    await backend.create_many([reservation(f"h{n}", demand=long_demand(n)) for n in range(40)])
    await eventually(lambda: backend.reason("h39"))
    await backend.apply("limits: {some: {max: {tasks: 99}}}")
    await backend.pools("ResumeQueue", queue="default")
    await bot.take("h39")


async def test_a_bad_long_request_is_refused_alone_and_ended_in_a_batch(backend):
    await backend.join()
    bad = long_demand(1, ending="")
    await backend.create_many([reservation("batched", demand=bad)])
    status = (await backend.ended("batched")).status
    assert status.code == code_pb2.INVALID_ARGUMENT
    assert "never closed" in status.message
    assert await backend.reconciled() == ["batched"]
    assert await code_of(backend.create("alone", demand=long_demand(2, ""))) == "INVALID_ARGUMENT"


async def test_long_requests_that_may_not_wait_get_one_chance_once_parsed(backend):
    bot = await backend.join()
    await backend.create_many(
        [reservation(name, demand=long_demand(1), queuing_timeout=seconds(0)) for name in "ab"]
    )
    await bot.take("a")
    assert (await backend.ended("b")).status.code == code_pb2.DEADLINE_EXCEEDED


async def test_a_parser_that_dies_is_replaced(backend, monkeypatch):
    ask = requests._ask

    async def kill_once(process, text):
        monkeypatch.setattr(requests, "_ask", ask)
        process.kill()
        return await ask(process, text)

    monkeypatch.setattr(requests, "_ask", kill_once)
    bot = await backend.join()
    await backend.create("r", demand=long_demand(1))
    await bot.take("r")


async def copies_stored(backend, text):
    query = """
        SELECT count(*) FROM (
            SELECT body FROM reservation UNION ALL SELECT body FROM ended_reservation
            UNION ALL SELECT body FROM requirement
        ) AS stored WHERE position(%s::bytea IN body) > 0
    """
    return (await backend.database.rows(query, text.encode()))[0][0]


async def test_a_request_that_many_share_is_stored_once_and_comes_back_whole(launch):
    backend = await launch()
    bot = await backend.join(labels={"os": "linux"})
    demand = long_demand(1)
    sent = [
        reservation(f"r{n}", {"os": "linux|bsd"}, demand=demand | {"avoid_bots": [f"x{n}"]})
        for n in range(20)
    ]
    await code_of(backend.cancel("r19"))
    await backend.create_many(sent)
    await bot.take("r0")
    await backend.cancel("r5")
    assert await copies_stored(backend, demand["request"]) == 1
    data = await backend.recording()
    frames = b"".join(frame.body() for frame in unpack(data, len(MAGIC)))
    assert frames.count(demand["request"].encode()) == 1
    recorded = [
        event.job.shape
        for entry in Recording(data).entries()
        for _, event in getattr(entry, "events", ())
        if isinstance(event, JobAdded)
    ]
    assert [shape.request for shape in recorded] == [demand["request"]] * 19
    await backend.restart()
    for number in (0, 5, 7, 19):
        found = await backend.get(f"r{number}")
        assert (found.demand, found.constraints) == (sent[number].demand, sent[number].constraints)
    shape = await backend.look(lambda state: state.reservations["r7"].job.shape)
    assert shape == recorded[7]


async def test_a_stored_request_goes_with_the_last_reservation_that_has_it(launch):
    backend = await launch(ended_retention=0.1)
    await backend.join(poll=False)
    await backend.create_many([reservation(f"r{n}", demand=long_demand(n % 2)) for n in range(3)])
    await backend.cancel("r0")
    await backend.cancel("r1")

    async def one_is_left():
        return await backend.count("requirement") == 1

    await eventually(one_is_left)
    assert (await backend.get("r2")).demand.request == long_demand(0)["request"]
