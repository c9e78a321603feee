"""What each part of a request does to a placement."""

import pytest

from slotwise.scheduler import events
from tests.scheduler.driver import Driver

HOSTS = {
    "a": {"mem": 100, "labels": {"type": "x86", "desktop": "1", "cores": "8", "os": ("l", "l9")}},
    "b": {"mem": 30_000, "labels": {"type": "x86", "cores": "16", "os": "l"}},
    "c": {"mem": 500, "gpu": 2, "labels": {"type": "arm", "cores": "many", "desktop": "no"}},
}
LICENCES = "resources: {new: {shared: 1}, old: {shared: 10}}"


def racks(*sizes, **labels):
    """Hosts of 4 slots, so many in each rack."""
    return {
        f"r{rack}h{host}": {"labels": {"rack": f"r{rack}", **labels}}
        for rack, size in enumerate(sizes)
        for host in range(size)
    }


@pytest.mark.parametrize(
    ("expression", "hosts"),
    [
        ("mem>20000 && !desktop", "b"),
        ("mem>20000 || desktop", "ab"),
        ("type=arm", "c"),
        ("type==any", "abc"),
        ("type!=arm", "ab"),
        ("hname==b", "b"),
        ("cores>9", "b"),
        ("cores==8.0", "a"),
        ("(mem+100)*2/4-100 == 200", "c"),
        ("mem/0>1", ""),
        ("defined(desktop)", "ac"),
        ("defined(gpu)", "c"),
        ("missing", ""),
        ("missing<1", ""),
        ("!missing", "abc"),
        ("os==l9", "a"),
        ("maxmem<1G && ncpus==4", "ac"),
    ],
)
def test_select_picks_just_the_hosts_where_it_is_true(expression, hosts):
    farm = Driver(hosts=HOSTS)
    assert "".join(h for h in HOSTS if farm.place(f"select[{expression}]", host=h)) == hosts


def test_select_reads_what_is_free_and_not_the_total():
    farm = Driver(hosts={"a": {"mem": 100}})
    farm.add("holder", "rusage[mem=60]")
    farm.add("picky", "select[mem>50]")
    assert farm.started() == ["holder"]
    farm.end("holder")
    assert farm.started() == ["picky"]


def test_every_constraint_must_hold_and_any_of_its_values_will_do():
    farm = Driver(hosts=HOSTS)
    assert farm.place(constraints=(("type", ("x86", "ppc")), ("cores", ("16",)))) == {"b": 1}


def test_a_host_to_avoid_is_not_used_while_another_is_merely_full():
    farm = Driver(hosts={"a": 1, "b": 1})
    assert [farm.place(avoid=("a",)) for _ in range(2)] == [{"b": 1}, None]


def test_rusage_alternatives_are_tried_in_order():
    farm = Driver(LICENCES, {"a": 4})
    farm.add_many("job", 2, "rusage[new=1||old=1]")
    shared = [start.allocation.shared for start in farm.cycle().starts]
    assert shared == [(("new", 1),), (("old", 1),)]


def test_whole_alternatives_are_tried_in_order():
    farm = Driver(hosts=HOSTS)
    request = "{rusage[gpu=2]} || {rusage[mem=1G]}"
    assert [farm.place(request) for _ in range(2)] == [{"c": 1}, {"b": 1}]


@pytest.mark.parametrize(
    ("span", "slots", "buckets"),
    [
        ("span[hosts=1]", 8, [8]),
        ("span[hosts=1]", 9, None),
        ("span[ptile=3]", 7, [3, 3, 1]),
        ("span[ptile=1]", 4, None),
        ("span[block=3]", 12, [6, 3, 3]),
        ("span[block=3]", 15, None),
        ("", 6, [6]),
        ("", 12, [8, 4]),
        ("", 17, [8, 5, 4]),
    ],
)
def test_span_splits_the_slots(span, slots, buckets):
    placed = Driver(hosts={"a": 4, "b": 8, "c": 5}).place(span, slots)
    assert (placed and list(placed.values())) == buckets


@pytest.mark.parametrize(
    ("order", "host"),
    [("mem", "b"), ("-mem", "a"), ("unheard:mem", "b"), ("slots:gpu", "c"), ("-cores", "a")],
)
def test_order_ranks_the_hosts_and_skips_names_that_none_reports(order, host):
    assert Driver(hosts=HOSTS).place(f"order[{order}]") == {host: 1}


def test_same_keeps_a_gang_on_hosts_that_agree_on_every_label():
    models = {"a": ("x", "1"), "b": ("x", "2"), "c": ("y", "2"), "d": ("x", "2")}
    hosts = {name: {"labels": {"type": t, "model": m}} for name, (t, m) in models.items()}
    assert Driver(hosts=hosts).place("same[type:model]", 8) == {"b": 4, "d": 4}


