"""Explaining a wait from the recording, without taking time from the bots."""

import asyncio

from slotwise.backend.model.wire import milliseconds
from slotwise.backend.rpc import replaying
from slotwise.backend.rpc.children import answer_in_child
from slotwise.backend.rpc.replaying import ReplayQuestion
from slotwise.backend.store.archive import Archive
from slotwise.server.tokens import Caller
from slotwise.v1 import pools_pb2

MAX_REPLAYED_BYTES = 32 * 2**20
MAX_WAITING = 8
_IN_PROCESS_BYTES = 32 * 1024
"""Replaying this little is quicker than starting a process."""


def _note(text: str) -> pools_pb2.Explanation:
    return pools_pb2.Explanation(notes=[text])


class WaitReplayer:
    """The explainer of past waits. It replays the recording for one caller at a time."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._turn = asyncio.Lock()
        self._waiting = 0

    async def explain(
        self, request: pools_pb2.ExplainWaitRequest, caller: Caller, now_ms: int, seconds: float
    ) -> pools_pb2.Explanation:
        if self._waiting >= MAX_WAITING:
            return _note("too many others are asking about the past; try again shortly")
        start_ms = milliseconds(request.start_time)
        end_ms = milliseconds(request.end_time) if request.HasField("end_time") else now_ms
        question = ReplayQuestion(
            b"", request.task_id, caller.namespaces, seconds / 2, end_ms, None
        )
        self._waiting += 1
        try:
            async with asyncio.timeout(seconds), self._turn:
                reply = await self._ask(question, start_ms, end_ms)
                if request.HasField("trace_time"):
                    at_ms = milliseconds(request.trace_time)
                    reply.MergeFrom(
                        await self._ask(question._replace(trace_ms=at_ms), at_ms, at_ms)
                    )
                return reply
        except TimeoutError:
            return _note("replaying the past took too long; use `slotwise record` and `replay`")
        finally:
            self._waiting -= 1

    async def _ask(
        self, question: ReplayQuestion, start_ms: int, end_ms: int
    ) -> pools_pb2.Explanation:
        position = await self._archive.segment_before(start_ms)
        if position is None:
            return _note("nothing is recorded")
        stored, whole = bytearray(), True
        async for page in self._archive.read(position, end_ms):
            if len(stored) + len(page) > MAX_REPLAYED_BYTES:
                whole = False
                break
            stored += page
        if not whole and (question.trace_ms is not None or not stored):
            return _note("the pool was too big then to replay here; use `slotwise record`")
        question = question._replace(stored=bytes(stored), now_ms=question.now_ms if whole else 0)
        if len(stored) <= _IN_PROCESS_BYTES:
            reply = await asyncio.to_thread(replaying.answer, question)
        else:
            answered = await answer_in_child(replaying.__name__, question)
            reply = answered or _note("replaying the past failed; see the backend's log")
        if not whole:
            reply.notes.append("only the start of the wait was read; `slotwise record` has it all")
        return reply
