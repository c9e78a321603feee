import pytest

from slotwise.scheduler import events
from tests.scheduler.driver import Driver

PLACES = """
namespaces: {lab: {}}
queues: {default: {strategy: best_effort}, other: {strategy: best_effort}}
resources: {lic: {shared: 100}}
"""


def limited(*limits, hosts=None):
    listed = ", ".join(f"l{number}: {{{limit}}}" for number, limit in enumerate(limits))
    return Driver(f"{PLACES}limits: {{{listed}}}", hosts or {"a": {"slots": 50, "mem": 1000}})


@pytest.mark.parametrize(
    ("cap", "count"), [("slots: 7", 3), ("tasks: 4", 4), ("mem: 45", 2), ("lic: 5", 5)]
)
def test_a_limit_caps_a_resource_or_the_number_of_tasks(cap, count):
    farm = limited(f"max: {{{cap}}}")
    farm.add_many("job", 9, "rusage[mem=10:lic=1]", 2)
    assert len(farm.started()) == count
    assert farm.reason("job9") == "LIMIT"


@pytest.mark.parametrize(
    ("kind", "one", "another"),
    [
        ("user", "ann", "bo"),
        ("queue", "default", "other"),
        ("namespace", "default", "lab"),
        ("host", "a", "b"),
    ],
)
@pytest.mark.parametrize(
    ("scope", "counts"), [("per: {kind}", [2, 2]), ("{kind}s: [{one}]", [2, 4])]
)
def test_a_limit_binds_each_one_or_only_those_named(kind, one, another, scope, counts):
    farm = limited("max: {slots: 2}, " + scope.format(kind=kind, one=one), hosts={"a": 9, "b": 9})
    for subject, count in zip((one, another), counts, strict=True):
        farm.add_many(subject, 4, **{kind: subject})
        assert len(farm.started()) == count


def test_a_percentage_is_of_each_host_and_rounded_down():
    farm = limited("per: host, max: {slots: 50%}", hosts={"a": 5, "b": 8, "c": 1})
    assert farm.place(slots=(1, 99)) == {"b": 4, "a": 2}


def test_a_cap_on_several_hosts_is_on_their_sum():
    farm = limited("hosts: [a, b], max: {slots: 5}", hosts={"a": 4, "b": 4, "c": 2})
    assert farm.place(slots=(1, 99)) == {"a": 4, "c": 2, "b": 1}


def test_the_tightest_limit_wins():
    farm = limited("max: {slots: 9}", "per: user, max: {slots: 3}", "per: host, max: {slots: 5}")
    assert farm.place(slots=(1, 99)) == {"a": 3}


def test_a_limit_and_a_licence_that_are_removed_while_held_and_added_back_leak_nothing():
    both = "resources: {lic: {shared: 2}}\nlimits: {cap: {max: {slots: 2}}}"
    farm = Driver(both, {"a": 8})
    farm.add_many("old", 2, "rusage[lic=1]")
    farm.cycle()
    farm.configure("")
    farm.end("old1")
    farm.configure(both)
    farm.add_many("new", 3, "rusage[lic=1]")
    assert farm.started() == ["new1"]
    farm.end("old2", "new1")
    assert farm.in_use() == set()
    assert farm.started() == ["new2", "new3"]


def test_a_new_limit_counts_the_tasks_that_were_running_already():
    farm = Driver(hosts={"a": 8})
    farm.place(slots=3)
    farm.configure("limits: {cap: {max: {slots: 4}}}")
    assert farm.place(slots=(1, 8)) == {"a": 1}


def test_a_count_lowered_below_its_use_stops_new_starts_and_evicts_nothing():
    farm = Driver("resources: {lic: {shared: 3}}\nqueues: {default: {preempt: true}}", {"a": 8})
    farm.add_many("job", 4, "rusage[lic=1]")
    farm.cycle()
    farm.apply(events.SharedCountSet("lic", 1))
    for name in ("job1", "job2"):
        farm.end(name)
        result = farm.at(1).cycle()
        assert not result.starts and not result.evictions
    farm.end("job3")
    assert farm.started() == ["job4"]
