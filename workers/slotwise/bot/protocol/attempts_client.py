"""The Attempts service, called for one task at a time and sent in batches."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, NamedTuple, TypeVar

import grpc
from google.rpc.status_pb2 import Status

from slotwise.bot.retries import RETRIED_CODES, Backoff, persist
from slotwise.bot.settings import BotSettings
from slotwise.common.batching import Batcher
from slotwise.common.call_streams import streamed
from slotwise.common.channels import bearer
from slotwise.common.task_versions import TASK_VERSION
from slotwise.v1.attempts_pb2 import (
    AppendOutputRequest,
    AttemptRef,
    ClaimTasksResponse,
    ReportAndClaimRequest,
    ReportResultsRequest,
)
from slotwise.v1.attempts_pb2_grpc import AttemptsStub
from slotwise.v1.payload_pb2 import TaskPayload
from slotwise.v1.scheduling_pb2 import Placement
from slotwise.v1.task_pb2 import Attempt, OutputChunk, Task

Grant = tuple[ClaimTasksResponse.Result, Task]
AwaitGrant = Callable[[], Awaitable[Grant | None]]
Append = AppendOutputRequest.Output
Report = ReportResultsRequest.Report
Write = TypeVar("Write", Append, Report)

_MAX_BATCH_ITEMS = 1000
_MAX_BATCH_BYTES = 8 * 2**20
# The API sends more output than this to its object store first, and no claim should wait for that.
_SMALL_BYTES = 4096
_CALL_TIMEOUT_SECONDS = 60
_RETRIED_NUMBERS = frozenset(code.value[0] for code in RETRIED_CODES)


class AttemptRefusedError(Exception):
    """The attempt is not this bot's to run, or to write for."""


class Claim(NamedTuple):
    payload: TaskPayload
    token: str
    placement: Placement
    address: str = ""
    meeting_port: int = 0


class _Replies(NamedTuple):
    statuses: list[Status]
    results: list[ClaimTasksResponse.Result]
    tasks: list[Task]


class _SharedCall:
    """A call that takes claims and small reports until it is sent.

    Each is written straight into the request, which costs half as much as a message of its own.
    """

    def __init__(self, send: Callable[["_SharedCall"], Coroutine[Any, Any, _Replies]]) -> None:
        self.request = ReportAndClaimRequest()
        self.reports, self.claims = self.request.reports, self.request.claim.claims
        self.replies = asyncio.create_task(send(self))

    async def grant(self, position: int) -> Grant | None:
        """Waits for the answer to one of its claims. None means that it must be repeated."""
        _, results, tasks = await self.replies
        result = results[position]
        if result.attempt:
            return result, tasks[result.task_index]
        _check(result.status)
        return None


class AttemptsClient:
    """Each method waits out any outage, and raises nothing but `AttemptRefusedError`."""

    def __init__(self, channel: grpc.aio.Channel, settings: BotSettings) -> None:
        self._stub = AttemptsStub(streamed(channel))
        self._bot_id = settings.name
        self._metadata = bearer(settings.token)
        self._next_call: _SharedCall | None = None
        self._unanswered: set[asyncio.Task[_Replies]] = set()
        self._one_call_at_a_time = asyncio.Lock()
        self._large_reports = Batcher(self._send_reports, _MAX_BATCH_BYTES)
        self._appends = Batcher(self._send_appends, _MAX_BATCH_BYTES)

    def claim(self, claim: Claim) -> AwaitGrant:
        """Puts the claim in the next call at once."""
        call = self._next_call
        if call is None or len(call.claims) >= _MAX_BATCH_ITEMS:
            call = self._open_call()
        entry = call.claims.add()
        entry.attempt_token = claim.token
        entry.payload.CopyFrom(claim.payload)
        entry.placement.CopyFrom(claim.placement)
        if claim.address or claim.meeting_port:
            entry.address, entry.meeting_port = claim.address, claim.meeting_port
        return partial(call.grant, len(call.claims) - 1)

    async def report(
        self,
        attempt: AttemptRef,
        result: Attempt,
        chunks: list[OutputChunk],
        claim_next: Callable[[], None],
    ) -> None:
        """Sends a result. If it is small, a claim that `claim_next` makes goes in the same call."""
        size_bytes = result.ByteSize() + sum(map(OutputChunk.ByteSize, chunks))
        if size_bytes <= _SMALL_BYTES:
            call = self._next_call
            if call is None or max(len(call.reports), len(call.claims)) >= _MAX_BATCH_ITEMS:
                call = self._open_call()
            position, entry = len(call.reports), call.reports.add()
            entry.attempt.CopyFrom(attempt)
            entry.result.CopyFrom(result)
            if chunks:
                entry.chunks.extend(chunks)
            claim_next()
            if _check((await call.replies).statuses[position]):
                return
        await _store(self._large_reports, Report(attempt=attempt, result=result, chunks=chunks))

    async def append(self, append: Append) -> None:
        await _store(self._appends, append)

    async def until_quiet(self) -> None:
        """Waits until no claim or small report is under way."""
        while self._unanswered:
            await asyncio.wait(self._unanswered)

    def _open_call(self) -> _SharedCall:
        call = self._next_call = _SharedCall(self._send_shared)
        self._unanswered.add(call.replies)
        call.replies.add_done_callback(self._unanswered.discard)
        return call

    async def _send_shared(self, call: _SharedCall) -> _Replies:
        async with self._one_call_at_a_time:
            if self._next_call is call:
                self._next_call = None
            call.request.claim.bot_id, call.request.claim.task_version = self._bot_id, TASK_VERSION
            reply = await self._call("ReportAndClaim", call.request)
        return _Replies(reply.statuses[:], reply.claim.results[:], reply.claim.tasks[:])

    async def _send_appends(self, appends: list[Append]) -> list[Status]:
        reply = await self._call("AppendOutput", AppendOutputRequest(outputs=appends))
        return list(reply.statuses)

    async def _send_reports(self, reports: list[Report]) -> list[Status]:
        reply = await self._call("ReportResults", ReportResultsRequest(reports=reports))
        return list(reply.statuses)

    async def _call(self, name: str, request: object) -> Any:
        method: Callable[..., Awaitable[Any]] = getattr(self._stub, name)
        call = partial(method, request, metadata=self._metadata, timeout=_CALL_TIMEOUT_SECONDS)
        try:
            return await persist(name, call)
        except grpc.aio.AioRpcError as error:
            raise AttemptRefusedError(error.details()) from None


def _check(status: Status) -> bool:
    """Returns whether an item succeeded, or False if it failed for now. Raises a refusal."""
    if (code := status.code) and code not in _RETRIED_NUMBERS:
        raise AttemptRefusedError(status.message)
    return not code


async def _store(batcher: Batcher[Write, Status], write: Write) -> None:
    weight = max(write.ByteSize(), _MAX_BATCH_BYTES // _MAX_BATCH_ITEMS)
    backoff = Backoff("one item of a batch")
    while not _check(status := await batcher.submit(write, weight)):
        await backoff.wait(status.message)
