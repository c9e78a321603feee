import pytest

from slotwise.common.errors import InputError
from slotwise.farmfile.load import load_farm
from slotwise.recording import frames
from slotwise.recording.history import trace_at, wait_timeline
from slotwise.recording.recorder import Recorder
from slotwise.scheduler.core import Core
from slotwise.scheduler.events import Host, HostSet, Job, JobAdded, JobEnded, Shape
from tests.support.simulation import SCENARIOS, recorded

MINUTE = 60_000


def everything(job):
    return True


@pytest.fixture(scope="module")
def chunks():
    """`mine` waits 40 minutes for a licence, across a restart, and then 3 for memory."""
    chunks = []

    def at(minute, *events):
        for event in events:
            recorder.apply(event, minute * MINUTE)
        recorder.cycle(minute * MINUTE)
        chunks.extend(recorder.take())

    def add(name, request, user="ann", priority=100, minute=0):
        shape = Shape(request, user=user)
        return JobAdded(Job(f"job-{name}", shape, name, priority, minute * MINUTE))

    farm = load_farm("resources: {vcs: {shared: 2}}\nqueues: {default: {strategy: best_effort}}")
    recorder = Recorder(Core(farm), 0, segment_steps=1)
    at(0, HostSet(Host("h", {"slots": 8, "mem": 100})))
    at(1, add("a", "rusage[vcs=1]"), add("secret", "rusage[vcs=1]", user="bo"))
    at(10, add("mine", "rusage[vcs=1:mem=60]", minute=10))
    recorder = Recorder(Core.restore(recorder.core.snapshot()), 20 * MINUTE, segment_steps=1)
    at(20)
    at(50, JobEnded("job-a"), add("hog", "rusage[mem=90]", priority=1))
    at(53, JobEnded("job-hog"))
    at(70, JobEnded("job-mine"))
    return chunks


def joined(chunks):
    return b"".join(chunk.data for chunk in chunks)


def outline(timeline):
    return [
        (span.start_ms // MINUTE, span.end_ms // MINUTE, span.reason, sorted(span.holders))
        for span in timeline.spans
    ]


def test_a_wait_that_is_over_is_told_as_a_timeline(chunks):
    timeline = wait_timeline(joined(chunks), "mine", everything, now_ms=99 * MINUTE)
    assert outline(timeline) == [
        (10, 50, "SHARED_RESOURCE", ["a", "secret"]),
        (50, 53, "HOST_RESOURCES", ["hog"]),
    ]
    assert "vcs" in timeline.longest.message
    assert timeline.notes == []


def test_a_wait_that_goes_on_lasts_until_now_and_hides_others_tasks(chunks):
    stored = joined(chunk for chunk in chunks if chunk.time_ms <= 20 * MINUTE)
    timeline = wait_timeline(
        stored, "mine", lambda job: job.shape.user == "ann", now_ms=30 * MINUTE
    )
    assert outline(timeline) == [(10, 30, "SHARED_RESOURCE", ["a"])]


def test_what_is_not_recorded_or_not_replayed_is_said(chunks):
    late = joined(chunk for chunk in chunks if chunk.time_ms >= 20 * MINUTE)
    assert "no longer recorded" in wait_timeline(late, "mine", everything).notes[0]
    assert "does not hold" in wait_timeline(late, "other", everything).notes[0]
    assert "too long" in wait_timeline(joined(chunks), "mine", everything, max_seconds=-1).notes[0]
    assert wait_timeline(joined(chunks), "a", everything).spans == []


def test_the_trace_of_a_moment_is_that_of_the_cycle_before_it(chunks):
    assert "pending on SHARED_RESOURCE" in trace_at(joined(chunks), "mine", 49 * MINUTE, everything)
    assert "pending on HOST_RESOURCES" in trace_at(joined(chunks), "mine", 50 * MINUTE, everything)
    assert "started on {h: 1}" in trace_at(joined(chunks), "mine", 53 * MINUTE, everything)
    assert "at 1970-01-01 00:20:00.000+00:00" in trace_at(
        joined(chunks), "mine", 49 * MINUTE, everything
    )
    for minute in (5, 80):
        with pytest.raises(InputError, match="was not waiting"):
            trace_at(joined(chunks), "mine", minute * MINUTE, everything)


def test_a_trace_does_not_name_victims_that_the_caller_may_not_see():
    data = recorded((SCENARIOS / "reclaim.yaml").read_text())
    stored = data.removeprefix(frames.header("")).removesuffix(frames.end_mark())
    assert "victim bulk[" in trace_at(stored, "mine", 10_000, everything)
    trace = trace_at(stored, "mine", 10_000, lambda job: job.shape.queue == "b")
    assert "victim (hidden): evicted" in trace
    assert "bulk" not in trace


def test_a_wait_for_a_licence_does_not_blame_those_who_use_up_a_limit_meanwhile():
    farm = load_farm("resources: {vcs: {shared: 1}}\nlimits: {all: {max: {slots: 2}}}")
    recorder = Recorder(Core(farm), 0)
    recorder.apply(HostSet(Host("h", {"slots": 8})), 0)
    for sequence, (name, request) in enumerate(
        [("holder", "rusage[vcs=1]"), ("mine", "rusage[vcs=1]"), ("other", "")]
    ):
        recorder.apply(JobAdded(Job(name, Shape(request), name, sequence=sequence)), 0)
    recorder.cycle(0)
    timeline = wait_timeline(joined(recorder.take()), "mine", everything, now_ms=MINUTE)
    assert outline(timeline) == [(0, 1, "SHARED_RESOURCE", ["holder"])]


def test_a_new_cause_under_the_same_reason_begins_a_new_span():
    recorder = Recorder(Core(load_farm("queues: {default: {}}")), 0)
    recorder.apply(HostSet(Host("h", {"slots": 1}, accepting=False)), 0)
    for sequence, name in enumerate(["first", "mine"]):
        recorder.apply(JobAdded(Job(name, Shape(), name, sequence=sequence)), 0)
    recorder.cycle(0)
    recorder.apply(HostSet(Host("h", {"slots": 1})), MINUTE)
    recorder.cycle(MINUTE)
    timeline = wait_timeline(joined(recorder.take()), "mine", everything, now_ms=9 * MINUTE)
    assert outline(timeline) == [(0, 1, "HOST_RESOURCES", []), (1, 9, "HOST_RESOURCES", ["first"])]
    assert "not accepting" in timeline.spans[0].message
    assert timeline.longest.message.startswith("slots: needs 1")
