"""The calls to one backend, in batches if it has them and otherwise one by one."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar

import grpc
from grpc import StatusCode

from slotwise.common.batching import split_on_failure
from slotwise.common.call_streams import streamed
from slotwise.common.channels import bearer
from slotwise.dispatch.calls import CALL_TIMEOUT_SECONDS, SUCCESS, CallError, Reply, answer
from slotwise.remoteworkers import reservations_pb2 as unary
from slotwise.remoteworkers.reservations_pb2 import Reservation
from slotwise.remoteworkers.reservations_pb2_grpc import ReservationsStub
from slotwise.v1 import batch_reservations_pb2 as batch
from slotwise.v1.batch_reservations_pb2_grpc import BatchReservationsStub
from slotwise.v1.scheduling_pb2 import Demand

Subject = TypeVar("Subject")

_MAX_UNARY_CALLS = 32
_SILENCE = (StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED)


def _additions_needed(demand: Demand) -> list[str]:
    needs = {
        "a resource request": demand.request,
        "several slots": max(demand.min_slots, demand.max_slots) > 1,
        "an exclusive host": demand.exclusive,
        "an array throttle": demand.array_throttle,
    }
    return [name for name, needed in needs.items() if needed]


def _may_be_too_large(error: Exception) -> bool:
    """A request or reply that is too large for one message would be so on every try."""
    return isinstance(error, CallError) and error.reply.code is StatusCode.RESOURCE_EXHAUSTED


def _give_up(_subject: object, error: Exception) -> NoReturn:
    raise error


class BackendClient:
    """One backend's stubs. A method gives a reply for each item, or raises `CallError`."""

    def __init__(self, channel: grpc.aio.Channel, token: str) -> None:
        self.channel = channel
        self._batch = BatchReservationsStub(streamed(channel))
        self._unary = ReservationsStub(channel)
        self._metadata = bearer(token)

    async def create(self, request: batch.BatchCreateReservationsRequest) -> list[Reply]:
        create_one = partial(self._create_one, request.parent)
        method = self._batch.BatchCreateReservations
        return await self._call_all(method, request, "reservations", create_one)

    async def get(self, request: batch.BatchGetReservationsRequest) -> list[Reply]:
        method = self._batch.BatchGetReservations
        return await self._call_all(method, request, "names", self._get_one)

    async def cancel(self, request: batch.BatchCancelReservationsRequest) -> list[Reply]:
        method = self._batch.BatchCancelReservations
        return await self._call_all(method, request, "names", self._cancel_one)

    async def retime(self, request: batch.BatchRetimeReservationsRequest) -> list[Reply]:
        method = self._batch.BatchRetimeReservations
        return await self._call_all(method, request, "retimings", _cannot_retime)

    async def _call(self, method: Any, request: object) -> Any:
        return await answer(method(request, metadata=self._metadata, timeout=CALL_TIMEOUT_SECONDS))

    async def _call_all(
        self, method: Any, request: Any, field: str, call_one: Callable[[Subject], Awaitable[Reply]]
    ) -> list[Reply]:
        """Sends a batch, in parts if it is too large. `field` is the one that lists its items."""
        subjects = list(getattr(request, field))

        async def call_part(part: list[Subject]) -> list[Reply]:
            if part is subjects:
                return await self._call_batch(method, request, part, call_one)
            others = {one.name: value for one, value in request.ListFields()}
            smaller = type(request)(**others | {field: part})
            return await self._call_batch(method, smaller, part, call_one)

        return list(await split_on_failure(call_part, subjects, _may_be_too_large, _give_up))

    async def _call_batch(
        self,
        method: Any,
        request: object,
        subjects: list[Subject],
        call_one: Callable[[Subject], Awaitable[Reply]],
    ) -> list[Reply]:
        try:
            response = await self._call(method, request)
        except CallError as error:
            if error.reply.code is StatusCode.UNIMPLEMENTED:
                return await _one_by_one(subjects, call_one)
            raise
        if len(response.results) != len(subjects):
            raise CallError(StatusCode.INTERNAL, "the backend did not answer for every item")
        return [
            Reply(StatusCode.OK, "", result.reservation)
            if result.HasField("reservation")
            else Reply.of(result.status)
            for result in response.results
        ]

    async def _create_one(self, parent: str, reservation: Reservation) -> Reply:
        if needs := _additions_needed(reservation.demand):
            return await self._refuse(reservation.name, needs)
        request = unary.CreateReservationRequest(parent=parent, reservation=reservation)
        await self._call(self._unary.CreateReservation, request)
        return SUCCESS

    async def _refuse(self, name: str, needs: list[str]) -> Reply:
        # A wrong address answers UNIMPLEMENTED too, and that must not cost a task its life.
        try:
            await self._get_one(name)
        except CallError as error:
            if error.reply.code is not StatusCode.NOT_FOUND:
                raise
        return Reply(
            StatusCode.INVALID_ARGUMENT, f"this backend does not support {' or '.join(needs)}"
        )

    async def _get_one(self, name: str) -> Reply:
        request = unary.GetReservationRequest(name=name)
        return Reply(StatusCode.OK, "", await self._call(self._unary.GetReservation, request))

    async def _cancel_one(self, name: str) -> Reply:
        request = unary.CancelReservationRequest(name=name, intent=unary.ANY)
        await self._call(self._unary.CancelReservation, request)
        return SUCCESS


async def _cannot_retime(_retiming: batch.Retiming) -> Reply:
    return Reply(StatusCode.UNIMPLEMENTED, "this backend cannot change a time limit")


async def _one_by_one(
    subjects: Sequence[Subject], call_one: Callable[[Subject], Awaitable[Reply]]
) -> list[Reply]:
    """Keeps the answers that came in time, so that a slow backend still makes progress."""
    replies = [Reply(StatusCode.DEADLINE_EXCEEDED, "the backend is too slow")] * len(subjects)
    waiting = enumerate(subjects)

    async def call_in_turn() -> None:
        for position, subject in waiting:
            try:
                replies[position] = await call_one(subject)
            except CallError as error:
                replies[position] = error.reply

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(CALL_TIMEOUT_SECONDS), asyncio.TaskGroup() as callers:
            for _ in range(min(len(subjects), _MAX_UNARY_CALLS)):
                callers.create_task(call_in_turn())
    if all(reply.code in _SILENCE for reply in replies):
        raise CallError(replies[0].code, replies[0].message)
    return replies
