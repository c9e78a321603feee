"""Storing a bot's output or results, even late ones, and serving the claims that they bring."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import grpc

from slotwise.blobs.content import NOT_STAGED, StagedOutput
from slotwise.server.errors import RefusedError
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.transitions.claimer import Claim, Claimed, Claimer
from slotwise.tasks.transitions.commits import TransitionRunner
from slotwise.tasks.transitions.late import store_late
from slotwise.tasks.transitions.results import append_output, report_result
from slotwise.v1.attempts_pb2 import (
    AppendOutputRequest,
    ClaimTasksRequest,
    ReportAndClaimResponse,
    ReportResultsRequest,
)

Report = ReportResultsRequest.Report
Write = AppendOutputRequest.Output | Report
_Item = tuple[Write | Claim, StagedOutput | RefusedError]

_TOO_LATE = grpc.StatusCode.FAILED_PRECONDITION


class Reporter:
    def __init__(self, store: TaskStore, transitions: TransitionRunner, claimer: Claimer) -> None:
        self._store = store
        self._transitions = transitions
        self._claimer = claimer

    async def store_and_claim(
        self,
        writes: Sequence[Write],
        claims: ClaimTasksRequest,
        key_of: Callable[[Write | Claim], int],
        size_bytes: int,
    ) -> ReportAndClaimResponse:
        """Stores each write and then serves each claim, in one transaction."""
        staged = await self._store.blobs.stage_output([one.chunks for one in writes])
        claim_one = await self._claimer.transition_for(claims, key_of)

        def apply(change: Change, key: int, item: _Item) -> Claimed | None:
            one, places = item
            if isinstance(one, Claim):
                return claim_one(change, key, one)
            _store_in_time(change, key, one, places)
            return None

        items: list[_Item] = list(zip(writes, staged, strict=True))
        items += [(one, NOT_STAGED) for one in claims.claims]
        outcomes: list[Any] = await self._transitions.run_each(
            items, lambda item: key_of(item[0]), apply, size_bytes
        )
        reply = ReportAndClaimResponse()
        add_status = reply.statuses.add
        for one, places, refusal in zip(writes, staged, outcomes, strict=False):
            status = add_status()
            if refusal and not await self._store_as_late(one, places, key_of, refusal):
                status.CopyFrom(refusal.status())
        await self._claimer.fill_reply(reply.claim, outcomes[len(writes) :])
        return reply

    async def _store_as_late(
        self,
        one: Write,
        places: StagedOutput | RefusedError,
        key_of: Callable[[Write], int],
        refusal: RefusedError,
    ) -> bool:
        """Stores a write whose attempt is over, if it allows that. Returns whether it did."""
        if refusal.code == _TOO_LATE and one.attempt.even_if_late:
            assert not isinstance(places, RefusedError)
            key, token = key_of(one), one.attempt.attempt_token
            result = one.result if isinstance(one, Report) else None
            with suppress(RefusedError):
                await store_late(self._store, key, token, one.chunks, result, places)
                return True
        return False


def _store_in_time(
    change: Change, key: int, one: Write, staged: StagedOutput | RefusedError
) -> None:
    if isinstance(staged, RefusedError):
        raise staged
    if isinstance(one, Report):
        report_result(change, key, one.attempt.attempt_token, one.result, one.chunks, staged)
    else:
        append_output(change, key, one.attempt.attempt_token, one.chunks, one.scratch_dir, staged)