@pytest.mark.parametrize(
    ("slots", "used"), [(8, {"r1"}), (12, {"r2"}), (20, {"r1", "r2"}), (24, set())]
)
def test_cu_takes_as_few_racks_as_it_can_and_no_more_than_allowed(slots, used):
    placed = Driver(hosts=racks(1, 2, 3)).place("cu[type=rack:maxcus=2]", slots)
    assert {host[:2] for host in placed or ()} == used


def test_a_gang_goes_into_the_narrowest_level_that_holds_it():
    hosts = racks(1, 1, 1, 2, room="east")
    hosts["r1h0"] = {"labels": {"rack": "r1", "room": "west"}}
    for slots, used in [(8, {"r3"}), (16, {"r0", "r2", "r3"}), (20, {"r0", "r1", "r2", "r3"})]:
        placed = Driver("scheduler: {topology: [room, rack]}", hosts).place(slots=slots)
        assert {host[:2] for host in placed} == used


@pytest.mark.parametrize(
    ("farm_file", "usage", "total"),
    [
        ("", "mem=10", 40),
        ("", "mem=10/host", 20),
        ("", "mem=10/job", 10),
        ("", "gpu=1", 2),
        ("", "gpu=1/task", 4),
        ("resources: {mem: {per: host}}", "mem=10", 20),
        (LICENCES, "old=1", 1),
        (LICENCES, "old=1/host", 2),
        (LICENCES, "old=1/task", 4),
        ("resources: {old: {shared: 10, per: slot}}", "old=1", 4),
    ],
)
def test_an_amount_is_multiplied_by_its_scope(farm_file, usage, total):
    farm = Driver(farm_file, {name: {"mem": 100, "gpu": 2} for name in "ab"})
    farm.add("job", f"rusage[{usage}] span[ptile=2]", 4)
    allocation = farm.cycle().starts[0].allocation
    records = [*allocation.shared, *(r for share in allocation.hosts for r in share.records)]
    assert sum(amount for resource, amount in records if resource != "slots") == total


def test_each_member_of_a_compound_takes_its_own_licence():
    farm = Driver(LICENCES, {"a": 8})
    farm.add("job", "1*{rusage[old=1]} + 4*{rusage[old=2]}")
    assert farm.cycle().starts[0].allocation.shared == (("old", 3),)


def test_an_amount_with_a_duration_is_held_for_the_whole_run():
    farm = Driver(LICENCES, {"a": 8})
    farm.add_many("job", 2, "rusage[new=1:duration=1:decay=1]")
    assert farm.started() == ["job1"]
    assert farm.at(86_400).started() == []


def test_a_compound_is_placed_whole_or_not_at_all_and_stops_at_the_member_that_fails():
    farm = Driver(hosts=HOSTS)
    farm.add("gpus", "rusage[gpu=2]")
    farm.cycle()
    before = farm.in_use()
    farm.add("job", "1*{rusage[mem=1G]} + 1*{rusage[gpu=1]} + 1*{}")
    (trace,) = farm.cycle(trace=["job"]).traces
    assert [member.outcome for member in trace.members] == ["placed", "failed", "not tried"]
    assert farm.in_use() == before
    farm.end("gpus")
    assert farm.starts() == {"job": {"b": 2, "c": 1}}


def test_a_gang_member_that_ends_gives_back_its_host_but_not_the_licence():
    farm = Driver(LICENCES, {"a": 2, "b": 2})
    farm.add("gang", "rusage[new=1]", 4)
    farm.cycle()
    farm.apply(events.MemberEnded("gang", "b"))
    assert farm.place(slots=2) == {"b": 2}
    assert farm.core.shared()[0].used == 1


@pytest.mark.parametrize(
    ("request_", "slots", "placed"),
    [
        ("1*{} + 4*{select[big]}", 0, [("b", 1), ("a", 4)]),
        ("1*{} + {select[big]}", (5, 9), [("b", 1), ("a", 4)]),
        ("1*{} + 4*{select[big]} + 2*{}", 0, [("b", 3), ("a", 4)]),
    ],
)
def test_a_member_leaves_a_later_one_the_only_host_that_it_can_use(request_, slots, placed):
    farm = Driver("", {"a": {"labels": {"big": "1"}}, "b": 4})
    job = farm.add("job", request_, slots)
    assert farm.core.check(job.shape) is None
    result = farm.cycle(trace=["job"])
    assert [(share.host, share.slots) for share in result.starts[0].allocation.hosts] == placed
    members = result.traces[0].members
    assert {member.outcome for member in members} == {"placed"}
    assert [member.plans[-1].hosts for member in members[:2]] == [("b",), ("a",)]
