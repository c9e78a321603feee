"""Where pending tasks are kept, and what wakes them."""

from dataclasses import replace

import pytest

from slotwise.farmfile.model import Scheduler
from slotwise.scheduler import events
from slotwise.scheduler.actions.allocate import Allocator
from tests.scheduler.driver import Driver

BEST_EFFORT = "queues: {default: {strategy: best_effort}}\n"
TEAMS = """
namespaces:
  chip: {labels: {team: cad}, queues: {mine: cad}}
  web: {queues: {mine: cad}}
queues: {cad: {namespaces: team=cad}}
"""


@pytest.fixture
def tries(monkeypatch):
    """The id of each job that a cycle tries. A parked one is not tried."""
    tried, attempt = [], Allocator.attempt

    def spy(allocator, group):
        tried.append(group.head().id)
        return attempt(allocator, group)

    monkeypatch.setattr(Allocator, "attempt", spy)
    return tried


@pytest.fixture
def full(tries):
    """`running` fills the only host, and `parked` has failed a try."""
    farm = Driver(BEST_EFFORT, {"h": 2})
    farm.add("running", slots=2)
    farm.parked = farm.add("parked", slots=2)
    farm.cycle()
    tries.clear()
    return farm


def pending(farm, queue="default"):
    return next(view.pending for view in farm.core.queues(farm.now_ms) if view.name == queue)


def test_with_no_configuration_there_is_one_queue_and_no_quota():
    (queue,) = Driver().core.queues(0)
    assert (queue.name, queue.strategy, queue.order) == ("default", "backfill", "fifo")
    assert queue.quota == {}


def test_tasks_go_by_priority_and_then_by_the_time_they_were_queued():
    farm = Driver(hosts={"h": 9})
    farm.add("evicted lately", queued_at_ms=30)
    farm.add("lazy", priority=101, queued_at_ms=0)
    farm.add("other shape", slots=2, queued_at_ms=20)
    farm.add("oldest", queued_at_ms=10)
    farm.add("urgent", priority=99, queued_at_ms=40)
    expected = ["urgent", "oldest", "other shape", "evicted lately", "lazy"]
    assert [farm.explain(name).position for name in expected] == [1, 2, 3, 4, 5]
    assert farm.started() == expected


def test_a_second_push_replaces_the_stored_copy():
    farm = Driver(hosts={"h": 4})
    farm.add("job", slots=1)
    newer = farm.add("job", slots=3)
    assert farm.core.job("job").job is newer and pending(farm) == 1
    assert farm.starts() == {"job": {"h": 3}}


def test_an_empty_queue_gives_nothing_and_an_unknown_key_is_ignored():
    farm = Driver(hosts={"h": 4})
    farm.end("unknown")
    assert farm.started() == [] and farm.core.job("unknown") is None


def test_the_count_and_a_delete_reach_both_active_and_parked_tasks(full):
    full.add("active")
    full.add("backing off", backoffs=1, not_before_ms=5000)
    assert pending(full) == 3
    full.end("active", "parked", "backing off", "running")
    assert pending(full) == 0 and full.at(10).started() == []


def test_a_task_that_failed_is_parked_once_however_often_it_is_pushed(full, tries):
    for _ in range(3):
        full.apply(events.JobAdded(replace(full.parked)))
        full.cycle()
    assert tries == [] and pending(full) == 1


@pytest.mark.parametrize("change", [{"request": "order[mem]"}, {"queue": "b"}, {"min_slots": 1}])
def test_a_changed_request_queue_or_count_makes_a_parked_task_active(full, tries, change):
    full.configure("queues: {default: {strategy: best_effort}, b: {strategy: best_effort}}")
    full.cycle()
    tries.clear()
    full.apply(events.JobAdded(replace(full.parked, shape=replace(full.parked.shape, **change))))
    full.cycle()
    assert tries == ["parked"]


