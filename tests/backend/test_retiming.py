"""New time limits for reservations that are placed."""

from google.rpc import code_pb2

from slotwise.v1.batch_reservations_pb2 import BatchRetimeReservationsRequest, Retiming
from tests.backend.harness import PARENT, name_of, seconds


async def test_the_latest_retiming_stands_in_any_order_and_under_a_new_leader(backend):
    async def retime(reservation_id, number, **fields):
        retiming = Retiming(name=name_of(reservation_id), number=number, **fields)
        request = BatchRetimeReservationsRequest(parent=PARENT, retimings=[retiming])
        reply = await backend.call(backend.batches.BatchRetimeReservations, request, "worker")
        return reply.results[0].status.code

    def limit_ms():
        return backend.look(lambda state: state.core.job("r").job.shape.time_limit_ms)

    bot = await backend.join()
    await backend.create("r", demand={"time_limit": seconds(60)})
    await bot.take("r")
    assert await retime("unknown", 1) == code_pb2.NOT_FOUND
    assert await retime("r", 2, time_limit=seconds(90)) == code_pb2.OK
    await backend.restart()
    assert await retime("r", 1) == code_pb2.OK
    assert await limit_ms() == 90_000
    await retime("r", 3)
    assert await limit_ms() == 0
