"""The CPU time of a call that does no work, made by itself and on a call stream."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Any

from google.protobuf.empty_pb2 import Empty

from benchmarks.farm import Farm, running_farm
from benchmarks.figures import Figure, ratio
from benchmarks.postgres import Postgres
from benchmarks.system import CALLERS
from slotwise.common.call_streams import streamed
from slotwise.common.channels import bearer, open_async_channel
from slotwise.v1.admin_pb2_grpc import AdminStub

_CALLS = 8000
_PLAIN, _CARRIED = "plain", "carried"
_ROLES = ("client", "api")
_CASES = {
    "one caller": (1, 1),
    f"{CALLERS} callers with a connection each": (CALLERS, CALLERS),
    f"{CALLERS} callers on one connection": (CALLERS, 1),
}


async def _microseconds(farm: Farm, way: str, callers: int, connections: int) -> dict[str, float]:
    """The CPU time of one call, by role."""
    connection = farm.client.connection
    metadata = bearer(connection.token)

    async def call(stub: Any, count: int) -> None:
        for _ in range(count):
            await stub.GetCaller(Empty(), metadata=metadata, timeout=60)

    async with AsyncExitStack() as stack:
        stubs = []
        for _ in range(connections):
            channel = await stack.enter_async_context(open_async_channel(connection.server))
            stubs.append(AdminStub(streamed(channel) if way == _CARRIED else channel))
            await call(stubs[-1], 10)
        before = farm.cpu_seconds()
        await asyncio.gather(
            *(call(stubs[number % connections], _CALLS // callers) for number in range(callers))
        )
        after = farm.cpu_seconds()
    return {role: (after[role] - before[role]) / _CALLS * 1e6 for role in _ROLES}


async def call_costs(postgres: Postgres, count: int) -> AsyncIterator[Figure]:
    async with running_farm(postgres) as farm:
        for case, shape in _CASES.items():
            runs = defaultdict(list)
            for way in (_PLAIN, _CARRIED) * count:
                for role, spent in (await _microseconds(farm, way, *shape)).items():
                    runs[role, way].append(spent)
            for role in _ROLES:
                carried, plain = (
                    Figure(f"CPU of a {way} call, {case}: {role}", runs[role, way], "µs")
                    for way in (_CARRIED, _PLAIN)
                )
                yield plain
                yield carried
                yield ratio(f"Carried to plain, {case}: {role}", carried, plain, at_most=0.5)
