"""The Attempts service, called for one task at a time and sent in batches."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import grpc
from google.rpc.status_pb2 import Status

from slotwise.bot.retries import RETRIED_CODES, Backoff, persist
from slotwise.bot.settings import BotSettings
from slotwise.common.batching import Batcher
from slotwise.common.channels import bearer
from slotwise.common.task_versions import TASK_VERSION
from slotwise.v1.attempts_pb2 import (
    AppendOutputRequest,
    ClaimTasksRequest,
    ClaimTasksResponse,
    ReportResultsRequest,
)
from slotwise.v1.attempts_pb2_grpc import AttemptsStub
from slotwise.v1.task_pb2 import Task

Item = TypeVar("Item")
Reply = TypeVar("Reply")

Claim = ClaimTasksRequest.Claim
Grant = ClaimTasksResponse.Result
Append = AppendOutputRequest.Output
Report = ReportResultsRequest.Report

_MAX_BATCH_ITEMS = 1000
_MAX_BATCH_BYTES = 8 * 2**20
_MIN_ITEM_BYTES = _MAX_BATCH_BYTES // _MAX_BATCH_ITEMS
_CALL_TIMEOUT_SECONDS = 60
_RETRIED_NUMBERS = frozenset(code.value[0] for code in RETRIED_CODES)


class AttemptRefusedError(Exception):
    """The attempt is not this bot's to run, or to write for."""


class _TryAgainError(Exception):
    """One item of a batch failed for now."""


class AttemptsClient:
    """Each method waits out any outage, and raises nothing but `AttemptRefusedError`."""

    def __init__(self, channel: grpc.aio.Channel, settings: BotSettings) -> None:
        self._stub = AttemptsStub(channel)
        self._bot_id = settings.name
        self._metadata = bearer(settings.token)
        self._claims = Batcher(self._send_claims, _MAX_BATCH_ITEMS)
        self._appends = Batcher(self._send_appends, _MAX_BATCH_BYTES)
        self._reports = Batcher(self._send_reports, _MAX_BATCH_BYTES)

    def claim(self, claim: Claim) -> Awaitable[tuple[Grant, Task] | None]:
        """Returns what was granted and the task, or None if the claim must be repeated."""
        return _submit(self._claims, claim, 1)

    def append(self, append: Append) -> Awaitable[None]:
        return _submit(self._appends, append, max(append.ByteSize(), _MIN_ITEM_BYTES))

    def report(self, report: Report) -> Awaitable[None]:
        return _submit(self._reports, report, max(report.ByteSize(), _MIN_ITEM_BYTES))

    async def _send_claims(
        self, claims: list[Claim]
    ) -> list[tuple[Grant, Task] | Exception | None]:
        request = ClaimTasksRequest(bot_id=self._bot_id, claims=claims, task_version=TASK_VERSION)
        reply = await self._call("ClaimTasks", request)
        tasks = list(reply.tasks)
        return [
            (result, tasks[result.task_index]) if result.attempt else _failure(result.status)
            for result in reply.results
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


async def _submit(batcher: Batcher[Item, Reply], item: Item, weight: int) -> Reply:
    backoff = None
    while True:
        try:
            return await batcher.submit(item, weight)
        except _TryAgainError as error:
            backoff = backoff or Backoff("one item of a batch")
            await backoff.wait(str(error))
