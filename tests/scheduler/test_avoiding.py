"""Keeping off the hosts on which a job failed, and those that are set aside."""

from dataclasses import replace

import pytest

from slotwise.scheduler.events import HostSet, Window
from tests.scheduler.driver import Driver, make_host


def test_a_retry_waits_for_a_busy_host_until_that_is_drained():
    pool = Driver(hosts={"bad": 1, "good": 1})
    assert pool.place(host="good") == {"good": 1}
    pool.add("retry", avoid=("bad",))

    assert pool.started() == []
    assert pool.explain("retry").ruled_out[0].part == "an earlier failure there"
    pool.host("good", slots=1, accepting=False)
    assert pool.starts() == {"retry": {"bad": 1}}


@pytest.mark.parametrize(
    ("other", "asks"),
    [
        ({"slots": 1}, {"slots": 2}),
        ({"mem": 10}, {"request": "rusage[mem=20]"}),
        ({"mem": 50}, {"request": "1*{rusage[mem=40]} + 1*{rusage[mem=40]}"}),
        ({"windows": (Window(0),)}, {}),
        ({}, {"host": "bad"}),
    ],
)
def test_a_retry_goes_back_if_the_other_hosts_could_never_hold_it(other, asks):
    pool = Driver(hosts={"bad": {"mem": 50}, "other": other})
    assert "bad" in pool.place(avoid=("bad",), **asks)


def test_a_host_is_set_aside_for_some_users_or_for_all_and_never_strands_a_job():
    pool, bad = Driver(hosts={"good": 1}), make_host("bad", 9)
    pool.apply(HostSet(replace(bad, set_aside_for=("ann",))))

    assert pool.place(user="ann", avoid=("good",)) == {"good": 1}
    assert pool.place(user="ann") is None
    assert pool.place(user="ann", host="bad") == pool.place(user="bo") == {"bad": 1}
    pool.apply(HostSet(replace(bad, set_aside=True)))
    assert pool.place(user="bo") is None
    pool.apply(HostSet(bad))
    assert len(pool.started()) == 2


def test_a_preference_ranks_the_hosts_that_have_room_and_never_makes_a_job_wait():
    has = {"none": (), "one": ("a",), "two": ("b", "a")}
    pool = Driver(hosts={name: {"slots": 1, "labels": {"has": has[name]}} for name in has})
    preferences = (("has", ("a",)), ("has", ("b",)), ("unknown", ("c",)))
    placed = [pool.place(preferences=preferences) for _ in has]
    assert placed == [{"two": 1}, {"one": 1}, {"none": 1}]


@pytest.mark.parametrize("unusable", [{"set_aside": True}, {"windows": (Window(0),)}])
def test_a_host_that_could_never_hold_a_job_is_ruled_out_by_its_size(unusable):
    pool = Driver(hosts={"large": {"mem": 50}})
    pool.apply(HostSet(replace(make_host("small", mem=10), **unusable)))
    assert pool.place("rusage[mem=40]") == {"large": 1}
    pool.add("next", "rusage[mem=40]")

    assert [(one.part, one.hosts) for one in pool.explain("next").ruled_out] == [
        ("free mem < 40M", 2)
    ]
