"""Every reason, its numbers, and which is given where several apply."""

import pytest

from slotwise.scheduler import events
from slotwise.scheduler.events import Shape
from slotwise.scheduler.model.decisions import Reason
from tests.scheduler.driver import Driver

FARM = """
resources: {lic: {shared: 2}}
limits: {cluster_slots: {users: [capped], max: {slots: 6}}}
queues:
  default: {preempt: true}
  small: {quota: {slots: 1}}
  closed: {namespaces: team=none}
  stopped: {}
  strict: {strategy: strict}
"""

CASES = {
    "NO_HOST_MATCHES": (
        {"request": "select[sparc]"},
        "all 2 hosts are ruled out: select[sparc] (2)",
    ),
    "TOO_BIG": (
        {"slots": 9},
        "needs 9, and there is room for 8 on 2 matching hosts even when idle",
    ),
    "HOST_RESOURCES": ({"request": "rusage[mem=80]"}, "mem: needs 80M on one host"),
    "SHARED_RESOURCE": ({"request": "rusage[lic=1]"}, "shared lic: 2 of 2 in use, needs 1"),
    "LIMIT": ({"user": "capped"}, "limit cluster_slots: 6 of 6 in use, needs 1"),
    "TOPOLOGY": ({"request": "same[rack]", "slots": 2}, "not on hosts that meet same[rack]"),
    "QUOTA": ({"queue": "small", "slots": 2}, "quota small: 0 of 1 in use, needs 2"),
    "RESERVED": ({"behind": True}, "reservation of 8 slots on a and 1 more, due in 1m40s"),
    "BEHIND": ({"behind": True, "queue": "strict"}, "queue strict is strict"),
    "BACKOFF": ({"backoffs": 2, "not_before_ms": 21_000}, "backoff 2 ends in 20s"),
    "BEGIN_TIME": ({"not_before_ms": 21_000}, "its begin time is in 20s"),
    "MAINTENANCE": ({"host": "b", "window": True}, "maintenance of b, which begins in 4s"),
    "NAMESPACE": ({"queue": "closed"}, "admits namespaces with team=none"),
    "QUEUE_STOPPED": ({"queue": "stopped"}, "queue stopped is stopped"),
    "ARRAY_THROTTLE": ({"array": "7", "throttle": 1}, "1 of 1 running"),
    "AWAITING_EVICTION": ({"slots": 8, "priority": 1}, "while 1 evicted task(s) exit"),
}


@pytest.fixture
def farm():
    """`busy` holds 3 of the 4 slots of each host, most of its memory, and both licences."""
    farm = Driver(FARM, {name: {"mem": 100, "labels": {"rack": name}} for name in "ab"})
    farm.apply(events.QueueStopped("stopped"))
    farm.add("busy", "rusage[mem=20:lic=2] span[ptile=3]", 6, 101, user="capped", array="7")
    farm.cycle()
    return farm.at(1)


TESTED_APART = {Reason.PLUGIN, Reason.INTERNAL, Reason.SEARCH_CUT_SHORT, Reason.LINED_UP}


@pytest.mark.parametrize("reason", sorted(set(Reason) - TESTED_APART))
def test_each_reason_is_reported_once_with_its_numbers(farm, reason):
    job, words = dict(CASES[reason][0]), CASES[reason][1]
    if job.pop("behind", False):
        farm.add("wide", slots=8, queue=job.get("queue", "default"))
    if job.pop("window", False):
        farm.host("b", windows=(events.Window(5000),))
    farm.add("job", **job)
    (change,) = [c for c in farm.cycle().reasons if c.group == farm.core.group_of("job")]
    assert change.reason == reason and words in change.message
    why = farm.explain("job")
    assert (why.reason, why.message) == (reason, change.message)
    assert farm.cycle().reasons == []


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        ({"slots": 9, "user": "capped"}, "TOO_BIG"),
        ({"request": "rusage[lic=3]", "user": "capped"}, "TOO_BIG"),
        ({"request": "select[sparc]", "queue": "stopped"}, "NO_HOST_MATCHES"),
        ({"request": "select[sparc]", "array": "7", "throttle": 1}, "NO_HOST_MATCHES"),
        ({"request": "select[sparc]", "backoffs": 1, "not_before_ms": 9000}, "NO_HOST_MATCHES"),
        ({"request": "rusage[lic=1]", "slots": 4, "user": "capped"}, "LIMIT"),
        ({"request": "rusage[lic=1]", "slots": 4, "queue": "small"}, "QUOTA"),
    ],
)
def test_what_waiting_cannot_cure_comes_first_then_a_cap_then_a_shortage(farm, job, reason):
    farm.add("job", **job)
    farm.cycle()
    assert farm.reason("job") == farm.explain("job").reason == reason


def test_a_reason_follows_the_farm(farm):
    farm.add("job", "select[fast] rusage[lic=1]")
    farm.cycle()
    assert farm.reason("job") == "NO_HOST_MATCHES"
    farm.host("c", labels={"fast": "1"})
    farm.cycle()
    assert farm.reason("job") == "SHARED_RESOURCE"


