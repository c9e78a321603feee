"""What may pass a task that does not fit."""

import pytest

from tests.scheduler.driver import Driver


def blocked(strategy="backfill", limit=100):
    """Of 6 slots 3 are busy, and `wide` needs 5."""
    farm = Driver(f"queues: {{default: {{strategy: {strategy}}}}}", {"h": 6})
    farm.add("running", slots=3, limit=limit)
    farm.add("wide", slots=5, limit=100)
    farm.cycle()
    return farm


@pytest.mark.parametrize(
    ("strategy", "slots", "limit", "starts"),
    [
        ("backfill", 3, 100, True),
        ("backfill", 3, 101, False),
        ("backfill", 1, 101, True),
        ("backfill", 2, 0, False),
        ("backfill", 1, 0, True),
        ("best_effort", 3, 0, True),
        ("strict", 1, 1, False),
    ],
)
def test_the_strategy_says_what_passes_a_parked_task(strategy, slots, limit, starts):
    assert bool(blocked(strategy).place(slots=slots, limit=limit)) == starts


def test_the_spare_room_of_a_reservation_is_given_out_only_once():
    farm = blocked()
    farm.add_many("endless", 3)
    assert farm.started() == ["endless1"]


def test_a_reservation_is_due_at_the_earliest_time_that_limits_allow():
    farm = Driver(hosts={"a": 4, "b": 4, "c": 4})
    for host, limit in zip("abc", (300, 100, 200), strict=True):
        farm.place(slots=4, limit=limit, host=host)
    farm.add("gang", slots=8)
    farm.cycle()
    why = farm.explain("gang")
    assert (why.reserved_start_ms, why.reserved_hosts) == (200_000, ("b", "c"))


def test_a_reservation_of_unknown_time_holds_only_its_hosts_and_moves_to_better_ones():
    farm = Driver(hosts={"a": 4, "b": 4})
    farm.add_many("a", 2, host="a")
    farm.add_many("b", 2, host="b")
    farm.add("wide", "span[hosts=1]", 4)
    farm.add("for a", host="a")
    farm.add("for b", host="b")
    assert farm.started()[4:] == ["for b"]
    why = farm.explain("wide")
    assert (why.reserved_start_ms, why.reserved_hosts) == (None, ("a",))
    farm.end("b1", "b2")
    assert farm.started() == ["for a"]
    assert farm.explain("wide").reserved_hosts == ("b",)


def test_a_reservation_covers_licences():
    farm = Driver("resources: {lic: {shared: 2}}", {"h": 8})
    farm.add("holder", "rusage[lic=1]", limit=100)
    farm.add("both", "rusage[lic=2]")
    farm.add("long", "rusage[lic=1]", limit=200)
    farm.add("short", "rusage[lic=1]", limit=50)
    farm.add("unlicensed")
    assert farm.started() == ["holder", "short", "unlicensed"]


def test_a_reservation_binds_the_queues_that_are_served_after_its_own():
    farm = Driver("queues: {other: {}}", {"h": 4})
    farm.place(slots=2, limit=100, queue="other")
    farm.add("wide", slots=4)
    assert farm.place(limit=200, queue="other") is None


@pytest.mark.parametrize(
    ("farm_file", "slots"),
    [
        ("", 7),
        ("limits: {ann: {users: [ann], max: {slots: 6}}}", 5),
        ("queues: {default: {quota: {slots: 6}}}", 5),
    ],
    ids=["too big", "limit", "quota"],
)
def test_a_task_that_room_alone_would_not_start_reserves_nothing(farm_file, slots):
    farm = Driver(farm_file, {"h": 6})
    farm.add("running", slots=3, limit=100, user="ann")
    farm.add("first", slots=slots, user="ann")
    farm.add("endless", slots=3)
    assert farm.started() == ["running", "endless"]
    assert farm.explain("first").reserved_hosts == ()


def seconds_until_wide_starts(queue, limit, step=1, most=300):
    """A small task arrives each step and runs for three, so the hosts are never idle."""
    farm, ends = Driver(f"queues: {{default: {{{queue}}}}}", {"a": 4, "b": 4}), {}
    for tick in range(most):
        farm.at(tick * step).end(*ends.pop(tick, ()))
        farm.add(f"small{tick}", limit=limit * step, user="small")
        if tick == 5:
            farm.add("wide", slots=8, limit=100 * limit * step, user="wide")
        ends[tick + 3] = farm.started()
        if "wide" in ends[tick + 3]:
            return (tick - 5) * step
    return None


@pytest.mark.parametrize("limit", [3, 0])
@pytest.mark.parametrize("queue", ["strategy: backfill", "strategy: strict", "order: fair"])
def test_a_wide_task_starts_despite_an_endless_stream_of_small_ones(queue, limit):
    assert seconds_until_wide_starts(queue, limit) <= 3


def test_that_stream_does_starve_it_under_best_effort():
    assert seconds_until_wide_starts("strategy: best_effort", 3) is None
