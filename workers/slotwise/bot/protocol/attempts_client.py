"""The Attempts service, called for one task at a time and sent in batches."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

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
    ClaimTasksRequest,
    ClaimTasksResponse,
    ReportAndClaimRequest,
    ReportResultsRequest,
)
from slotwise.v1.attempts_pb2_grpc import AttemptsStub
from slotwise.v1.task_pb2 import Task

Claim = ClaimTasksRequest.Claim
Grant = tuple[ClaimTasksResponse.Result, Task]
Append = AppendOutputRequest.Output
Report = ReportResultsRequest.Report

_MAX_BATCH_ITEMS = 2000
_MAX_BATCH_BYTES = 8 * 2**20
# The API sends more output than this to its object store first, and no claim should wait for that.
_SMALL_BYTES = 4096
_CALL_TIMEOUT_SECONDS = 60
_RETRIED_NUMBERS = frozenset(code.value[0] for code in RETRIED_CODES)


class AttemptRefusedError(Exception):
    """The attempt is not this bot's to run, or to write for."""


class _TryAgainError(Exception):
    """One item of a batch failed for now."""


class AttemptsClient:
    """Each method waits out any outage, and raises nothing but `AttemptRefusedError`."""

    def __init__(self, channel: grpc.aio.Channel, settings: BotSettings) -> None:
        self._stub = AttemptsStub(streamed(channel))
        self._bot_id = settings.name
        self._metadata = bearer(settings.token)
        self._claims_and_reports = Batcher(self._send_claims_and_reports, _MAX_BATCH_ITEMS)
        self._large_reports = Batcher(self._send_reports, _MAX_BATCH_BYTES)
        self._appends = Batcher(self._send_appends, _MAX_BATCH_BYTES)

    def claim(self, claim: Claim) -> asyncio.Future[Grant | None]:
        """Puts the claim in the next call. An answer of None means that it must be repeated."""
        return self._claims_and_reports.submit(claim)

    def append(self, append: Append) -> Awaitable[None]:
        return _submit(self._appends, append, max(append.ByteSize(), _SMALL_BYTES))

    def report(self, report: Report, claim_next: Callable[[], None]) -> Awaitable[None]:
        """Sends a result. If it is small, a claim that `claim_next` makes goes in the same call."""
        if (size_bytes := report.ByteSize()) > _SMALL_BYTES:
            return _submit(self._large_reports, report, size_bytes)
        answer = _submit(self._claims_and_reports, report, 1)
        claim_next()
        return answer

    async def _send_claims_and_reports(
        self, items: list[Claim | Report]
    ) -> list[Grant | Exception | None]:
        request = ReportAndClaimRequest()
        request.reports.extend([one for one in items if isinstance(one, Report)])
        request.claim.claims.extend([one for one in items if isinstance(one, Claim)])
        request.claim.bot_id, request.claim.task_version = self._bot_id, TASK_VERSION
        reply = await self._call("ReportAndClaim", request)
        tasks = reply.claim.tasks[:]
        statuses, results = iter(reply.statuses[:]), iter(reply.claim.results[:])
        return [
            _answer(next(results), tasks) if isinstance(one, Claim) else _failure(next(statuses))
            for one in items
        ]

    async def _send_appends(self, appends: list[Append]) -> Sequence[Exception | None]:
        reply = await self._call("AppendOutput", AppendOutputRequest(outputs=appends))
        return [_failure(status) for status in reply.statuses]

    async def _send_reports(self, reports: list[Report]) -> Sequence[Exception | None]:
        reply = await self._call("ReportResults", ReportResultsRequest(reports=reports))
        return [_failure(status) for status in reply.statuses]

    async def _call(self, name: str, request: object) -> Any:
        method: Callable[..., Awaitable[Any]] = getattr(self._stub, name)
        call = partial(method, request, metadata=self._metadata, timeout=_CALL_TIMEOUT_SECONDS)
        try:
            return await persist(name, call)
        except grpc.aio.AioRpcError as error:
            raise AttemptRefusedError(error.details()) from None


def _failure(status: Status) -> Exception | None:
    if not status.code:
        return None
    return (_TryAgainError if status.code in _RETRIED_NUMBERS else AttemptRefusedError)(
        status.message
    )


def _answer(result: ClaimTasksResponse.Result, tasks: list[Task]) -> Grant | Exception | None:
    if result.attempt:
        return result, tasks[result.task_index]
    return None if result.status.code in _RETRIED_NUMBERS else _failure(result.status)


def _submit(batcher: Batcher[Any, Any], item: Append | Report, weight: int) -> Awaitable[None]:
    """Puts the item in the next call at once, and in a later one each time that it fails."""
    return _until_stored(batcher.submit(item, weight), batcher, item, weight)


async def _until_stored(
    answer: Awaitable[None], batcher: Batcher[Any, Any], item: Append | Report, weight: int
) -> None:
    backoff = None
    while True:
        try:
            return await answer
        except _TryAgainError as error:
            backoff = backoff or Backoff("one item of a batch")
            await backoff.wait(str(error))
            answer = batcher.submit(item, weight)
