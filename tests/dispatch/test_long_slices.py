"""An array's long request and dimensions are stored once, and reach the backend whole."""

from slotwise.dispatch import enqueue
from slotwise.v1.task_pb2 import Slice

REQUEST = f"select[{' && '.join(f'hname!=h{n}' for n in range(100))}]"


async def test_the_push_queue_does_not_repeat_them_for_each_element(pipeline, monkeypatch):
    bodies, fill = [], enqueue._fill
    monkeypatch.setattr(enqueue, "_fill", lambda r, item: bodies.append(item.body) or fill(r, item))
    part = Slice(request=REQUEST, dimensions=["os=linux|bsd", "id=b1"])
    await pipeline.submit(array="1-3", slices=[part])
    await pipeline.drain()

    assert len(bodies) == 3
    assert not any(b"hname" in body or b"linux" in body for body in bodies)
    assert len(pipeline.backend.reservations) == 3
    for reservation in pipeline.backend.reservations.values():
        assert (reservation.demand.request, reservation.requested_bot_id) == (REQUEST, "b1")
        assert [one.allowed_values for one in reservation.constraints] == [["linux", "bsd"]]
        assert not reservation.demand.HasField("left_out_slice")
