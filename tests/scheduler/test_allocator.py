"""The runner, its statement, devices, slot ranges, exclusive hosts and the cache."""

import itertools

import pytest

from slotwise.scheduler import events
from slotwise.scheduler.events import Allocation, HostShare
from slotwise.scheduler.placement import search
from slotwise.scheduler.plugins.api import Plugin
from slotwise.scheduler.request import model as needs
from tests.scheduler.driver import Driver

LICENCES = "resources: {x: {shared: 10}, y: {shared: 10}}\n"
TWO_HOSTS = {"a": {"mem": 100}, "b": {"mem": 100}}
FIRST = HostShare("a", (("mem", 30), ("slots", 3)))
SECOND = HostShare("b", (("mem", 10), ("slots", 1)))


def planner(plans, log, step=lambda: None):
    """A plugin that offers these plans to the user `planned`, and notes each open and close."""

    class Plans:
        def __init__(self):
            self._plans = iter(plans)
            log.append("open")

        def __iter__(self):
            return self

        def __next__(self):
            step()
            return next(self._plans)

        def close(self):
            log.append("close")

    class Planner(Plugin):
        def plans(self, ask, capacity):
            return Plans() if ask.shape.user == "planned" else None

    return Planner


@pytest.mark.parametrize(
    ("plans", "usage", "allocation"),
    [
        ([[3, 1]], "mem=10:x=2:y=5", Allocation((FIRST, SECOND), (("x", 2), ("y", 5)))),
        ([[3, 1]], "mem=10", Allocation((FIRST, SECOND))),
        ([[1, 1, 2], [3, 1]], "mem=10", Allocation((FIRST, SECOND))),
        ([[4, 0]], "mem=0", Allocation((HostShare("a", (("slots", 4),)), HostShare("b")))),
    ],
    ids=["licences", "no licences", "the second plan", "a bucket of nothing"],
)
def test_an_allocation_lists_each_buckets_records_and_the_shared_ones(
    install, plans, usage, allocation
):
    log = []
    farm = Driver(LICENCES + install(planner=planner(plans, log)), TWO_HOSTS)
    farm.add("job", f"rusage[{usage}]", 4, user="planned")
    assert [start.allocation for start in farm.cycle().starts] == [allocation]
    assert log == ["open", "close"]


def test_with_no_plan_the_task_pends_and_nothing_is_debited(install):
    farm = Driver(LICENCES + install(planner=planner([], [])), TWO_HOSTS)
    farm.add("job", "rusage[mem=10:x=2]", 4, user="planned")
    assert farm.started() == []
    assert farm.reason("job") and farm.in_use() == set()


