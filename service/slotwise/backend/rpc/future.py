"""Estimating when a task will start, without taking time from the bots."""

import asyncio

from slotwise.backend.leader.loop import Leader
from slotwise.backend.rpc import estimating
from slotwise.backend.rpc.children import answer_in_child
from slotwise.backend.rpc.estimating import EstimateQuestion
from slotwise.backend.state.pool import PoolState
from slotwise.scheduler.request.model import is_costly
from slotwise.v1.pools_pb2 import Explanation

MAX_RESERVATIONS = 20_000
"""The leader copies the scheduler's state itself, and this keeps that to a moment."""
MAX_WAITING = 8
_IN_PROCESS_SIZE = 100
"""Running so few jobs and hosts forward is quicker than starting a process."""
_IN_PROCESS_SECONDS = 0.25


def _none(why: str) -> Explanation:
    return Explanation(estimate_note=why)


class StartEstimator:
    """The source of estimates. It makes one at a time."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._waiting = 0

    async def estimate(self, leader: Leader, reservation_id: str) -> Explanation:
        if self._waiting >= MAX_WAITING:
            return _none("too many others are asking; try again shortly")
        self._waiting += 1
        try:
            async with asyncio.timeout(estimating.MAX_SECONDS), self._turn:
                question = await leader.ask(lambda state: _question(state, reservation_id))
                return question if isinstance(question, Explanation) else await _answer(question)
        except TimeoutError:
            return _none("working it out took too long")
        finally:
            self._waiting -= 1


def _question(state: PoolState, reservation_id: str) -> EstimateQuestion | Explanation:
    """What to ask, or the answer if there is nothing to ask."""
    if state.core.group_of(reservation_id) is None:
        return Explanation()
    if len(state.reservations) > MAX_RESERVATIONS:
        return _none(f"the pool has over {MAX_RESERVATIONS:,} tasks, too many to run forward")
    snapshot = state.core.snapshot()
    run_times = state.run_times.copy()
    return EstimateQuestion(snapshot, run_times, reservation_id, state.now_ms)


async def _answer(question: EstimateQuestion) -> Explanation:
    snapshot = question.snapshot
    size = len(snapshot.pending) + len(snapshot.running) + len(snapshot.hosts)
    if size <= _IN_PROCESS_SIZE and not any(is_costly(job.shape) for job in snapshot.pending):
        return await asyncio.to_thread(estimating.answer, question, _IN_PROCESS_SECONDS)
    reply = await answer_in_child(estimating.__name__, question)
    return reply or _none("working it out failed; see the backend's log")