@pytest.mark.parametrize(
    "flush",
    [
        lambda farm: farm.end("running"),
        lambda farm: farm.host("new"),
        lambda farm: farm.host("h", slots=4),
    ],
    ids=["a task ends", "a host joins", "a host grows"],
)
def test_freed_room_wakes_a_parked_task(full, flush):
    flush(full)
    assert full.started() == ["parked"]


def test_a_new_configuration_wakes_a_task_and_its_next_failed_try_parks_it(full, tries):
    full.configure(BEST_EFFORT + "resources: {lic: {shared: 1}}")
    full.cycle()
    full.cycle()
    assert tries == ["parked"]


def test_room_freed_straight_after_a_failed_try_is_not_missed():
    farm = Driver(BEST_EFFORT, {"h": 1})
    farm.add_many("job", 50)
    for number in range(1, 51):
        assert farm.started() == [f"job{number}"]
        farm.end(f"job{number}")


def test_a_flush_does_not_try_every_parked_task_or_shape(full, tries):
    for user in range(200):
        full.add_many(f"u{user}-", 5, slots=2, user=str(user))
    full.cycle()
    tries.clear()
    full.end("running")
    assert full.started() == ["parked"]
    assert tries == ["parked"]


def test_a_backoff_parks_a_task_through_any_flush_until_it_runs_out():
    farm = Driver("queues: {default: {strategy: strict}}", {"h": 2})
    farm.add("gang", backoffs=1, not_before_ms=10_000)
    farm.add("other")
    assert farm.started() == ["other"]
    farm.end("other")
    farm.configure("")
    assert farm.at(9.999).started() == []
    assert farm.core.next_wake_ms() == 10_000
    assert farm.at(10).started() == ["gang"]


@pytest.mark.parametrize(("backoffs", "not_before_ms"), [(0, 0), (1, 5000)])
def test_a_requeued_task_is_active_at_once_unless_a_backoff_is_still_running(
    backoffs, not_before_ms
):
    assert Driver(hosts={"h": 1}).at(5).place(backoffs=backoffs, not_before_ms=not_before_ms)


def test_a_backoff_doubles_up_to_its_cap():
    settings = Scheduler(backoff_base=10, backoff_cap=60)
    assert [settings.backoff(count) for count in (1, 2, 3, 4, 10**6)] == [10, 20, 40, 60, 60]


def test_a_local_queue_maps_to_a_cluster_queue_that_admits_only_matching_namespaces():
    farm = Driver(TEAMS, {"h": 4})
    farm.add("mapped", namespace="chip", queue="mine")
    farm.add("same name", namespace="chip", queue="cad")
    farm.add("outsider", namespace="web", queue="mine")
    assert farm.started() == ["mapped", "same name"]
    assert farm.core.job("mapped").queue == "cad"
    farm.end("mapped")
    assert farm.started() == [] and farm.reason("outsider") == "NAMESPACE"
    farm.configure(TEAMS.replace("web: {", "web: {labels: {team: cad}, "))
    assert farm.started() == ["outsider"]


def test_a_local_queues_tasks_leave_and_join_the_cluster_queue_with_it():
    farm = Driver(TEAMS)
    farm.add("parked", namespace="chip", queue="mine")
    farm.cycle()
    farm.add("active", slots=2, namespace="chip", queue="mine")
    farm.configure(TEAMS.replace("mine", "renamed"))
    assert pending(farm, "cad") == 0
    farm.host("h")
    assert farm.started() == []
    for _ in range(2):
        farm.configure(TEAMS)
        assert pending(farm, "cad") == 2
    assert farm.started() == ["parked", "active"]


def test_stopping_a_queue_stops_those_below_it_until_it_resumes():
    farm = Driver("queues: {top: {}, below: {parent: top}}", {"h": 4})
    farm.apply(events.QueueStopped("top"))
    farm.add("held", queue="below")
    farm.add("free")
    assert farm.started() == ["free"]
    farm.apply(events.QueueResumed("top"))
    assert farm.started() == ["held"]
