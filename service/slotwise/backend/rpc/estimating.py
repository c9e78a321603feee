"""Estimating one start. As a program, it reads the pickled question on stdin."""

import pickle
import signal
import sys
import time
from typing import NamedTuple

from slotwise.scheduler.estimate.forward import estimate_start
from slotwise.scheduler.estimate.run_times import RunTimes
from slotwise.scheduler.events import Snapshot
from slotwise.v1.pools_pb2 import Explanation

MAX_SECONDS = 6
"""The longest that a caller waits for an estimate."""
_LAST_MS = 253_402_300_799_000
"""Where a `Timestamp` ends."""


class EstimateQuestion(NamedTuple):
    snapshot: Snapshot
    run_times: RunTimes
    job_id: str
    now_ms: int


def answer(question: EstimateQuestion, cpu_seconds: float) -> Explanation:
    until = time.thread_time() + cpu_seconds
    start_ms, note = estimate_start(*question, lambda: time.thread_time() > until)
    reply = Explanation(estimate_note=note)
    if start_ms is not None:
        reply.estimated_start_time.FromMilliseconds(min(start_ms, _LAST_MS))
    return reply


if __name__ == "__main__":
    # The alarm ends this process even if its parent has died.
    signal.alarm(MAX_SECONDS)
    reply = answer(EstimateQuestion(*pickle.load(sys.stdin.buffer)), MAX_SECONDS / 3)
    sys.stdout.buffer.write(reply.SerializeToString())
