"""Sending tasks in batches, each under a request id that makes it safe to send again."""

import asyncio
import os
from collections.abc import Iterable, Iterator, Sequence

from slotwise.client.calls import Calls
from slotwise.client.errors import SlotwiseError, from_status
from slotwise.client.retries import CallBackoff, is_transient
from slotwise.v1.tasks_pb2 import BatchEnqueueTasksRequest, EnqueueTaskRequest

MAX_BATCH_TASKS = 10_000
MAX_BATCH_BYTES = 16 * 2**20


def new_request_id() -> str:
    return os.urandom(16).hex()


def weight(request: EnqueueTaskRequest) -> int:
    """The room that a request takes in a batch. The floor keeps batches to `MAX_BATCH_TASKS`."""
    return max(request.ByteSize(), MAX_BATCH_BYTES // MAX_BATCH_TASKS + 1)


def in_batches(requests: Iterable[EnqueueTaskRequest]) -> Iterator[list[EnqueueTaskRequest]]:
    batch: list[EnqueueTaskRequest] = []
    room = MAX_BATCH_BYTES
    for request in requests:
        size = weight(request)
        if batch and size > room:
            yield batch
            batch, room = [], MAX_BATCH_BYTES
        batch.append(request)
        room -= size
    if batch:
        yield batch


async def send_batch(
    calls: Calls, requests: Sequence[EnqueueTaskRequest], *, atomic: bool = False
) -> list[str | SlotwiseError]:
    """An id or an error for each request. Items that fail for a passing reason are sent again."""
    results: list[str | SlotwiseError] = [""] * len(requests)
    unsent: Sequence[int] = range(len(requests))
    backoff = CallBackoff(calls.policy)
    try:
        while unsent:
            batch = BatchEnqueueTasksRequest(
                requests=[requests[position] for position in unsent], atomic=atomic
            )
            reply = await calls.unary(calls.for_submit().BatchEnqueueTasks, batch)
            again = {}
            for position, result in zip(unsent, reply.results, strict=True):
                results[position] = outcome = result.id or from_status(result.status)
                if isinstance(outcome, SlotwiseError) and is_transient(outcome):
                    again[position] = outcome
            if unsent := list(again):
                await asyncio.sleep(backoff.delay_after(again[unsent[0]]))
    except SlotwiseError as error:
        for position in unsent:
            results[position] = error
    return results
