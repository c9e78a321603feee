"""The Attempts service, which bots call."""

from collections.abc import Sequence
from functools import partial

from slotwise.common.errors import InputError
from slotwise.common.files import MAX_TASK_FILES
from slotwise.common.launchers import ADDRESS
from slotwise.request.model import MAX_SLOTS
from slotwise.server.checks import check_batch, check_duration
from slotwise.server.errors import invalid, reading
from slotwise.server.rpc import Call, allow
from slotwise.server.tokens import Role
from slotwise.tasks.checks import check_range, check_text
from slotwise.tasks.queries.finder import key_of
from slotwise.tasks.queries.output import MAX_CHUNK_BYTES, SEQUENCES
from slotwise.tasks.transitions.claimer import Claim
from slotwise.tasks.transitions.reporter import Report, Reporter, Write
from slotwise.v1.attempts_pb2 import (
    AppendOutputRequest,
    AttemptsResponse,
    ClaimTasksRequest,
    ClaimTasksResponse,
    ReportAndClaimRequest,
    ReportAndClaimResponse,
    ReportResultsRequest,
)
from slotwise.v1.scheduling_pb2 import Allocation
from slotwise.v1.task_pb2 import Attempt, OutputChunk

_TOKEN_LENGTHS = range(16, 129)

_OUTCOMES = set(Attempt.State.values()) - {Attempt.STATE_UNSPECIFIED, Attempt.RUNNING}
_STREAMS = (OutputChunk.STDOUT, OutputChunk.STDERR)


class AttemptsService:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter

    @allow(Role.BOT)
    async def claim_tasks(self, request: ClaimTasksRequest, call: Call) -> ClaimTasksResponse:
        _check_claims(request)
        return (await self._serve((), request, 0)).claim

    @allow(Role.BOT)
    async def append_output(self, request: AppendOutputRequest, call: Call) -> AttemptsResponse:
        check_batch("outputs", request.outputs)
        reply = await self._serve(request.outputs, ClaimTasksRequest(), request.ByteSize())
        return AttemptsResponse(statuses=reply.statuses)

    @allow(Role.BOT)
    async def report_results(self, request: ReportResultsRequest, call: Call) -> AttemptsResponse:
        check_batch("reports", request.reports)
        reply = await self._serve(request.reports, ClaimTasksRequest(), request.ByteSize())
        return AttemptsResponse(statuses=reply.statuses)

    @allow(Role.BOT)
    async def report_and_claim(
        self, request: ReportAndClaimRequest, call: Call
    ) -> ReportAndClaimResponse:
        check_batch("reports", request.reports)
        _check_claims(request.claim, "claim.")
        return await self._serve(request.reports, request.claim, request.ByteSize())

    async def _serve(
        self, writes: Sequence[Write], claims: ClaimTasksRequest, size_bytes: int
    ) -> ReportAndClaimResponse:
        key_of = partial(_key_of, set())
        return await self._reporter.store_and_claim(list(writes), claims, key_of, size_bytes)


def _check_claims(request: ClaimTasksRequest, path: str = "") -> None:
    check_batch(f"{path}claims", request.claims)
    with reading(f"{path}bot_id"):
        check_text(request.bot_id)


def _key_of(good_allocations: set[bytes], one: Write | Claim) -> int:
    """Checks one item of a call. Most of its claims have one allocation, which is checked once."""
    if not isinstance(one, Claim):
        return _key_of_write(one)
    if len(one.attempt_token) not in _TOKEN_LENGTHS:
        raise invalid("attempt_token", "it must be 16 to 128 random characters")
    if one.address and not ADDRESS.fullmatch(one.address):
        raise invalid("address", "it must be a host's name or an IP address")
    allocation = one.placement.allocation
    if (encoded := allocation.SerializeToString()) not in good_allocations:
        _check_allocation(allocation)
        good_allocations.add(encoded)
    return key_of(one.payload.task_id, "payload.task_id")


def _check_allocation(allocation: Allocation) -> None:
    slots = 0
    with reading("placement.allocation.hosts"):
        for host in allocation.hosts:
            check_text(host.host)
            if not all(0 <= amount < 2**63 for amount in host.exact_resources.values()):
                raise InputError("an exact amount must be a number from 0")
            slots += host.resources.get("slots", 0)
        check_range(slots, MAX_SLOTS)
    with reading("placement.allocation.shared"):
        for name in allocation.shared:
            check_text(name)


def _key_of_write(one: Write) -> int:
    if isinstance(one, Report):
        _check_result(one.result)
    if chunks := one.chunks:
        for chunk in chunks:
            is_placed = chunk.stream in _STREAMS and chunk.sequence in SEQUENCES
            if not is_placed or len(chunk.data) > MAX_CHUNK_BYTES:
                raise invalid("chunks", "each needs a stream, a sequence from 0, and at most 1 MiB")
    return key_of(one.attempt.task_id, "attempt.task_id")


def _check_result(result: Attempt) -> None:
    if result.state not in _OUTCOMES:
        raise invalid("result.state", "it must say how the attempt ended")
    if len(result.collected) > MAX_TASK_FILES:
        raise invalid("result.collected", f"the limit is {MAX_TASK_FILES:,} files")
    for field, duration in (("cpu_time", result.cpu_time), ("run_time", result.run_time)):
        if duration.seconds or not 0 <= duration.nanos < 10**9:
            check_duration(duration, f"result.{field}")
