"""The Attempts service, which bots call."""

from collections.abc import Sequence
from contextlib import suppress

import grpc

from slotwise.api.tasks_service import statuses
from slotwise.common.files import MAX_TASK_FILES
from slotwise.request.model import MAX_SLOTS
from slotwise.server.checks import check_batch, check_duration
from slotwise.server.errors import RefusedError, invalid, reading
from slotwise.server.rpc import Call, allow
from slotwise.server.tokens import Role
from slotwise.tasks.checks import check_range, check_text
from slotwise.tasks.queries.finder import key_of
from slotwise.tasks.queries.output import MAX_CHUNK_BYTES, SEQUENCES
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.transitions.claimer import Claimer
from slotwise.tasks.transitions.commits import TransitionRunner
from slotwise.tasks.transitions.late import store_late
from slotwise.tasks.transitions.results import append_output, report_result
from slotwise.v1.attempts_pb2 import (
    AppendOutputRequest,
    AttemptsResponse,
    ClaimTasksRequest,
    ClaimTasksResponse,
    ReportResultsRequest,
)
from slotwise.v1.task_pb2 import Attempt, OutputChunk

_TOKEN_LENGTHS = range(16, 129)

_OUTCOMES = set(Attempt.State.values()) - {Attempt.STATE_UNSPECIFIED, Attempt.RUNNING}
_STREAMS = (OutputChunk.STDOUT, OutputChunk.STDERR)
_TOO_LATE = grpc.StatusCode.FAILED_PRECONDITION

_Write = AppendOutputRequest.Output | ReportResultsRequest.Report


class AttemptsService:
    def __init__(self, store: TaskStore, transitions: TransitionRunner, claimer: Claimer) -> None:
        self._store = store
        self._claimer = claimer
        self._transitions = transitions

    @allow(Role.BOT)
    async def claim_tasks(self, request: ClaimTasksRequest, call: Call) -> ClaimTasksResponse:
        check_batch("claims", request.claims)
        bot = request.bot_id
        with reading("bot_id"):
            check_text(bot)

        return await self._claimer.claim(request.claims, _key_of_claim, bot)

    @allow(Role.BOT)
    async def append_output(self, request: AppendOutputRequest, call: Call) -> AttemptsResponse:
        check_batch("outputs", request.outputs)

        def append(change: Change, key: int, one: AppendOutputRequest.Output) -> None:
            append_output(change, key, one.attempt.attempt_token, one.chunks, one.scratch_dir)

        outcomes = await self._transitions.run_each(
            request.outputs, _key_of_write, append, request.ByteSize()
        )
        return await self._reply_after_late(request.outputs, outcomes)

    @allow(Role.BOT)
    async def report_results(self, request: ReportResultsRequest, call: Call) -> AttemptsResponse:
        check_batch("reports", request.reports)

        def report(change: Change, key: int, one: ReportResultsRequest.Report) -> None:
            report_result(change, key, one.attempt.attempt_token, one.result, one.chunks)

        outcomes = await self._transitions.run_each(
            request.reports, _key_of_report, report, request.ByteSize()
        )
        return await self._reply_after_late(request.reports, outcomes)

    async def _reply_after_late(
        self, writes: Sequence[_Write], outcomes: list[RefusedError | None]
    ) -> AttemptsResponse:
        """Builds the reply, first storing as late each refused write that allows it."""
        for position, (one, refusal) in enumerate(zip(writes, outcomes, strict=True)):
            if refusal and refusal.code == _TOO_LATE and one.attempt.even_if_late:
                key, token = _key_of_write(one), one.attempt.attempt_token
                result = one.result if isinstance(one, ReportResultsRequest.Report) else None
                with suppress(RefusedError):
                    await store_late(self._store, key, token, one.chunks, result)
                    outcomes[position] = None
        return AttemptsResponse(statuses=statuses(outcomes))


def _key_of_claim(one: ClaimTasksRequest.Claim) -> int:
    if len(one.attempt_token) not in _TOKEN_LENGTHS:
        raise invalid("attempt_token", "it must be 16 to 128 random characters")
    hosts = one.placement.allocation.hosts
    with reading("placement.allocation.hosts"):
        for host in hosts:
            check_text(host.host)
        check_range(sum(host.resources.get("slots", 0) for host in hosts), MAX_SLOTS)
    return key_of(one.payload.task_id, "payload.task_id")


def _key_of_write(one: _Write) -> int:
    for chunk in one.chunks:
        is_placed = chunk.stream in _STREAMS and chunk.sequence in SEQUENCES
        if not is_placed or len(chunk.data) > MAX_CHUNK_BYTES:
            raise invalid("chunks", "each needs a stream, a sequence from 0, and at most 1 MiB")
    return key_of(one.attempt.task_id, "attempt.task_id")


def _key_of_report(one: ReportResultsRequest.Report) -> int:
    result = one.result
    if result.state not in _OUTCOMES:
        raise invalid("result.state", "it must say how the attempt ended")
    if len(result.collected) > MAX_TASK_FILES:
        raise invalid("result.collected", f"the limit is {MAX_TASK_FILES:,} files")
    for field, duration in (("cpu_time", result.cpu_time), ("run_time", result.run_time)):
        if duration.seconds or not 0 <= duration.nanos < 10**9:
            check_duration(duration, f"result.{field}")
    return _key_of_write(one)
