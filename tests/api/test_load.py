"""Big calls, too many calls, and a big backlog."""

import hashlib
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import grpc
import psutil
import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from slotwise.client.errors import from_rpc_error
from slotwise.common.channels import open_async_channel
from tests.api.support import Api, Service, chunk, connected, refused, requests, state, task
from tests.support.pipeline import ScriptedBackend, open_pipeline
from tests.support.sql import AdHocDatabase
from tests.support.waiting import eventually

MIB = 2**20


@contextmanager
def growing_by_less_than(mebibytes, role):
    """Measured by Linux's own high-water mark, which misses no peak."""
    Path(f"/proc/{role.pid}/clear_refs").write_text("5")
    before = psutil.Process(role.pid).memory_info().rss
    yield
    peak_kib = Path(f"/proc/{role.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    assert int(peak_kib) * 1024 - before < mebibytes * MIB


linux_only = pytest.mark.skipif(not psutil.LINUX, reason="reads memory use from /proc")


@linux_only
def test_100_000_tasks_are_listed_and_cancelled_in_bounded_memory(make_farm):
    farm = make_farm(backends=0, workers=0, bots=0)
    with connected(farm.server, farm.admin_token) as api:
        for _ in range(10):
            api.BatchEnqueueTasks(requests=requests(task(hold=True)) * 10_000)

        with growing_by_less_than(40, farm.all("api")[0]):
            assert api.BatchCancelTasks(filter={}).cancelled == 100_000
            wanted = {"filter": {"states": ["CANCELLED"]}, "page_size": 1000}
            page, ids = api.ListTasks(**wanted), []
            while True:
                ids += [int(one.id) for one in page.tasks]
                if not page.next_page_token:
                    break
                page = api.ListTasks(**wanted, page_token=page.next_page_token)

    assert ids == list(range(100_000, 0, -1))


@linux_only
def test_a_log_of_100_mb_is_read_in_bounded_memory(own_farm, api):
    line = "0123456789abcdefghijklmnopqrstuvwxyz" * 2 + "0123456"
    command = ["sh", "-c", f"yes {line} | head -c 100000000"]
    ended = api.WaitTask(id=api.EnqueueTask(task=task(command=command)).id)
    assert state(ended) == "SUCCEEDED"
    other, read = own_farm.all("api")[1], hashlib.sha256()

    with growing_by_less_than(50, other), connected(other.address, own_farm.admin_token) as reader:
        for reply in reader.StreamOutput(id=ended.id):
            for piece in reply.chunks:
                read.update(piece.data)

    assert read.digest() == hashlib.sha256(f"{line}\n".encode() * 1_250_000).digest()


async def test_a_user_at_the_limit_of_unfinished_tasks_is_refused_until_some_end(
    database, monkeypatch
):
    monkeypatch.setenv("SLOTWISE_MAX_UNFINISHED_PER_USER", "10")
    async with open_pipeline(database) as pipeline:
        service = Service(pipeline, pipeline.admin_secret)
        with refused("RESOURCE_EXHAUSTED", saying="limit of 10"):
            await service.submit(array="1-11")
        array = await service.submit(array="1-10")
        with refused("RESOURCE_EXHAUSTED", saying="has 10 unfinished") as refusal:
            await service.submit()
        assert refusal.error.retry_seconds is None
        await (await service.user("bob")).EnqueueTask(task=task())

        await service.CancelTask(id=array)

        async def accepted():
            return (await service.EnqueueTask(task=task()).code()).name == "OK"

        await eventually(accepted)


async def first_refusal(calls):
    answered = await eventually(lambda: [call for call in calls if call.done()])
    with pytest.raises(grpc.RpcError) as caught:
        await answered[0]
    error = from_rpc_error(caught.value)
    return error.code.name, error.retry_seconds


async def test_enqueues_that_outrun_the_database_get_a_retry_hint_while_bots_go_on(service):
    reservation = await service.reservation(await service.submit())
    # Refused tasks are held until their batch is stored, and cost the test less than good ones.
    batch = [{"task": task()}, *[{}] * 9_999]

    async with await psycopg.AsyncConnection.connect(service.pipeline.database.url) as blocker:
        await blocker.execute("LOCK TABLE task IN EXCLUSIVE MODE")
        calls = [service.BatchEnqueueTasks(requests=batch) for _ in range(11)]

        assert await first_refusal(calls) == ("RESOURCE_EXHAUSTED", 1)

        claim = await service.claim(reservation)
        assert await service.report(claim.ref, chunks=[chunk(0, b"done")])
        for call in calls:
            call.cancel()
    await service.submit()


async def test_too_many_open_calls_get_a_retry_hint_while_bots_and_workers_go_on(
    service, monkeypatch
):
    monkeypatch.setattr("slotwise.server.rpc.MAX_OPEN_CALLS", 100)
    awaited, other = await service.submit(), await service.submit()
    reservations = [await service.reservation(one) for one in (awaited, other)]
    bot, worker = [
        Service(service.pipeline, (await service.CreateToken(token=token)).secret)
        for token in ({"name": role, "role": role} for role in ("bot", "worker"))
    ]

    waits = [service.WaitTask(id=awaited) for _ in range(101)]

    assert await first_refusal(waits) == ("RESOURCE_EXHAUSTED", 1)
    assert await worker.expire(reservations[1])
    assert await bot.report((await bot.claim(reservations[0])).ref)
    assert [(await wait.code()).name for wait in waits].count("OK") == 100


async def calls_answered_during(slow, api):
    answered = 0
    while not slow.done():
        await api.GetCaller()
        answered += 1
    return answered


async def test_costly_requests_do_not_stop_the_server_from_answering_others(own_farm):
    farm_text = "queues:\n" + "".join(f"  q{n}: {{weight: 2}}\n" for n in range(4000)) + "  ]"
    # Each differs, since a task that is like a recent one is not checked again.
    interleaved = requests(*(task(array=f"1-299999:2,2-{300_000 - 2 * n}:2") for n in range(20)))
    async with open_async_channel(own_farm.server) as channel:
        api = Api(channel, own_farm.admin_token)
        await api.CancelTask(id=(await api.EnqueueTask(task=task(hold=True))).id)

        applying = api.ApplyFarm(text=farm_text)
        assert await calls_answered_during(applying, api) > 10
        assert "line 4002" in await applying.details()
        enqueuing = api.BatchEnqueueTasks(requests=[*interleaved, {}], atomic=True)
        assert await calls_answered_during(enqueuing, api) > 10
        assert "requests[20].task.command" in await enqueuing.details()


BACKLOG = 4000


class Meter:
    """Counts the rows that PostgreSQL goes through, whatever the statements are."""

    def __init__(self, url, connection):
        self._url, self._connection = url, connection

    async def _one(self, sql, *parameters):
        return (await (await self._connection.execute(sql, parameters)).fetchone())[0]

    async def rows_read(self):
        return await self._one(
            "SELECT sum(pg_stat_get_tuples_returned(oid)) FROM pg_class "
            "WHERE relnamespace = 'public'::regnamespace"
        )

    @asynccontextmanager
    async def service(self, name):
        """What it read is counted once it has closed."""
        database = AdHocDatabase(make_conninfo(self._url, application_name=name))
        async with ScriptedBackend().serving() as backend, open_pipeline(database, backend) as line:
            yield Service(line, line.admin_secret)
        await database.close()

        async def closed():
            return await self._one(
                "SELECT count(*) = 0 FROM pg_stat_activity "
                "WHERE datname = current_database() AND application_name = %s",
                name,
            )

        await eventually(closed)


async def use_every_transition(service, tag):
    first = (await service.EnqueueTask(task=task(slices=[{}, {}]), request_id=tag)).id
    array = await service.submit(array="1-2", after=[{"id": first}], name=tag, tags=[tag])
    await service.get(array)
    await service.HoldTask(id=first)
    await service.ReleaseTask(id=first)
    await service.MoveTask(id=first, priority=5)
    await service.expire(await service.reservation(first))
    ended = service.WaitTask(id=first)
    await service.run(first, "FAILED", chunks=[chunk(0, b"x")])
    await ended
    await service.output(first)
    assert await service.states(array) == ["SKIPPED"]
    again = await service.RetryTask(id=first, with_dependants=True, request_id=f"{tag} again")
    await service.CancelTask(id=again.tasks[1].id)
    await service.run(again.tasks[0].id)


async def add_backlog(meter):
    async with meter.service("loader") as service:
        gate = await service.submit(hold=True)
        for name in "ended", "waiting":
            waiting = {"task": task(after=[{"id": gate}], name=name, tags=[name])}
            batch = [waiting | {"request_id": f"{name} {n}"} for n in range(BACKLOG)]
            await service.BatchEnqueueTasks(requests=batch)
        await service.BatchCancelTasks(filter={"name": "ended"})


@pytest.fixture
async def meter(database_url):
    async with await psycopg.AsyncConnection.connect(database_url, autocommit=True) as connection:
        tables = await connection.execute("SELECT relname FROM pg_stat_user_tables")
        for (table,) in await tables.fetchall():
            await connection.execute(f"ALTER TABLE {table} SET (autovacuum_enabled = false)")
        await connection.execute("ANALYZE")
        meter = Meter(database_url, connection)
        meter.analyze = lambda: connection.execute("VACUUM ANALYZE")
        yield meter


async def test_no_transition_or_listing_walks_the_backlog(meter, monkeypatch):
    # The count of each user's tasks, once a minute, is the one statement that has to.
    monkeypatch.setattr("slotwise.tasks.submit.unfinished_limit._RECOUNT_SECONDS", float("inf"))
    async with meter.service("planned while empty") as service:
        await use_every_transition(service, "early")
        await add_backlog(meter)
        before = await meter.rows_read()
        await use_every_transition(service, "late")
    assert 50 < await meter.rows_read() - before < BACKLOG

    await meter.analyze()
    before = await meter.rows_read()
    async with meter.service("planned after analyze") as service:
        await use_every_transition(service, "last")
        for wanted in [
            {},
            {"user": "admin"},
            {"user": "nobody"},
            {"name": "early"},
            {"tags": ["early"]},
            {"states": ["WAITING"]},
            {"states": ["FAILED"]},
            {"states": ["WAITING", "PENDING", "RUNNING"], "user": "admin"},
            {"states": ["WAITING", "PENDING", "RUNNING"], "name": "early"},
            {"states": ["WAITING"], "namespace": "default"},
            {"parent": "2", "states": ["SKIPPED"]},
        ]:
            page = await service.ListTasks(filter=wanted, page_size=20)
            await service.ListTasks(filter=wanted, page_size=20, page_token=page.next_page_token)
    assert 50 < await meter.rows_read() - before < BACKLOG
