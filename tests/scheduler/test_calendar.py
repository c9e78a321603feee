"""Begin times and maintenance windows."""

from tests.scheduler.driver import Driver


def test_jobs_wait_for_their_begin_time_in_one_group_and_hold_up_nobody():
    pool = Driver("queues: {default: {strategy: strict}}", {"a": 2})
    pool.add_many("late", 3, not_before_ms=60_000)
    pool.add("now")

    assert pool.started() == ["now"]
    assert (pool.reason("late3"), pool.message("late3")) == (
        "BEGIN_TIME",
        "its begin time is in 1m",
    )
    assert pool.core.group_of("late1") == pool.core.group_of("late3")
    assert pool.core.next_wake_ms() == 60_000
    assert pool.at(59.999).started() == []
    assert pool.at(60).started() == ["late1"]
