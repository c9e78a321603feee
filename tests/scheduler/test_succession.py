"""Which jobs may be lined up for a running job's room, and how they take it over."""

import pytest

from slotwise.scheduler import events
from tests.scheduler.driver import Driver


def followers(farm, name, most=3):
    found = farm.core.followers(name, most, farm.now_ms)
    return found and [job.id for job in found]


def full(text="", count=9, slots=1, **job):
    farm = Driver(text, {"a": slots})
    farm.add_many("j", count, **job)
    farm.cycle()
    return farm


def test_a_job_in_line_is_pending_until_it_takes_over_or_returns():
    farm = full(count=4)
    assert followers(farm, "j1", 2) == ["j2", "j3"]
    farm.apply(events.JobsLinedUp(("j2", "j3")))
    assert farm.reason("j2") == farm.explain("j2").reason == "LINED_UP"
    assert followers(farm, "j1") == ["j4"]
    used = farm.in_use()
    farm.apply(events.JobEnded("j1", heir="j2"))
    assert farm.core.job("j2").running and farm.in_use() == used and not farm.started()
    farm.apply(events.JobReturned("j3"))
    farm.end("j2")
    assert farm.started() == ["j3"]


def test_none_follows_while_it_fits_elsewhere():
    farm = full(count=2)
    farm.apply(events.JobsLinedUp(("j2",)))
    assert followers(farm, "j1") == []
    farm.host("b")
    assert not farm.started() and followers(farm, "j1") is None


@pytest.mark.parametrize(
    ("rival", "expected"),
    [
        ({"priority": 1}, None),
        ({"priority": 1, "slots": 2}, None),
        ({"priority": 1, "request": "select[sparc]"}, ["j3", "j4", "j5"]),
        ({"priority": 200}, ["j3", "j4", "j5"]),
        ({"user": "bo", "sequence": 3, "queued_at_ms": 0}, ["j3", "j4"]),
    ],
)
def test_only_those_follow_that_go_before_every_rival(rival, expected):
    farm = full(slots=2, count=20)
    farm.add("rival", **rival)
    farm.cycle()
    assert followers(farm, "j1") == expected


def test_with_a_rival_half_stay_queued_to_keep_their_place():
    farm = full(count=5)
    farm.add("rival", priority=200)
    assert followers(farm, "j1") == ["j2", "j3"]


@pytest.mark.parametrize(
    ("text", "ours", "theirs"),
    [
        ("queues: {default: {order: fair}}", {"user": "ann"}, {"user": "bo"}),
        ("queues: {x: {}, y: {}}", {"queue": "x"}, {"queue": "y"}),
    ],
)
def test_a_room_passes_on_only_within_a_fair_share(text, ours, theirs):
    farm = full(text, slots=4, count=20, **ours)
    farm.add_many("r", 20, **theirs)
    for leaving, starting in ("j1", "r1"), ("j2", "r2"):
        assert followers(farm, leaving) is None
        farm.end(leaving)
        assert farm.started() == [starting]
    assert followers(farm, "j3", 1) == ["j5"] and followers(farm, "r1", 1) == ["r3"]


def test_a_throttled_array_follows_itself():
    farm = full(slots=4, array="7", throttle=1)
    assert followers(farm, "j1", 1) == ["j2"]


def test_none_follows_while_room_is_earmarked():
    farm = full("queues: {default: {preempt: true, min_runtime: 0}}", slots=2)
    farm.at(1).add("urgent", priority=1)
    assert len(farm.evicted()) == 1
    assert followers(farm, "j1") is followers(farm, "j2") is None
