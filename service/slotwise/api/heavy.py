"""Marking the calls that even a small request can make long."""

import functools
from collections.abc import Awaitable, Callable
from typing import TypeVar

from slotwise.server.rpc import Call
from slotwise.server.turns import turn

Service = TypeVar("Service")
Request = TypeVar("Request")
Reply = TypeVar("Reply")


def heavy(
    handler: Callable[[Service, Request, Call], Awaitable[Reply]],
) -> Callable[[Service, Request, Call], Awaitable[Reply]]:
    """Runs a service's method in its caller's turn."""

    @functools.wraps(handler)
    async def in_turn(service: Service, request: Request, call: Call) -> Reply:
        async with turn(call.caller.name):
            return await handler(service, request, call)

    return in_turn
