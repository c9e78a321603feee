"""Which failures set a bot aside, for whom, and for how long."""

from slotwise.backend.state.suspects import Suspects
from slotwise.scheduler.events import Job, Shape

SPELL_MS = 1000


def job(user, task="", avoid=()):
    return Job(f"r{task}", Shape(user=user, avoid=avoid), task=f"{user}{task}")


def fail_then_succeed_elsewhere(suspects, user, count=3):
    for task in range(count):
        suspects.note_failure("bad", job(user, task), 0)
    for task in range(count):
        suspects.note_success("good", job(user, task, ("bad",)), 0)


def users(suspects, bot="bad"):
    return [streak.user for streak in suspects.against(bot)]


def test_one_user_closes_a_bot_only_to_themselves_and_two_to_all_until_anything_succeeds():
    suspects = Suspects(SPELL_MS, lambda bot: None)
    fail_then_succeed_elsewhere(suspects, "ann", count=200)
    fail_then_succeed_elsewhere(suspects, "bo", count=2)
    assert users(suspects) == ["ann"] and not suspects.for_everyone("bad")

    fail_then_succeed_elsewhere(suspects, "cy")
    assert users(suspects) == ["ann", "cy"] and suspects.for_everyone("bad")

    suspects.note_success("bad", job("di"), 0)
    assert users(suspects) == ["ann", "cy"] and not suspects.for_everyone("bad")


def test_tasks_that_fail_everywhere_or_now_and_then_set_nothing_aside():
    suspects = Suspects(SPELL_MS, lambda bot: None)
    for task in range(100):
        for user in ("ann", "bo"):
            suspects.note_failure("bad", job(user, task), 0)
            suspects.note_failure("good", job(user, task, ("bad",)), 0)
        suspects.note_failure("bad", job("flaky", task), 0)
        suspects.note_success("bad", job("flaky"), 0)
        suspects.note_success("good", job("flaky", task, ("bad",)), 0)
        assert users(suspects) == users(suspects, "good") == []


def test_without_retries_a_long_streak_counts_once_the_users_other_tasks_succeed():
    suspects = Suspects(SPELL_MS, lambda bot: None)
    for user in ("ann", "bo"):
        for task in range(20):
            suspects.note_failure("bad" if task % 2 else "worse", job(user, task), 0)
        for _ in range(3):
            assert user not in users(suspects)
            suspects.note_success("good", job(user), 0)

    assert users(suspects) == users(suspects, "worse") == ["ann", "bo"]
    assert not suspects.for_everyone("bad")


def test_a_bot_is_tried_again_and_one_result_decides():
    changed = []
    suspects = Suspects(SPELL_MS, changed.append)
    fail_then_succeed_elsewhere(suspects, "ann")

    for due_ms in (1000, 3000, 7000):
        assert users(suspects) == ["ann"] and suspects.deadlines.next_ms() == due_ms
        changed.clear()
        suspects.review(*suspects.deadlines.take_due(due_ms, 9), due_ms)
        assert users(suspects) == [] and changed == ["bad"]
        suspects.note_failure("bad", job("ann"), due_ms)

    suspects.note_success("bad", job("ann"), 8000)
    suspects.note_failure("bad", job("ann"), 8000)
    assert users(suspects) == []