@pytest.mark.parametrize(("queue", "reason"), [("stopped", "QUEUE_STOPPED"), ("strict", "BEHIND")])
def test_so_does_that_of_a_task_whose_turn_does_not_come(farm, queue, reason):
    farm.add("first", "rusage[lic=1]", queue=queue)
    farm.add("job", "select[fast]", queue=queue)
    farm.cycle()
    assert farm.reason("job") == "NO_HOST_MATCHES"
    farm.host("c", labels={"fast": "1"})
    farm.end("first")
    farm.add("urgent", "rusage[lic=1]", queue=queue, priority=1)
    farm.cycle()
    assert farm.reason("job") == reason


def test_a_reason_follows_the_farm_while_no_slot_is_free():
    rules = "resources: {lic: {shared: 1}}\nqueues: {default: {strategy: best_effort}}"
    farm = Driver(rules, {"h": 1})
    farm.add("first")
    farm.apply(events.SharedCountSet("lic", 0))
    farm.add("job", "rusage[lic=1]")
    farm.cycle()
    farm.apply(events.SharedCountSet("lic", 1))
    farm.cycle()
    assert farm.reason("job") == "HOST_RESOURCES"
    farm.end("first")
    farm.add("urgent", "rusage[lic=1]", priority=1)
    farm.cycle()
    farm.host("spare", slots=1)
    farm.cycle()
    assert farm.reason("job") == "SHARED_RESOURCE"
    farm.end("urgent")
    farm.add_many("other", 2, priority=1)
    farm.cycle()
    assert farm.reason("job") == "HOST_RESOURCES"


def test_an_explanation_counts_the_hosts_ruled_out_and_names_the_holders(farm):
    farm.add("job", "select[rack==a] rusage[mem=80]")
    why = farm.explain("job")
    causes = [(cause.part, cause.examples) for cause in why.ruled_out]
    assert causes == [("select[rack==a]", ("b",)), ("free mem < 80M", ("a",))]
    assert [(each.job.id, each.resource, each.amount) for each in why.holders] == [
        ("busy", "mem", 60)
    ]


def test_a_check_tells_only_of_what_an_idle_farm_could_not_hold(farm):
    assert farm.core.check(Shape(min_slots=8)) is None
    assert farm.core.check(Shape(min_slots=9)).reason == "TOO_BIG"


@pytest.mark.parametrize("request_", ["rusage[mem=-1]", "select[" + "(" * 5000, "span[block=2]"])
def test_a_request_that_got_past_submit_pends_with_its_fault_and_holds_up_nothing(farm, request_):
    farm.add("bad", request_)
    farm.add("good")
    assert farm.started() == ["good"]
    assert farm.reason("bad") == "TOO_BIG" and farm.message("bad")


def test_a_quota_that_others_have_borrowed_says_so():
    queues = "queues: {site: {}, a: {parent: site, quota: {slots: 4}}, b: {parent: site}}"
    farm = Driver(queues, {"h": 8})
    farm.add("borrower", slots=3, queue="b")
    farm.cycle()
    farm.add("job", slots=2, queue="a")
    farm.cycle()
    assert (
        farm.message("job") == "quota a: 0 of 1 in use, needs 2 (others have borrowed 3 of its 4)"
    )


def test_room_in_the_wrong_layout_is_not_told_as_room(farm):
    farm.add("job", "cu[type=rack:maxcus=1]", 5)
    farm.cycle()
    assert "room for 8 on 2 matching hosts, but not for 5 as cu[" in farm.message("job")


def test_the_holders_are_those_of_the_reason_given():
    rules = "resources: {lic: {shared: 1}}\nlimits: {one: {users: [bo], max: {tasks: 1}}}"
    farm = Driver(rules, {"h": 8})
    farm.add("licensed", "rusage[lic=1]")
    farm.add("own", user="bo")
    farm.add("job", "rusage[lic=1]", user="bo")
    farm.cycle()
    why = farm.explain("job")
    assert (why.reason, [holder.job.id for holder in why.holders]) == (Reason.LIMIT, ["own"])


@pytest.mark.parametrize(
    ("request_text", "busy_slots", "words"),
    [
        ("", 16, "slots: needs 8, and there is room for 0 on 2 matching hosts now"),
        ("", 12, "slots: needs 8, and there is room for 4 on 2 matching hosts now"),
        ("span[hosts=1]", 12, "slots: needs 8 on one host, and the most free"),
        ("span[ptile=4]", 16, "slots: needs 4 on one host for 4 of its 8 slots"),
        ("rusage[mem=95]", 2, "mem: needs 95M on one host for 1 of its 8 slots"),
        ("1*{select[mem>0]} + 7*{select[mem>0]}", 12, "member 2, with 7 of the task's 8 slots"),
    ],
)
def test_the_reason_of_a_task_of_eight_slots_speaks_of_eight(request_text, busy_slots, words):
    farm = Driver("", {name: {"slots": 8, "mem": 800} for name in "ab"})
    assert farm.place(f"span[ptile={busy_slots // 2}] rusage[mem=750/host]", busy_slots)
    farm.add("job", request_text, 8)
    assert not farm.started()
    assert words in farm.message("job")


def test_fresh_reasons_are_not_quick_with_many_kinds_of_task_or_a_long_request(farm):
    assert farm.core.is_quick_to_explain()
    farm.add("long", f"select[{' || '.join(f'mem=={n}' for n in range(500))}]")
    assert not farm.core.is_quick_to_explain()
    farm.end("long")
    assert farm.core.is_quick_to_explain()
    for limit in range(1001):
        farm.add(f"job{limit}", limit=limit)
    assert not farm.core.is_quick_to_explain()
