"""The orders `fair` and `adaptive`."""

import pytest

from slotwise.scheduler import events
from slotwise.scheduler.core import Core
from tests.scheduler.driver import Driver

FAIR = "queues: {default: {order: fair}}\nscheduler: {fair_half_life: 100}"
ADAPTIVE = "queues: {default: {order: adaptive}}"
HOUR = 3600


def ran(farm, start, end, *, finished=True, **shape):
    farm.at(start).add("past", **shape)
    assert farm.started() == ["past"]
    farm.at(end).apply(events.JobEnded("past", finished))


def order_of(farm, *users):
    for user in users:
        farm.add(user, user=user)
    return farm.started()


@pytest.mark.parametrize(("later", "order"), [(100, ["bo", "ann"]), (400, ["ann", "bo"])])
def test_fair_puts_the_least_recent_use_first_and_use_decays(later, order):
    farm = Driver(FAIR, {"h": 8})
    ran(farm, 0, 100, slots=8, user="ann")
    ran(farm, later, later + 100, slots=1, user="bo")
    assert order_of(farm, "ann", "bo", "cy") == ["cy", *order]


def test_fair_takes_users_in_turn_within_one_cycle_and_within_a_priority():
    farm = Driver(FAIR, {"h": 6})
    farm.add_many("ann", 5, user="ann")
    farm.add_many("bo", 5, user="bo")
    farm.add_many("urgent", 2, user="ann", priority=1)
    assert farm.started() == ["urgent1", "urgent2", "bo1", "bo2", "ann1", "bo3"]


@pytest.mark.parametrize(("weights", "shares"), [("{}", (4, 4)), ("{ann: 3}", (6, 2))])
def test_fair_counts_what_a_user_holds_now_over_their_weight(weights, shares):
    farm_file = f"queues: {{default: {{order: fair}}}}\nscheduler: {{fair_weights: {weights}}}"
    farm = Driver(farm_file, {"h": 8})
    ran(farm, 0, 60, slots=8, user="ann")
    for user in ("ann", "bo"):
        farm.add_many(user, 16, limit=7 * 24 * HOUR, user=user)
    users = [start.job.shape.user for start in farm.cycle().starts]
    assert (users.count("ann"), users.count("bo")) == shares


@pytest.mark.parametrize("farm_file", [FAIR, ADAPTIVE])
def test_what_an_order_has_learnt_survives_a_restore(farm_file):
    farm = Driver(farm_file, {"h": 8})
    ran(farm, 0, 100, user="ann")
    farm.core = Core.restore(farm.core.snapshot())
    assert order_of(farm, "ann", "bo") == ["bo", "ann"]


def test_adaptive_puts_short_and_narrow_tasks_first():
    farm = Driver(ADAPTIVE, {"h": 99})
    farm.add("long", limit=10 * HOUR)
    farm.add("wide", slots=16, limit=HOUR)
    farm.add("small", limit=HOUR)
    farm.add("urgent", slots=16, limit=10 * HOUR, priority=1)
    assert farm.started() == ["urgent", "small", "wide", "long"]


@pytest.mark.parametrize("limit", [0, HOUR])
def test_adaptive_learns_from_runs_that_finished(limit):
    farm = Driver(ADAPTIVE, {"h": 8})
    ran(farm, 0, 1000, user="slow", limit=limit)
    ran(farm, 1000, 1100, user="quick", limit=limit)
    for _ in range(20):
        ran(farm, 1100, 1100, user="slow", limit=limit, finished=False)
    farm.add("slow", user="slow", limit=limit)
    farm.add("quick", user="quick", limit=limit)
    assert farm.started() == ["quick", "slow"]


def test_adaptive_starts_a_huge_task_though_tiny_ones_always_wait():
    farm = Driver(ADAPTIVE, {"h": 1000})
    farm.add("huge", slots=1000, limit=30 * 24 * HOUR)
    for hour in range(3 * 24):
        farm.at(hour * HOUR).add("tiny", limit=10)
        if farm.started() != ["tiny"]:
            break
        farm.end("tiny")
    assert hour > 0 and farm.core.job("huge").running
