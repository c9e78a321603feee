"""The Reservations service, and its batch form."""

import asyncio
from collections.abc import Sequence

from slotwise.backend.leader.loop import CurrentLeader, Leader
from slotwise.backend.model import validation
from slotwise.backend.model.requirements import split_off
from slotwise.backend.model.wire import milliseconds
from slotwise.backend.parsing.parser import wait_for_all
from slotwise.backend.reservations import assignments, queueing
from slotwise.backend.reservations.queueing import NewReservation
from slotwise.backend.state.pool import PoolState
from slotwise.common.ids import reservation_name
from slotwise.remoteworkers import reservations_pb2
from slotwise.remoteworkers.reservations_pb2 import Reservation
from slotwise.server.checks import check_batch, check_duration
from slotwise.server.errors import RefusedError, invalid
from slotwise.server.rpc import Call, allow
from slotwise.server.tokens import Role
from slotwise.v1 import batch_reservations_pb2 as batch_pb2

MAX_WAIT_SECONDS = 3600
_BYTES_PER_WEIGHT = 2048
_PARSE_SECONDS = 0.1
_OUTPUT_FIELDS = (
    "state",
    "status",
    "result",
    "assigned_bot_id",
    "pending_reason",
    "allocation",
    "eviction",
)


class ReservationsService:
    def __init__(self, current: CurrentLeader) -> None:
        self._current = current
        self._pool = current.settings.pool
        self._prefix = reservation_name(self._pool, "")

    @allow(Role.WORKER)
    async def create_reservation(
        self, request: reservations_pb2.CreateReservationRequest, call: Call
    ) -> Reservation:
        (refusal,) = await self._create(request.parent, [request.reservation], patient=True)
        if refusal:
            raise refusal
        return await self._get_one(request.reservation.name)

    @allow(Role.WORKER)
    async def get_reservation(
        self, request: reservations_pb2.GetReservationRequest, call: Call
    ) -> Reservation:
        if request.wait_seconds < 0:
            raise invalid("wait_seconds", "can't be negative")
        seconds: float = min(request.wait_seconds, MAX_WAIT_SECONDS)
        if call.seconds_left is not None:
            seconds = min(seconds, call.seconds_left * 0.9)
        if seconds:
            reservation_id = validation.reservation_id(self._prefix, request.name)
            await _wait_for_end(self._current.leader, reservation_id, seconds)
        return await self._get_one(request.name)

    @allow(Role.WORKER)
    async def cancel_reservation(
        self, request: reservations_pb2.CancelReservationRequest, call: Call
    ) -> reservations_pb2.CancelReservationResponse:
        reservation_id = validation.reservation_id(self._prefix, request.name)
        if request.intent not in (reservations_pb2.ONLY_IF_PENDING, reservations_pb2.ANY):
            raise invalid("intent", "must be ONLY_IF_PENDING or ANY")
        gentle = request.intent == reservations_pb2.ONLY_IF_PENDING
        result = await self._current.leader.change(
            lambda state: queueing.cancel(state, reservation_id, only_if_pending=gentle),
            [reservation_id],
        )
        if isinstance(result, RefusedError):
            raise result
        return reservations_pb2.CancelReservationResponse(result=result)

    @allow(Role.WORKER)
    async def batch_create_reservations(
        self, request: batch_pb2.BatchCreateReservationsRequest, call: Call
    ) -> batch_pb2.BatchReservationsResponse:
        check_batch("reservations", request.reservations)
        return _response(await self._create(request.parent, request.reservations, patient=False))

    @allow(Role.WORKER)
    async def batch_get_reservations(
        self, request: batch_pb2.BatchGetReservationsRequest, call: Call
    ) -> batch_pb2.BatchReservationsResponse:
        return _response(await self._get(self._ids(request.parent, request.names), False))

    @allow(Role.WORKER)
    async def batch_cancel_reservations(
        self, request: batch_pb2.BatchCancelReservationsRequest, call: Call
    ) -> batch_pb2.BatchReservationsResponse:
        items = self._ids(request.parent, request.names)

        def cancel(state: PoolState) -> list[object]:
            return [
                queueing.cancel(state, one, force=request.force) if isinstance(one, str) else one
                for one in items
            ]

        ids = [one for one in items if isinstance(one, str)]
        return _response(await self._current.leader.change(cancel, ids, len(items)))

    @allow(Role.WORKER)
    async def batch_retime_reservations(
        self, request: batch_pb2.BatchRetimeReservationsRequest, call: Call
    ) -> batch_pb2.BatchReservationsResponse:
        items = self._ids(request.parent, [one.name for one in request.retimings])
        for one in request.retimings:
            check_duration(one.time_limit, "retimings.time_limit")

        def retime_one(
            state: PoolState, reservation_id: str, retiming: batch_pb2.Retiming
        ) -> RefusedError | None:
            reservation = state.reservations.get(reservation_id)
            if not (reservation and reservation.assignment):
                return queueing.unknown(reservation_id)
            limit_ms = milliseconds(retiming.time_limit)
            assignments.retime(state, reservation.assignment, retiming.number, limit_ms)
            return None

        def retime(state: PoolState) -> list[object]:
            return [
                retime_one(state, one, retiming) if isinstance(one, str) else one
                for one, retiming in zip(items, request.retimings, strict=True)
            ]

        return _response(await self._current.leader.change(retime, [], len(items)))

    def _ids(self, parent: str, names: Sequence[str]) -> list[str | RefusedError]:
        validation.check_parent(self._pool, parent)
        check_batch("names", names)
        ids: list[str | RefusedError] = []
        for name in names:
            try:
                ids.append(validation.reservation_id(self._prefix, name))
            except RefusedError as refusal:
                ids.append(refusal)
        return ids

    async def _create(
        self, parent: str, messages: Sequence[Reservation], *, patient: bool
    ) -> list[RefusedError | None]:
        """Creates reservations. Only a `patient` call waits for slow parses: batches mix users."""
        validation.check_parent(self._pool, parent)
        leader = self._current.leader
        batch = [self._checked(leader, message) for message in messages]
        good = [new for new in batch if isinstance(new, NewReservation)]
        size_bytes = sum([len(new.body) for new in good])
        size_bytes += sum([len(one.requirement.body) for one in good if one.requirement])
        weight = len(batch) + size_bytes // _BYTES_PER_WEIGHT
        ids = [new.id for new in good]
        parses = {one.parse for one in good if patient or not one.parse.is_long}
        await wait_for_all(parses, None if patient else _PARSE_SECONDS)
        return await leader.change(lambda state: queueing.create(state, batch), ids, weight)

    def _checked(self, leader: Leader, message: Reservation) -> NewReservation | RefusedError:
        try:
            reservation_id = validation.reservation_id(
                self._prefix, message.name, "reservation.name"
            )
            validation.check_reservation(message)
            body = message.SerializeToString()
            validation.check_size("reservation", len(body))
        except RefusedError as refusal:
            return refusal
        request = message.demand.request
        if requirement := split_off(message, len(body)):
            request, body = requirement.request, message.SerializeToString()
        parse = leader.parser.submit(request, message.demand.user)
        return NewReservation(reservation_id, message, body, requirement, parse)

    async def _get_one(self, name: str) -> Reservation:
        (found,) = await self._get([validation.reservation_id(self._prefix, name)], True)
        if isinstance(found, RefusedError):
            raise found
        return found

    async def _get(
        self, items: Sequence[str | RefusedError], with_reasons: bool
    ) -> list[Reservation | RefusedError]:
        leader = self._current.leader
        ids = [one for one in items if isinstance(one, str)]
        live = await leader.ask(
            lambda state: {
                one: queueing.progress(state, one, with_reason=with_reasons) for one in ids
            }
        )
        stored = await leader.reader.stored(ids)

        def assemble(reservation_id: str) -> Reservation | RefusedError:
            body, outcome = stored.get(reservation_id, (None, None))
            progress = Reservation.FromString(outcome) if outcome else live[reservation_id]
            if body is None or progress is None:
                return queueing.unknown(reservation_id)
            reservation = Reservation.FromString(body)
            for name in _OUTPUT_FIELDS:
                reservation.ClearField(name)  # type: ignore[arg-type]
            reservation.MergeFrom(progress)
            return reservation

        return [assemble(one) if isinstance(one, str) else one for one in items]


def _response(results: Sequence[object]) -> batch_pb2.BatchReservationsResponse:
    response = batch_pb2.BatchReservationsResponse()
    for result in results:
        entry = response.results.add()
        if isinstance(result, RefusedError):
            entry.status.CopyFrom(result.status())
        elif isinstance(result, Reservation):
            entry.reservation.CopyFrom(result)
    return response


async def _wait_for_end(leader: Leader, reservation_id: str, seconds: float) -> None:
    ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def watch(state: PoolState) -> bool:
        reservation = state.reservations.get(reservation_id)
        if reservation is None or (reservation.assignment and reservation.assignment.ended):
            return False
        state.end_watchers.add(reservation_id, ended)
        return True

    try:
        if await leader.ask(watch):
            await asyncio.wait([ended], timeout=seconds)
    finally:
        ended.cancel()
