"""Begin times and maintenance windows."""

from slotwise.scheduler.events import Window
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


FANS = (Window(100_000, 200_000, "new fans"),)


def test_what_ends_before_a_window_starts_and_the_rest_goes_elsewhere_or_waits_for_its_end():
    pool = Driver(hosts={"a": {"slots": 3, "windows": FANS}, "b": 1})
    pool.add("long", limit=101)
    pool.add("longer", limit=600)
    pool.add("endless")
    pool.add("short", limit=100)

    assert pool.starts() == {"long": {"b": 1}, "short": {"a": 1}}
    assert pool.reason("longer") == "MAINTENANCE"
    assert pool.message("longer") == (
        "with a time limit of 10m it could run into maintenance of a (new fans), "
        "which begins in 1m40s and lasts 1m40s"
    )
    assert pool.explain("endless").ruled_out[0].part == "a maintenance window"
    pool.at(150).end("short")
    assert pool.started() == []
    assert pool.explain("longer").message.endswith("(new fans) is under way, and ends in 50s")
    assert pool.core.next_wake_ms() == 200_000
    assert pool.at(200).started() == ["longer", "endless"]
    assert pool.core.next_wake_ms() is None


def test_a_job_that_could_not_finish_before_a_window_keeps_no_room_from_those_that_can():
    pool = Driver(hosts={"a": {"slots": 2, "windows": FANS}})
    pool.add("first", limit=50)
    pool.add("wide", slots=2, limit=60)
    pool.add("narrow", limit=90)

    assert pool.started() == ["first", "narrow"]


def test_a_job_whose_victims_are_slow_to_exit_does_not_start_into_a_window():
    pool = Driver("queues: {default: {preempt: true}}", {"a": {"slots": 1, "windows": FANS}})
    pool.add("victim", limit=100)
    pool.started()
    pool.at(1).add("urgent", limit=90, priority=1)
    assert pool.evicted() == ["victim"]

    pool.at(30).end("victim")

    assert pool.started() == [] and pool.reason("urgent") == "MAINTENANCE"
