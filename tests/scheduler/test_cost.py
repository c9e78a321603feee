"""The work that a backlog takes, counted in searches for hosts. The benchmarks time the same."""

from dataclasses import replace

import pytest

from benchmarks.backlogs import HOSTS, KINDS, ONE_SLOT_EACH, backlog
from slotwise.scheduler.events import Window
from slotwise.scheduler.placement.search import Search
from slotwise.sim.engine import simulate
from tests.scheduler.driver import Driver


def on_few_hosts(workload):
    """On a small farm, a backlog of a size that is quick to run still waits a long time."""
    return replace(workload, start=replace(workload.start, hosts=HOSTS[:3]))


@pytest.fixture
def searches(monkeypatch):
    made, place_option = [], Search.place_option

    def spy(search, option):
        made.append(option)
        return place_option(search, option)

    monkeypatch.setattr(Search, "place_option", spy)
    return made


def searches_for_each(searches, count, **kind):
    searches.clear()
    assert simulate(on_few_hosts(backlog(count, **kind))).figures().started >= count
    return len(searches) / count


@pytest.mark.parametrize("name", KINDS)
def test_the_searches_for_each_task_do_not_grow_with_the_backlog(searches, name):
    kind = KINDS[name] | ({"quota": {"slots": 12}} if "quota" in KINDS[name] else {})
    small, large = (searches_for_each(searches, count, **kind) for count in (100, 400))
    assert large <= 1.25 * small


@pytest.mark.parametrize(("kind", "fewest"), [({}, 1), (ONE_SLOT_EACH, 50)], ids=["own", "quota"])
def test_nor_with_the_number_of_queues(searches, kind, fewest):
    few, many = (searches_for_each(searches, 400, queues=n, **kind) for n in (fewest, 200))
    assert many <= 2.5 * few


@pytest.mark.parametrize("unusable", [{"set_aside": True}, {"windows": (Window(1, 10**9),)}])
def test_nor_beside_an_idle_host_that_they_may_not_use(searches, unusable):
    def for_each(count):
        workload, hosts = backlog(count), (*HOSTS[:3], replace(HOSTS[3], **unusable))
        searches.clear()
        simulate(replace(workload, start=replace(workload.start, hosts=hosts)))
        return len(searches) / count

    assert for_each(300) <= 1.25 * for_each(100)


@pytest.mark.parametrize("request_", ["select[mem<{}]", "rusage[mem=2000{}]", "select[rack==r{}]"])
def test_tasks_that_never_start_cost_others_nothing(searches, request_):
    def searches_behind(count):
        farm = Driver(hosts={"h": {"slots": 8, "mem": 1000}})
        for number in range(count):
            farm.add(f"never{number}", request_.format(number + 1))
        farm.cycle()
        searches.clear()
        for number in range(10):
            farm.add(f"later{number}")
            assert farm.started() == [f"later{number}"]
            farm.end(f"later{number}")
        return len(searches)

    assert searches_behind(200) == searches_behind(50)


@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"queues": 12},
        {"users": 3, "order": "fair"},
        {"order": "adaptive"},
        {"queues": 2, "quota": {"slots": 12}, "reclaim": True},
    ],
    ids=str,
)
def test_the_index_changes_no_decision_when_every_task_differs(kind):
    def starts(cache):
        lines = []
        simulate(on_few_hosts(backlog(60, **kind)), tell=lines.append, cache=cache)
        return [line for line in lines if line["event"] == "start"]

    assert starts(cache=True) == starts(cache=False)


def test_among_many_queues_each_reservation_still_binds_its_own():
    queues = [f"q{number:02}" for number in range(40)]
    farm = Driver(f"queues: {{{', '.join(f'{name}: {{}}' for name in queues)}}}", {"a": 2, "b": 2})
    farm.add("on a", slots=2, limit=100, host="a")
    farm.add("on b", limit=100, host="b")
    farm.cycle()
    for name in queues[:-1]:
        farm.add(name, slots=2, host="a", queue=name)
    farm.add("wide", slots=2, host="b", queue=queues[-1])
    farm.add("long", limit=200, queue=queues[-1])
    assert farm.started() == []
    assert farm.reason("long") == farm.explain("long").reason == "RESERVED"
    farm.add("short", limit=50, queue=queues[-1])
    assert farm.started() == ["short"]


LENDER_AND_BORROWER = """
queues:
  site: {}
  lender: {parent: site, quota: {slots: 3}, reclaim: true}
  borrower: {parent: site, quota: {slots: 3}}
"""


def test_no_victims_are_sought_once_those_that_are_exiting_repay_the_loan(searches):
    def searches_for(count):
        farm = Driver(LENDER_AND_BORROWER, {"a": 1, "b": 1, "c": 1, "d": 1})
        farm.add_many("borrows", 4, queue="borrower")
        farm.cycle()
        for number in range(count):
            farm.add(f"lends{number}", limit=number + 1, queue="lender")
        searches.clear()
        assert len(farm.at(1).evicted()) == 1
        return len(searches)

    # Each is tried as things are, on an idle farm, and with the exiting victim gone.
    assert searches_for(20) - searches_for(10) <= 3 * 10


def test_a_start_asks_for_another_cycle_only_if_it_could_be_evicted():
    farm = Driver(LENDER_AND_BORROWER, {"h": 4})
    farm.add("waits", slots=9, queue="lender")
    farm.add_many("own", 3, queue="borrower")
    assert len(farm.started()) == 3
    assert farm.core.next_wake_ms() is None
    assert farm.place(queue="borrower") == {"h": 1}
    assert farm.core.next_wake_ms() == 1
