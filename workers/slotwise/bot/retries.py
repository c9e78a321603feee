"""A bot outlasts any outage, so its retries have no end."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

import grpc
import structlog

from slotwise.common.backoff import doubling_delay
from slotwise.common.channels import TRANSIENT_CODES

log = structlog.get_logger()

Reply = TypeVar("Reply")

# A server that shuts down cancels its open calls, and an overloaded one asks for patience.
RETRIED_CODES = TRANSIENT_CODES | {grpc.StatusCode.CANCELLED, grpc.StatusCode.RESOURCE_EXHAUSTED}
# A refused token ends the session and so the bot. The next bot can still deliver the result.
# A server that lacks the call has yet to be upgraded, and that must not cost a result.
_PERSISTED_CODES = RETRIED_CODES | {grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.UNIMPLEMENTED}

_FIRST_DELAY_SECONDS = 0.05
_MAX_DELAY_SECONDS = 1.0


class Backoff:
    """Spaces out one run of failures, and logs the first."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._failures = 0

    def reset(self) -> None:
        if self._failures:
            log.info("in touch again", call=self._what)
        self._failures = 0

    async def wait(self, cause: str | None) -> None:
        if not self._failures:
            log.warning("a call failed; trying until it works", call=self._what, cause=cause)
        self._failures += 1
        seconds = doubling_delay(self._failures, _FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS)
        await asyncio.sleep(seconds * random.uniform(0.5, 1.5))


async def persist(what: str, call: Callable[[], Awaitable[Reply]]) -> Reply:
    """Repeats the call until it is answered, or fails in a way that won't pass."""
    backoff = Backoff(what)
    while True:
        try:
            reply = await call()
        except grpc.aio.AioRpcError as error:
            if error.code() not in _PERSISTED_CODES:
                raise
            await backoff.wait(error.details())
        else:
            backoff.reset()
            return reply
