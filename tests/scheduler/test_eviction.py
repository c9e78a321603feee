"""Reclaim and preemption."""

import pytest

from slotwise.scheduler import events
from slotwise.scheduler.core import Core
from tests.scheduler.driver import Driver

PREEMPT = "queues: {default: {preempt: true}}\n"


def tree(a="", b="reclaim: true"):
    return f"""
resources: {{lic: {{shared: 1}}}}
queues:
  top: {{}}
  a: {{parent: top, quota: {{slots: 4}}, {a}}}
  b: {{parent: top, quota: {{slots: 4}}, {b}}}
"""


def borrowed(farm_file=None):
    """Queue a runs a1 to a4 on h1 and a5 to a8 on h2, twice its quota."""
    farm = Driver(farm_file or tree(), {"h1": 4, "h2": 4})
    farm.add_many("a", 8, queue="a")
    farm.cycle()
    return farm.at(1)


def test_nothing_is_evicted_unless_a_queue_asks():
    farm = borrowed(tree(b=""))
    farm.add("owner", queue="b", priority=1)
    farm.add("urgent", queue="a", priority=1)
    assert farm.evicted() == []


def test_reclaim_evicts_no_more_than_it_needs_and_the_youngest_first():
    farm = borrowed()
    farm.add("owner", slots=2, queue="b")
    evictions = [(e.victim.id, e.for_job.id, e.action) for e in farm.cycle().evictions]
    assert evictions == [("a8", "owner", "reclaim"), ("a7", "owner", "reclaim")]
    assert farm.at(2).evicted() == []


def test_reclaim_stops_when_the_borrower_is_down_to_its_quota():
    farm = borrowed()
    farm.add_many("owner", 6, queue="b")
    assert len(farm.evicted()) == 4


def test_a_task_that_would_take_its_queue_over_quota_reclaims_nothing():
    farm = borrowed()
    farm.add("greedy", slots=5, queue="b")
    assert farm.evicted() == []


def test_reclaim_spares_a_queue_that_is_within_its_quota():
    farm = Driver(tree(), {"h": 4})
    farm.add_many("a", 4, queue="a")
    farm.cycle()
    farm.at(1).add("owner", queue="b")
    assert farm.evicted() == []


def test_preemption_takes_only_less_urgent_tasks_of_its_own_queue():
    farm = Driver("queues: {default: {preempt: true}, other: {}}", {"h": 4})
    farm.add("least", priority=200)
    farm.add("less", priority=150)
    farm.add("equal")
    farm.add("elsewhere", priority=250, queue="other")
    farm.cycle()
    farm.at(1).add_many("urgent", 4)
    assert farm.evicted() == ["least", "less"]


@pytest.mark.parametrize(
    ("request_", "limits"),
    [
        ("rusage[lic=1]", ""),
        ("select[hname==h3]", ""),
        ("span[ptile=1]", ""),
        ("", "limits: {few: {users: [ann], max: {slots: 2}}}"),
    ],
    ids=["a licence", "a matching host", "a third host", "a limit"],
)
def test_nothing_is_evicted_for_a_task_that_would_still_lack(request_, limits):
    farm = borrowed(tree() + limits)
    farm.host("h3", slots=1)
    farm.add("outside the tree", "rusage[lic=1]")
    assert farm.started() == ["outside the tree"]
    farm.at(2).add("owner", request_, 1 if "h3" in request_ else 3, queue="b", user="ann")
    assert farm.evicted() == []
    farm.end("owner")
    farm.add("modest", queue="b")
    assert farm.evicted() == ["a8"]


def test_the_holder_of_the_licence_is_evicted_though_others_are_younger():
    farm = Driver(PREEMPT + "resources: {lic: {shared: 1}}", {"a": 2, "b": 2})
    farm.add("holder", "rusage[lic=1]")
    farm.add_many("plain", 3)
    farm.cycle()
    farm.at(1).add("urgent", "rusage[lic=1]", priority=1)
    assert farm.evicted() == ["holder"]


