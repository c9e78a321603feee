"""Which backend is called, and what one without our additions gets."""

from grpc import StatusCode

from slotwise.db.notifications import Channel
from slotwise.dispatch import backend_client as reservations
from slotwise.remoteworkers.reservations_pb2 import ANY
from slotwise.v1.task_pb2 import Slice
from tests.support.pipeline import ScriptedBackend, open_pipeline
from tests.support.waiting import eventually


async def lead(database, backend, pool="default"):
    await database.run(
        "INSERT INTO leader (pool, epoch, address, expires_at) VALUES (%s, 1, %s, now() + '1h') "
        "ON CONFLICT (pool) DO UPDATE SET address = excluded.address",
        pool,
        backend.address,
    )
    await database.run(f"NOTIFY {Channel.POOLS}")


async def test_each_pool_goes_to_its_leader_and_one_with_none_waits(database, backend):
    async with ScriptedBackend().serving() as other, open_pipeline(database) as pipeline:
        await database.run("INSERT INTO pool (name) VALUES ('gpu'), ('leaderless')")
        await lead(database, backend)
        await lead(database, other, "gpu")
        ids = [await pipeline.submit(pool=pool) for pool in ("default", "leaderless", "gpu")]

        assert await pipeline.step() == ["ok", "transient", "ok"]
        assert [len(one.of(task_id)) for one in (backend, other) for task_id in ids] == [
            *(1, 0, 0),
            *(0, 0, 1),
        ]


async def test_the_named_backend_is_used_until_it_fails_and_then_the_leader(pipeline):
    async with ScriptedBackend().serving() as leader:
        await lead(pipeline.database, leader)
        await pipeline.place()
        assert leader.calls == []

        pipeline.backend.fail_calls_with = StatusCode.UNAVAILABLE
        task_id = await pipeline.submit()

        assert await pipeline.step() == ["ok"]
        assert leader.of(task_id)


async def test_a_call_stuck_on_a_frozen_leader_moves_to_the_new_one(database, backend, monkeypatch):
    monkeypatch.setattr(reservations, "CALL_TIMEOUT_SECONDS", 3600)
    monkeypatch.setattr("slotwise.dispatch.dispatcher.HANDLER_SECONDS", 3600)
    backend.thawed.clear()
    await lead(database, backend)
    async with (
        ScriptedBackend().serving() as successor,
        open_pipeline(database) as pipeline,
        pipeline.working(),
    ):
        task_id = await pipeline.submit()
        await eventually(lambda: backend.calls_begun)

        await lead(database, successor)

        await eventually(lambda: successor.of(task_id))


async def test_a_plain_task_runs_and_cancels_through_the_three_unary_calls(database):
    async with (
        ScriptedBackend().serving(batches=False) as backend,
        open_pipeline(database, backend) as pipeline,
        pipeline.working(sweep_interval=0.05),
    ):
        array_id = await pipeline.submit(array="1-40")
        await eventually(lambda: len(backend.reservations) == 40)
        cancelled, lost, *rest = (backend.of(f"{array_id}[{n}]")[0] for n in range(1, 41))
        await pipeline.call("CancelTask", cancelled.demand.task_id)
        await pipeline.claim(lost)
        pipeline.end(lost, StatusCode.ABORTED)
        for reservation in rest:
            await pipeline.report(await pipeline.claim(reservation))

        array = await pipeline.call("WaitTask", array_id)

        assert array.array_counts == {"SUCCEEDED": 38, "CANCELLED": 1, "BOT_DIED": 1}
        assert await eventually(lambda: backend.intents) == [ANY]


async def test_a_task_that_needs_our_additions_is_refused_by_a_backend_without_them(database):
    needs = {
        "a resource request": {"slices": [Slice(request="rusage[mem=100]")]},
        "several slots": {"slices": [Slice(slots=1, max_slots=2)]},
        "an exclusive host": {"exclusive": True},
        "an array throttle": {"array": "1%1"},
    }
    async with (
        ScriptedBackend().serving(batches=False) as backend,
        open_pipeline(database, backend) as pipeline,
    ):
        for need, fields in needs.items():
            task_id = await pipeline.submit(**fields) + ("[1]" if "array" in fields else "")

            assert await pipeline.step() == ["fatal"]
            assert await pipeline.state(task_id) == "ERROR"
            assert need in (await pipeline.get(task_id)).message
            await pipeline.drain()
        assert backend.reservations == {}


async def test_an_address_that_is_no_backend_at_all_costs_no_task(database):
    async with (
        ScriptedBackend().serving(batches=False, unary=False) as stranger,
        open_pipeline(database, stranger) as pipeline,
    ):
        await pipeline.submit(exclusive=True)
        await pipeline.submit()

        assert await pipeline.step() == ["transient"] * 2


async def test_a_batch_too_large_for_one_message_goes_in_parts(database):
    async with (
        ScriptedBackend().serving(max_message_bytes=2000) as backend,
        open_pipeline(database, backend) as pipeline,
    ):
        array_id = await pipeline.submit(array="1-30")
        assert await pipeline.step() == ["ok"] * 30
        pipeline.end(backend.of(f"{array_id}[30]")[0], StatusCode.DEADLINE_EXCEEDED)

        await pipeline.sweep()

        assert (await pipeline.get(array_id)).array_counts == {"PENDING": 29, "EXPIRED": 1}


async def test_a_dropped_call_is_made_again_at_once(pipeline):
    pipeline.backend.unavailable_calls = 1
    await pipeline.submit()

    assert await pipeline.step() == ["ok"]
