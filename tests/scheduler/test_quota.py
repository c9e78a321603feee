from collections import Counter

import pytest

from tests.scheduler.driver import Driver


def tree(a="", b="", more=""):
    return f"""queues:
  top: {{}}
  a: {{parent: top, quota: {{slots: 4}}, {a}}}
  b: {{parent: top, quota: {{slots: 6}}, {b}}}
  {more}
"""


def takes(farm, queue, request=""):
    farm.add_many(f"{queue}{farm.now_ms}-", 30, request, queue=queue)
    return len(farm.started())


@pytest.mark.parametrize(
    ("farm_file", "slots"),
    [
        (tree(), 10),
        (tree(a="borrow: {slots: 1}"), 5),
        (tree(b="lend: {slots: 2}"), 6),
        (tree(a="borrow: {slots: 3}", b="lend: {slots: 0}"), 4),
        (tree(more="apart: {quota: {slots: 9}}"), 10),
        (tree(more="child: {parent: b, quota: {slots: 3}, lend: {slots: 1}}"), 11),
    ],
)
def test_a_queue_borrows_what_its_tree_leaves_idle_within_borrow_and_lend(farm_file, slots):
    assert takes(Driver(farm_file, {"h": 99}), "a") == slots


def test_quota_that_is_in_use_is_not_lent_and_what_is_kept_stays_available():
    farm = Driver(tree(b="lend: {slots: 5}"), {"h": 99})
    assert (takes(farm, "a"), takes(farm, "b")) == (9, 1)
    views = {view.name: view for view in farm.core.queues(0)}
    assert (views["a"].borrowed, views["top"].used) == ({"slots": 5}, {"slots": 10})


def test_a_resource_that_no_quota_in_the_tree_names_is_not_limited():
    farm = Driver(tree(), {"h": {"slots": 99, "mem": 10_000}})
    assert takes(farm, "a", "rusage[mem=1000]") == 10


def test_a_deleted_queues_quota_cannot_be_borrowed():
    farm = Driver(tree(more="gone: {parent: top, quota: {slots: 9}}"), {"h": 99})
    farm.configure(tree())
    assert takes(farm, "a") == 10


def served(farm):
    return Counter(start.job.shape.queue for start in farm.cycle().starts)


def test_competing_queues_share_by_weight():
    farm = Driver("queues: {a: {weight: 3}, b: {}}", {"h": 12})
    for queue in "ab":
        farm.add_many(queue, 20, queue=queue)
    assert served(farm) == {"a": 9, "b": 3}


def test_competing_queues_are_levelled_on_their_dominant_resources():
    queues = "queues: {a: {strategy: best_effort}, b: {strategy: best_effort}}"
    farm = Driver(queues, {"h": {"slots": 9, "mem": 18}})
    farm.add_many("a", 9, "rusage[mem=4]", queue="a")
    farm.add_many("b", 9, "rusage[mem=1/job]", 3, queue="b")
    assert served(farm) == {"a": 3, "b": 2}


def test_a_queue_with_quota_to_spare_goes_before_one_that_would_borrow():
    farm = Driver(tree(a="weight: 100"), {"h": 10})
    for queue in "ab":
        farm.add_many(queue, 20, queue=queue)
    assert served(farm) == {"a": 4, "b": 6}


def test_borrowers_cannot_starve_a_wide_task_that_is_within_its_own_quota():
    farm = Driver(tree(), {"h": 99})
    farm.add("own", slots=2, queue="b")
    farm.add_many("small", 50, queue="a")
    farm.cycle()
    farm.add("wide", slots=6, queue="b")
    farm.at(1).end("small1")
    assert farm.started() == ["small9"]
    farm.at(2).end("own")
    for number in range(2, 6):
        assert farm.started() == [] and farm.reason("wide") == "QUOTA"
        farm.end(f"small{number}")
    assert farm.started() == ["wide"]
