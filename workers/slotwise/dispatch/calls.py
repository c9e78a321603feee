"""What calls to backends and to the API have in common."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

import grpc
from google.rpc import status_pb2
from grpc import StatusCode

from slotwise.common.backoff import doubling_delay
from slotwise.pushqueue.outcomes import Outcome, Verdict
from slotwise.remoteworkers.reservations_pb2 import Reservation
from slotwise.server.errors import RefusedError, if_cut_off

Response = TypeVar("Response")

CALL_TIMEOUT_SECONDS = 10.0
_MAX_TRIES = 3
_RETRY_SECONDS = 1.0

_CODES = {code.value[0]: code for code in StatusCode}


class Reply(NamedTuple):
    """The answer for one item of a call."""

    code: StatusCode
    message: str = ""
    reservation: Reservation | None = None

    @classmethod
    def of(cls, status: status_pb2.Status) -> "Reply":
        if not status.code:
            return SUCCESS
        return cls(_CODES.get(status.code, StatusCode.UNKNOWN), status.message)

    def verdict(self, outcome: Outcome) -> Verdict:
        return Verdict(outcome, self.code.name, self.message)


SUCCESS = Reply(StatusCode.OK)


class CallError(Exception):
    """A call failed as a whole, which says nothing about any one of its items."""

    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(f"{code.name}: {message}")
        self.reply = Reply(code, message)

    def verdict(self) -> Verdict:
        """The verdict for each item of the call that failed."""
        return self.reply.verdict(Outcome.TRANSIENT)._replace(backend_down=True)


async def answer(call: Awaitable[Response]) -> Response:
    """The response to a gRPC call, or a `CallError`."""
    try:
        with if_cut_off("the pool has a new leader"):
            return await call
    except grpc.aio.AioRpcError as error:
        raise CallError(error.code(), error.details() or "") from None
    except RefusedError as refusal:
        raise CallError(refusal.code, refusal.message) from None


async def retry_briefly(call: Callable[[], Awaitable[Response]]) -> Response:
    """Rides out a dropped connection. Anything longer is left to the push queue's own backoff."""
    deadline = time.monotonic() + _RETRY_SECONDS
    for failures in range(1, _MAX_TRIES):
        try:
            return await call()
        except CallError as error:
            is_late = failures > 1 and time.monotonic() > deadline
            if error.reply.code is not StatusCode.UNAVAILABLE or is_late:
                raise
        if failures > 1:
            await asyncio.sleep(doubling_delay(failures, 0.025, 0.05) * random.uniform(0.2, 1))
    return await call()
