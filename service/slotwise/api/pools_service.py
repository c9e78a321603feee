"""The Pools service, passed on to each pool's leader with the caller's own token."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2
from sqlalchemy import func, literal, select

from slotwise.common.channels import bearer
from slotwise.common.errors import quoted
from slotwise.common.ids import DEFAULT, INDEX_BITS
from slotwise.db.database import Database
from slotwise.db.schema.tasks import task, task_to_run
from slotwise.server.errors import RefusedError, failed_precondition, invalid, reading, unavailable
from slotwise.server.leaders import Leaders
from slotwise.server.rpc import READERS, Call, allow
from slotwise.server.tokens import Role
from slotwise.tasks.rules import RulesCache, read_farm
from slotwise.tasks.submit.validation import check_text
from slotwise.v1 import pools_pb2
from slotwise.v1.pools_pb2_grpc import PoolsStub

_DEFAULT_TIMEOUT_SECONDS = 300.0

_Method = Callable[["PoolsService", Any, Call], Awaitable[Any]]


def _passed_on(name: str, *roles: Role) -> _Method:
    @allow(*roles)
    async def method(self: "PoolsService", request: Any, call: Call) -> Any:
        return await self.ask_leader(name, request, call)

    return method


class PoolsService:
    def __init__(self, database: Database, leaders: Leaders, rules: RulesCache) -> None:
        self._database = database
        self._leaders = leaders
        self._rules = rules

    get_farm = _passed_on("GetFarm", *READERS)
    set_shared_count = _passed_on("SetSharedCount")
    list_bots = _passed_on("ListBots", *READERS)
    drain_bot = _passed_on("DrainBot")
    undrain_bot = _passed_on("UndrainBot")
    get_pool_usage = _passed_on("GetPoolUsage", *READERS)
    stop_queue = _passed_on("StopQueue")
    resume_queue = _passed_on("ResumeQueue")
    list_pending_reasons = _passed_on("ListPendingReasons", *READERS)
    explain_wait = _passed_on("ExplainWait", *READERS)
    check_demand = _passed_on("CheckDemand", *READERS)

    @allow()
    async def apply_farm(
        self, request: pools_pb2.ApplyFarmRequest, call: Call
    ) -> pools_pb2.ApplyFarmResponse:
        await self._refuse_to_strand_tasks(_pool(request), request.text)
        try:
            reply: pools_pb2.ApplyFarmResponse = await self.ask_leader("ApplyFarm", request, call)
            return reply
        finally:
            self._rules.distrust()

    @allow()
    async def export_recording(
        self, request: pools_pb2.ExportRecordingRequest, call: Call
    ) -> AsyncIterator[pools_pb2.RecordingChunk]:
        stub: Any = await self._leader(_pool(request))
        with self._relaying_errors(_pool(request)):
            async for chunk in stub.ExportRecording(request, metadata=bearer(call.caller.secret)):
                yield chunk

    async def ask_leader(self, method: str, request: Any, call: Call) -> Any:
        stub = await self._leader(_pool(request))
        timeout = min(call.seconds_left or _DEFAULT_TIMEOUT_SECONDS, _DEFAULT_TIMEOUT_SECONDS)
        with self._relaying_errors(_pool(request)):
            return await getattr(stub, method)(
                request, metadata=bearer(call.caller.secret), timeout=timeout
            )

    async def _leader(self, pool: str) -> PoolsStub:
        try:
            return PoolsStub(await self._leaders.channel(pool))
        except RefusedError:
            # Callers wait out a change of leader, which would never end for a mistyped name.
            known = "SELECT 1 FROM pool WHERE name = %s"
            if pool == DEFAULT or await self._database.rows(known, pool):
                raise
        raise invalid("pool", f"no backend has ever served the pool {quoted(pool)}")

    @contextmanager
    def _relaying_errors(self, pool: str) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError as error:
            if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                raise _as_own_refusal(error) from None
            self._leaders.forget(pool)
            raise unavailable(f"the backend of the pool {pool} is not answering") from None

    async def _refuse_to_strand_tasks(self, pool: str, text: str) -> None:
        """The backend checks this too, but knows nothing of tasks that are held or on their way."""
        farm = await read_farm(text)
        given = func.coalesce(task_to_run.c.queue_alias, task_to_run.c.queue)
        in_use = (
            select(task.c.namespace, given, func.min(task.c.id))
            .join_from(
                task_to_run, task, task.c.id == task_to_run.c.key.op(">>")(literal(INDEX_BITS))
            )
            .where(task_to_run.c.pool == pool)
            .group_by(task.c.namespace, given)
        )
        for namespace, queue, example in await self._database.report(in_use):
            if not farm.cluster_queue(namespace, queue):
                gone = (
                    ("queue", queue) if namespace in farm.namespaces else ("namespace", namespace)
                )
                raise failed_precondition(
                    f"the {gone[0]} {quoted(gone[1])} still has tasks, such as {example}; "
                    "move or cancel them before removing it"
                )


def _as_own_refusal(error: grpc.aio.AioRpcError) -> RefusedError:
    """The backend's, with its field and its retry hint."""
    sent = (error.trailing_metadata() or grpc.aio.Metadata()).get("grpc-status-details-bin")
    message, field, retry_seconds = error.details() or "", None, None
    bad_request, retry = error_details_pb2.BadRequest(), error_details_pb2.RetryInfo()
    for detail in status_pb2.Status.FromString(sent).details if isinstance(sent, bytes) else ():
        if detail.Unpack(bad_request):
            (violation,) = bad_request.field_violations
            message, field = violation.description, violation.field
        elif detail.Unpack(retry):
            retry_seconds = retry.retry_delay.ToTimedelta().total_seconds()
    return RefusedError(error.code(), message, field=field, retry_seconds=retry_seconds)


def _pool(request: Any) -> str:
    with reading("pool"):
        check_text(request.pool)
    return str(request.pool or DEFAULT)
