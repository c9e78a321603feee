"""Storing a bot's batch of output or results, even those that come late."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import grpc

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
        outcomes = await self._transitions.run_each(writes, key_of, _store_in_time, size_bytes)
        for position, (one, refusal) in enumerate(zip(writes, outcomes, strict=True)):
            if refusal and refusal.code == _TOO_LATE and one.attempt.even_if_late:
                key, token = key_of(one), one.attempt.attempt_token
                result = one.result if isinstance(one, ReportResultsRequest.Report) else None
                with suppress(RefusedError):
                    await store_late(self._store, key, token, one.chunks, result)
                    outcomes[position] = None
        return outcomes


def _store_in_time(change: Change, key: int, one: Write) -> None:
    if isinstance(one, ReportResultsRequest.Report):
        report_result(change, key, one.attempt.attempt_token, one.result, one.chunks)
    else:
        append_output(change, key, one.attempt.attempt_token, one.chunks, one.scratch_dir)
