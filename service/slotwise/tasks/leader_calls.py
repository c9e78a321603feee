"""Passing a call on to the backend that leads a pool, with the caller's own token."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2

from slotwise.common.channels import bearer
from slotwise.common.errors import quoted
from slotwise.common.ids import DEFAULT
from slotwise.db.database import Database
from slotwise.server.errors import RefusedError, if_cut_off, invalid, reading, unavailable
from slotwise.server.leaders import Leaders
from slotwise.server.rpc import Call
from slotwise.tasks.checks import check_text
from slotwise.tasks.store.pools import read_pool
from slotwise.tasks.store.rows import seconds_of
from slotwise.v1 import pools_pb2
from slotwise.v1.pools_pb2_grpc import PoolsStub

_DEFAULT_TIMEOUT_SECONDS = 300.0


class LeaderCaller:
    def __init__(self, database: Database, leaders: Leaders) -> None:
        self._database = database
        self._leaders = leaders

    async def export_recording(
        self, request: pools_pb2.ExportRecordingRequest, call: Call
    ) -> AsyncIterator[pools_pb2.RecordingChunk]:
        stub: Any = await self._leader(pool_of(request))
        with self._passing_errors_on(pool_of(request)):
            async for chunk in stub.ExportRecording(request, metadata=bearer(call.caller.secret)):
                yield chunk

    async def ask_leader(self, method: str, request: Any, call: Call) -> Any:
        stub = await self._leader(pool_of(request))
        timeout = min(call.seconds_left or _DEFAULT_TIMEOUT_SECONDS, _DEFAULT_TIMEOUT_SECONDS)
        with self._passing_errors_on(pool_of(request)):
            return await getattr(stub, method)(
                request, metadata=bearer(call.caller.secret), timeout=timeout
            )

    async def _leader(self, pool: str) -> PoolsStub:
        try:
            return PoolsStub(await self._leaders.channel(pool))
        except RefusedError:
            # Callers wait out a change of leader, which would never end for a mistyped name.
            if pool == DEFAULT or await read_pool(self._database, pool):
                raise
        raise invalid("pool", f"no backend has ever served the pool {quoted(pool)}")

    @contextmanager
    def _passing_errors_on(self, pool: str) -> Iterator[None]:
        try:
            with if_cut_off(f"the pool {pool} has a new leader; try again"):
                yield
        except grpc.aio.AioRpcError as error:
            if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                raise _as_own_refusal(error) from None
            self._leaders.forget(pool)
            raise unavailable(f"the backend of the pool {pool} is not answering") from None


def _as_own_refusal(error: grpc.aio.AioRpcError) -> RefusedError:
    """Turns the backend's refusal into the API's own, keeping its field and retry hint."""
    sent = (error.trailing_metadata() or grpc.aio.Metadata()).get("grpc-status-details-bin")
    message, field, retry_seconds = error.details() or "", None, None
    bad_request, retry = error_details_pb2.BadRequest(), error_details_pb2.RetryInfo()
    for detail in status_pb2.Status.FromString(sent).details if isinstance(sent, bytes) else ():
        if detail.Unpack(bad_request):
            (violation,) = bad_request.field_violations
            message, field = violation.description, violation.field
        elif detail.Unpack(retry):
            retry_seconds = seconds_of(retry.retry_delay)
    return RefusedError(error.code(), message, field=field, retry_seconds=retry_seconds)


def pool_of(request: Any) -> str:
    with reading("pool"):
        check_text(request.pool)
    return str(request.pool or DEFAULT)
