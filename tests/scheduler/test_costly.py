"""Costly requests share a short time in each cycle."""

import itertools

from slotwise.farmfile.load import load_farm
from slotwise.scheduler.core import Core
from slotwise.scheduler.events import Host, HostSet, Job, JobAdded, JobEnded, Shape


def costly(number, condition):
    terms = " && ".join(f"hname!=h{number}x{other}" for other in range(50))
    return Job(f"costly{number}", Shape(f"select[{terms} && {condition}]"), sequence=number)


def core_of(jobs, farm="", *, live=True, step=0.1):
    """Each look at its stopwatch finds `step` seconds gone, so a cycle affords one costly try."""
    core = Core(load_farm(farm), stopwatch=itertools.count(0, step).__next__ if live else None)
    core.apply(HostSet(Host("a", {"slots": 8})), 0)
    for job in jobs:
        core.apply(JobAdded(job), 0)
    return core


def cycles(core):
    results = [core.cycle(0)]
    while results[-1].more:
        assert len(results) < 50
        results.append(core.cycle(0))
    return results


def started(results):
    return [[start.job.id for start in result.starts] for result in results]


LIGHT = Job("light", Shape(), sequence=99)


def test_a_plain_job_starts_in_the_first_cycle_and_costly_ones_follow_in_order():
    results = cycles(core_of([*(costly(n, "slots>0") for n in range(3)), LIGHT]))
    assert started(results) == [["costly0", "light"], ["costly1"], ["costly2"]]


def test_costly_jobs_that_fail_in_every_cycle_starve_no_other_and_come_to_rest():
    core = core_of([*(costly(n, "slots==3") for n in range(4)), costly(4, "slots>0")])
    assert list(itertools.chain(*started(cycles(core)))) == ["costly4"]
    assert all(core.reason_of(f"costly{n}") for n in range(4))


def test_a_strict_queue_keeps_its_order():
    jobs = [costly(0, "slots>0"), costly(1, "slots>0"), LIGHT]
    results = cycles(core_of(jobs, "queues: {default: {strategy: strict}}"))
    assert started(results) == [["costly0"], ["costly1", "light"]]


def test_a_replay_passes_over_the_same_jobs():
    jobs = [*(costly(n, "slots>0") for n in range(3)), LIGHT]
    live, replay = cycles(core_of(jobs)), core_of(jobs, live=False)
    assert started([replay.cycle(0, cuts=one.cuts) for one in live]) == started(live)


def test_a_costly_select_follows_the_free_amounts():
    core = core_of([costly(0, "slots>6")], live=False)
    shape = costly(0, "slots>6").shape
    for name in ("second", "third"):
        core.apply(JobAdded(Job(name, shape, sequence=1)), 0)
    assert started(cycles(core)) == [["costly0", "second"]]
    core.apply(JobEnded("second"), 0)
    assert started(cycles(core)) == [["third"]]


def test_after_a_very_long_try_plain_jobs_have_the_scheduler_to_themselves_for_as_long():
    core = core_of([costly(n, "slots>0") for n in range(2)], step=1)
    assert started(cycles(core)) == [["costly0"]]
    core.apply(JobAdded(LIGHT), 1000)
    assert started([core.cycle(1000)]) == [["light"]]
    assert core.next_wake_ms() == 2000
    assert started([core.cycle(2000)]) == [["costly1"]]
    assert core.next_wake_ms() is None