def test_a_gang_goes_whole_and_makes_smaller_victims_needless():
    farm = Driver(PREEMPT, {"a": 3, "b": 3})
    farm.add("gang", "span[ptile=2]", 4)
    farm.add_many("small", 2)
    farm.cycle()
    farm.at(1).add("urgent", "span[hosts=1]", 2, priority=1)
    assert farm.evicted() == ["gang"]
    farm.end("gang")
    farm.add("after", slots=2)
    assert farm.started() == ["urgent", "after"]


def test_a_gang_evicts_within_one_rack():
    hosts = {name: {"slots": 1, "labels": {"rack": f"r{n % 2}"}} for n, name in enumerate("abcd")}
    farm = Driver(PREEMPT, hosts)
    for name in hosts:
        farm.add(name, host=name)
    farm.cycle()
    farm.at(1).add("gang", "same[rack]", 2, priority=1)
    assert sorted(farm.evicted()) in (["a", "c"], ["b", "d"])


def test_a_task_is_safe_until_its_min_runtime_and_the_core_asks_to_be_woken_then():
    farm = borrowed(tree(a="min_runtime: 60"))
    farm.add("owner", queue="b")
    assert farm.at(59.999).evicted() == []
    assert farm.core.next_wake_ms() == 60_000
    assert farm.at(60).evicted() == ["a8"]


@pytest.mark.parametrize("restarts", [False, True])
def test_freed_room_is_held_for_the_asker_while_its_victims_exit(restarts):
    farm = borrowed()
    farm.add("owner", slots=2, queue="b")
    farm.cycle()
    farm.end("a8")
    if restarts:
        farm.core = Core.restore(farm.core.snapshot())
    farm.add("thief", priority=1, limit=1)
    result = farm.at(2).cycle()
    assert not result.starts and not result.evictions
    assert [holder.job.id for holder in farm.explain("owner").holders] == ["a7"]
    farm.end("a7")
    assert farm.started() == ["owner"]


def test_held_room_is_let_go_when_the_asker_is_cancelled():
    farm = borrowed()
    farm.add("owner", queue="b")
    farm.cycle()
    farm.end("owner", "a8")
    assert farm.place(queue="a") == {"h2": 1}


def test_an_asker_whose_host_is_lost_looks_again():
    farm = borrowed()
    farm.add("owner", queue="b")
    assert farm.evicted() == ["a8"]
    farm.apply(events.HostRemoved("h2"))
    farm.end("a5", "a6", "a7", "a8", "a1")
    assert farm.starts() == {"owner": {"h1": 1}}


def test_a_victim_that_is_queued_again_does_not_evict_in_its_turn():
    farm = borrowed(tree(a="reclaim: true"))
    farm.add("owner", slots=4, queue="b")
    victims = farm.evicted()
    farm.end(*victims)
    farm.add_many("again", len(victims), queue="a")
    assert farm.started() == ["owner"]
    assert farm.at(100).evicted() == []


def test_a_task_evicts_for_a_place_beside_the_reservation_of_one_that_waits_for_a_licence():
    rules = "resources: {lic: {shared: 1}}\nqueues: {default: {preempt: true}}"
    farm = Driver(rules, {"h1": 4, "h2": 4})
    farm.add("licensed", "rusage[lic=1]", 3, priority=1)
    farm.add("gang", slots=5, priority=200)
    farm.cycle()
    farm.at(1).add("first", "select[hname==h1] rusage[lic=1]", 2, priority=1)
    farm.add("urgent", priority=1)
    assert farm.evicted() == ["gang"]
    farm.end("gang")
    assert farm.starts() == {"urgent": {"h2": 1}}


def test_a_reclaim_takes_the_largest_if_the_youngest_would_repay_the_loan_and_free_too_little():
    farm = Driver(
        """
        queues:
          site: {}
          lender: {parent: site, quota: {slots: 2}, reclaim: true}
          borrower: {parent: site, quota: {slots: 2}}
        """,
        {"h": {"slots": 4, "mem": 100}},
    )
    for name, mem in ("oldest", 10), ("large", 80), ("youngest", 10):
        farm.add(name, f"rusage[mem={mem}]", queue="borrower")
    farm.cycle()
    farm.add("owner", "rusage[mem=50]", queue="lender")
    assert farm.at(1).evicted() == ["large"]
