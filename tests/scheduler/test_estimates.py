"""When a waiting job is likely to start."""

from slotwise.scheduler.estimate.forward import TOO_FAR, estimate_start
from slotwise.scheduler.estimate.run_times import RunTimes
from slotwise.scheduler.events import Shape, Window
from tests.scheduler.driver import Driver


def estimate(pool, name, *learned, **more):
    run_times = RunTimes()
    for user, limit, ran in learned:
        run_times.add(Shape(user=user, time_limit_ms=limit * 1000), ran * 1000)
    pool.cycle()
    before = pool.core.snapshot()
    start_ms, note = estimate_start(before, run_times, name, pool.now_ms, **more)
    assert pool.core.snapshot() == before
    return start_ms and start_ms / 1000, note


def test_jobs_ahead_run_as_long_as_their_likes_did_or_else_to_their_limits():
    pool = Driver(hosts={"a": 1})
    pool.add_many("j", 3, limit=1000, user="ann")
    history = [("ann", 1000, ran) for ran in (10, 20, 300)] + [("bo", 1000, 1), ("ann", 5, 5)]

    assert estimate(pool, "j3") == (2000, "from time limits, if nothing new goes ahead of it")
    assert estimate(pool, "j3", *history)[0] == 20 + 20
    assert estimate(pool.at(25), "j3", *history)[0] == 300 + 20
    assert estimate(pool.at(400), "j3", *history)[0] == 1000 + 20
    assert estimate(pool, "j3", is_out_of_time=lambda: True) == (None, TOO_FAR)


def test_windows_and_begin_times_count():
    pool = Driver(hosts={"a": {"windows": (Window(10_000, 90_000),)}})
    pool.add("long", limit=20)
    pool.add("late", limit=20, not_before_ms=500_000)

    assert [estimate(pool, name)[0] for name in ("long", "late")] == [90, 500]


def test_where_it_cannot_know_it_says_why():
    pool = Driver(hosts={"a": 1})
    pool.add_many("j", 2)
    pool.add("huge", slots=2)

    start, note = estimate(pool, "j2")
    assert start is None and "no time limit" in note
    assert estimate(pool, "j2", ("", 0, 40))[0] == 40
    start, note = estimate(pool, "huge")
    assert start is None and note.startswith("waiting alone will not start it: slots: needs 2")