@pytest.mark.parametrize("step", ["plugin", "Record", "HostShare", "Allocation", "merge"])
def test_a_fault_at_any_call_of_any_step_leaves_nothing_and_the_cycle_goes_on(
    install, monkeypatch, step
):
    log, calls_left = [], [0]

    def failing(real):
        def call(*arguments):
            calls_left[0] -= 1
            if calls_left[0] == 0:
                raise RuntimeError("injected")
            return real(*arguments)

        return call

    hook = failing(lambda: None) if step == "plugin" else lambda: None
    farm_file = LICENCES + install(planner=planner([[1, 1, 1], [2, 1]], log, hook))
    if step != "plugin":
        module = search if step == "merge" else needs
        monkeypatch.setattr(module, step, failing(getattr(module, step)))
    for call in itertools.count(1):
        farm = Driver(farm_file, TWO_HOSTS)
        farm.add("job", "3*{rusage[mem=10:x=2]} + 3*{rusage[mem=10:y=5]}", user="planned")
        farm.add("next")
        log.clear()
        calls_left[0] = call
        started = farm.started()
        assert log and log == ["open", "close"] * (len(log) // 2)
        if "job" in started:
            break
        assert started == ["next"]
        assert farm.reason("job") == ("PLUGIN" if step == "plugin" else "INTERNAL")
        assert "injected" in farm.message("job")
        farm.end("next")
        assert farm.in_use() == set()
        assert farm.started() == ["job"]
    assert call > 1


@pytest.mark.parametrize(
    ("request_", "slots", "got"),
    [
        ("", (2, 5), 5),
        ("", (2, 100), 8),
        ("", (9, 100), 0),
        ("rusage[mem=30]", (2, 100), 6),
        ("rusage[x=3/task]", (2, 100), 3),
        ("span[hosts=1]", (2, 100), 4),
        ("span[block=3]", (2, 100), 6),
    ],
)
def test_a_range_of_slots_gets_the_most_that_fit(request_, slots, got):
    assert sum((Driver(LICENCES, TWO_HOSTS).place(request_, slots) or {}).values()) == got


@pytest.mark.parametrize(("placement", "hosts"), [("pack", "aaaab"), ("spread", "ababa")])
def test_pack_fills_a_host_and_spread_evens_them_out(placement, hosts):
    farm = Driver(f"scheduler: {{placement: {placement}}}", {"b": 4, "a": 4})
    farm.add_many("job", 5)
    assert "".join(host for placed in farm.starts().values() for host in placed) == hosts


def test_pack_takes_the_fullest_host_that_fits():
    farm = Driver(hosts={"a": 4, "b": 4, "c": 4})
    farm.place(slots=1, host="b")
    farm.place(slots=3, host="c")
    assert farm.place(slots=2) == {"b": 2}


def test_devices_are_distinct_and_the_lowest_free_are_reused():
    farm = Driver(hosts={"a": {"gpu": 4}})

    def units():
        return [start.allocation.hosts[0].devices for start in farm.cycle().starts]

    farm.add_many("job", 3, "rusage[gpu=1]")
    farm.add("plain")
    assert units() == [(("gpu", (0,)),), (("gpu", (1,)),), (("gpu", (2,)),), ()]
    farm.end("job2")
    farm.add("pair", "rusage[gpu=2]")
    assert units() == [(("gpu", (1, 3)),)]


def test_an_array_runs_no_more_than_its_throttle_and_holds_up_nothing_else():
    farm = Driver("queues: {default: {strategy: strict}}", {"a": 8})
    farm.add_many("e", 5, array="7", throttle=2)
    farm.add("other")
    assert farm.started() == ["e1", "e2", "other"]
    farm.end("e1")
    assert farm.started() == ["e3"]


def test_a_cycle_stops_at_its_most_starts_and_says_that_there_is_more():
    farm = Driver(hosts={"a": 8})
    farm.add_many("job", 5)
    results = [farm.cycle(max_starts=3) for _ in range(2)]
    assert [(len(result.starts), result.more) for result in results] == [(3, True), (2, False)]


def test_a_failed_shape_is_searched_again_only_after_a_change_that_could_help():
    farm = Driver(
        "resources: {x: {shared: 1}}\nqueues: {default: {strategy: best_effort}}", {"a": 8}
    )
    farm.add("holder", "rusage[x=1]")
    farm.add("bystander")
    farm.add("first", "rusage[x=1]")
    assert farm.source("first") == "search"
    farm.add("second", "rusage[x=1]")
    assert farm.source("second") == "cache"
    farm.end("bystander")
    assert farm.source("first") == "cache"
    farm.end("holder")
    assert farm.started() == ["first"]


def test_an_exclusive_task_waits_for_an_empty_host_and_then_keeps_others_off_it():
    farm = Driver(hosts={"a": 4})
    farm.add("before")
    farm.add("alone", exclusive=True)
    farm.add("after")
    assert farm.started() == ["before"]
    assert farm.reason("alone") == "HOST_RESOURCES" and "exclusive" in farm.message("alone")
    assert farm.reason("after") == "RESERVED"
    farm.end("before")
    assert farm.starts() == {"alone": {"a": 1}}
    farm.host("tiny", slots=0)
    assert farm.started() == []
    farm.end("alone")
    assert farm.started() == ["after"]


def test_like_exclusive_tasks_get_a_host_each():
    farm = Driver(hosts={"a": 4, "b": 4})
    farm.add_many("job", 3, exclusive=True)
    assert farm.starts() == {"job1": {"a": 1}, "job2": {"b": 1}}


def test_the_members_of_an_exclusive_compound_may_share_a_host():
    assert Driver(hosts={"a": 4}).place("1*{} + 2*{}", exclusive=True) == {"a": 3}


def test_an_exclusive_gang_frees_the_host_of_a_member_that_ends():
    farm = Driver(hosts={"a": 4, "b": 4})
    farm.add("gang", "span[ptile=1]", 2, exclusive=True)
    farm.add("other")
    assert farm.started() == ["gang"]
    farm.apply(events.MemberEnded("gang", "b"))
    assert farm.starts() == {"other": {"b": 1}}


def test_an_exclusive_task_preempts_all_of_the_host_with_the_fewest_tasks():
    farm = Driver("queues: {default: {preempt: true}}", {"a": 4, "b": 4})
    farm.add_many("a", 3, host="a")
    farm.add_many("b", 2, host="b")
    farm.cycle()
    farm.add("alone", exclusive=True, priority=1)
    assert sorted(farm.at(1).evicted()) == ["b1", "b2"]
    farm.end("b1")
    assert farm.started() == []
    farm.end("b2")
    assert farm.starts() == {"alone": {"b": 1}}
