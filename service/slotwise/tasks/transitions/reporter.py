"""Storing a bot's batch of output or results, even those that come late."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import grpc

from slotwise.blobs.content import StagedOutput
from slotwise.server.errors import RefusedError
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.transitions.commits import TransitionRunner
from slotwise.tasks.transitions.late import store_late
from slotwise.tasks.transitions.results import append_output, report_result
from slotwise.v1.attempts_pb2 import AppendOutputRequest, ReportResultsRequest

Write = AppendOutputRequest.Output | ReportResultsRequest.Report

_TOO_LATE = grpc.StatusCode.FAILED_PRECONDITION


class Reporter:
    def __init__(self, store: TaskStore, transitions: TransitionRunner) -> None:
        self._store = store
        self._transitions = transitions

    async def store(
        self, writes: Sequence[Write], key_of: Callable[[Write], int], size_bytes: int
    ) -> list[RefusedError | None]:
        """Stores each write. One whose attempt is over is stored as late, if it allows that."""
        staged = await self._store.blobs.stage_output([one.chunks for one in writes])
        items = list(zip(writes, staged, strict=True))
        outcomes = await self._transitions.run_each(
            items, lambda item: key_of(item[0]), _store_in_time, size_bytes
        )
        for position, ((one, places), refusal) in enumerate(zip(items, outcomes, strict=True)):
            if refusal and refusal.code == _TOO_LATE and one.attempt.even_if_late:
                assert not isinstance(places, RefusedError)
                key, token = key_of(one), one.attempt.attempt_token
                result = one.result if isinstance(one, ReportResultsRequest.Report) else None
                with suppress(RefusedError):
                    await store_late(self._store, key, token, one.chunks, result, places)
                    outcomes[position] = None
        return outcomes


def _store_in_time(
    change: Change, key: int, item: tuple[Write, StagedOutput | RefusedError]
) -> None:
    one, staged = item
    if isinstance(staged, RefusedError):
        raise staged
    if isinstance(one, ReportResultsRequest.Report):
        report_result(change, key, one.attempt.attempt_token, one.result, one.chunks, staged)
    else:
        append_output(change, key, one.attempt.attempt_token, one.chunks, one.scratch_dir, staged)
