"""Answering a question from a recording. As a program, it reads the pickled question on stdin."""

import pickle
import signal
import sys
from typing import NamedTuple

from slotwise.common.errors import InputError
from slotwise.recording.decode import Checkpoint
from slotwise.recording.history import trace_at, wait_timeline
from slotwise.recording.reader import Recording
from slotwise.scheduler.events import Job, JobAdded
from slotwise.v1 import pools_pb2

MAX_SECONDS = 20


class ReplayQuestion(NamedTuple):
    stored: bytes
    task: str
    namespaces: tuple[str, ...]
    """The namespaces that the caller is confined to, if any."""
    seconds: float
    """How long a timeline may take."""
    now_ms: int
    trace_ms: int | None
    """If set, the answer is the trace of this moment, and not the timeline."""

    def may_see(self, job: Job) -> bool:
        return not self.namespaces or job.shape.namespace in self.namespaces


def answer(question: ReplayQuestion) -> pools_pb2.Explanation:
    stored, task, _, seconds, now_ms, trace_ms = question
    try:
        if question.namespaces and not _is_in_view(question):
            return pools_pb2.Explanation(notes=["the recording does not hold this task's wait"])
        if trace_ms is not None:
            return pools_pb2.Explanation(trace=trace_at(stored, task, trace_ms, question.may_see))
        timeline = wait_timeline(stored, task, question.may_see, now_ms=now_ms, max_seconds=seconds)
    except InputError as error:
        return pools_pb2.Explanation(notes=[str(error)])
    reply = pools_pb2.Explanation(notes=timeline.notes)
    for span in timeline.spans:
        entry = reply.timeline.add(reason=span.reason, message=span.message, holders=span.holders)
        entry.start_time.FromMilliseconds(span.start_ms)
        entry.duration.FromMilliseconds(span.end_ms - span.start_ms)
    if longest := timeline.longest:
        reply.reason, reply.message = longest.reason, longest.message
    return reply


def _is_in_view(question: ReplayQuestion) -> bool:
    """Returns whether the caller may see the task. A hidden task looks like an unknown one."""
    for entry in Recording.from_chunks(question.stored).entries():
        if isinstance(entry, Checkpoint):
            jobs = list(entry.snapshot.pending)
        else:
            jobs = [event.job for _, event in entry.events if isinstance(event, JobAdded)]
        for job in jobs:
            if (job.task or job.id) == question.task:
                return question.may_see(job)
    return False


if __name__ == "__main__":
    # The alarm ends this process even if its parent has died.
    signal.alarm(MAX_SECONDS)
    reply = answer(ReplayQuestion(*pickle.load(sys.stdin.buffer)))
    sys.stdout.buffer.write(reply.SerializeToString())
