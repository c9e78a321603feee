"""The demand that more hosts could serve."""

import pytest

from slotwise.scheduler.events import QueueStopped
from tests.scheduler.driver import Driver


def finish(survey):
    try:
        while True:
            next(survey)
    except StopIteration as end:
        return end.value


def demand(driver):
    driver.cycle()
    found = finish(driver.core.survey_unmet_demand())
    return [{name: n for name, n in part.items() if n} for part in (found.unmet, found.unmatched)]


LICENCES = "resources: {vcs: {shared: 3}}"
CASES = {
    "no cap": ("", {}, 10),
    "licence": (LICENCES, {"request": "rusage[vcs=1]"}, 3),
    "more than the licences": (LICENCES, {"request": "rusage[vcs=4]"}, 0),
    "an alternative": (LICENCES, {"request": "rusage[vcs=1 || mem=0]"}, 10),
    "limit": ("limits: {each: {per: user, max: {slots: 4}}}", {}, 4),
    "limit on tasks": ("limits: {few: {max: {tasks: 5}}}", {}, 5),
    "limit per host": ("limits: {each: {per: host, max: {slots: 1}}}", {}, 10),
    "shut out of every host": ("limits: {each: {per: host, max: {slots: 0}}}", {}, 0),
    "quota": ("queues: {default: {quota: {slots: 6}}}", {}, 6),
    "throttle": ("", {"array": "a", "throttle": 2}, 2),
    "begin time": ("", {"not_before_ms": 10**9}, 0),
    "one named host": ("", {"host": "absent"}, 0),
    "no such queue": ("", {"queue": "gone"}, 0),
}


@pytest.mark.parametrize("slots", [0, 1], ids=["no hosts", "one host"])
@pytest.mark.parametrize(("farm", "job", "could_run"), CASES.values(), ids=CASES)
def test_it_is_just_what_more_hosts_then_start(farm, job, could_run, slots):
    driver = Driver(farm, {"h": 1} if slots else {})
    driver.add_many("j", 10, **job)
    more = max(0, could_run - slots)
    assert demand(driver) == [{"slots": more, "tasks": more} if more else {}, {}]

    for number in range(12):
        driver.host(f"new{number}", slots=1)
    assert len(driver.cycle().starts) == more
    assert demand(driver) == [{}, {}]


def test_unlike_jobs_share_the_licences_that_are_left_by_priority():
    driver = Driver(LICENCES)
    driver.add_many("small", 5, "rusage[vcs=1, mem=1G]")
    driver.add_many("urgent", 2, "rusage[vcs=1, gpu=2]", slots=4, priority=1)
    assert demand(driver)[0] == {"slots": 9, "tasks": 3, "gpu": 4, "mem": 1024}


def test_shares_of_a_gpu_add_up_as_fractions():
    driver = Driver("limits: {few: {max: {gpu: 1}}, each: {per: host, max: {gpu: 1}}}")
    driver.add_many("j", 5, "rusage[gpu=0.3]")
    assert demand(driver)[0] == {"slots": 3, "tasks": 3, "gpu": 0.9}


def test_a_stopped_queue_and_what_is_stuck_in_a_strict_one_are_left_out():
    driver = Driver(LICENCES + "\nqueues: {default: {strategy: strict}, off_duty: {}}")
    driver.apply(QueueStopped("off_duty"))
    driver.add("stopped", queue="off_duty")
    driver.add_many("a", 4, "rusage[vcs=1]")
    driver.add("behind")
    assert demand(driver)[0] == {"slots": 3, "tasks": 3}


def test_work_for_another_kind_of_host_is_counted_apart():
    driver = Driver("", {"h": 4})
    driver.add("more of the same", "span[ptile=4]", slots=8)
    driver.add("bigger", "span[hosts=1]", slots=16)
    driver.add("with a gpu", "rusage[gpu=1]")
    driver.add("elsewhere", constraints=(("os", ("plan9",)),))
    assert demand(driver) == [{"slots": 8, "tasks": 1}, {"slots": 18, "tasks": 3, "gpu": 1}]


def test_the_scheduler_goes_on_between_its_steps_and_a_new_farm_ends_it():
    driver = Driver("")
    driver.add_many("alike", 1000)
    driver.add("other", slots=2)
    assert len(list(driver.core.survey_unmet_demand())) == 4

    surveys = [driver.core.survey_unmet_demand() for _ in range(2)]
    for survey in surveys * 2:
        next(survey)
    driver.end("other")
    assert finish(surveys[0]).unmet["slots"] == 1000
    driver.configure(LICENCES)
    assert finish(surveys[1]) is None


RESERVED = {
    "the shared resource vcs": (LICENCES, "rusage[vcs=1]"),
    "the slots of quota default": (LICENCES + "\nqueues: {default: {quota: {slots: 5}}}", ""),
    "the slots of limit few": (LICENCES + "\nlimits: {few: {max: {slots: 5}}}", ""),
}


@pytest.mark.parametrize("what", RESERVED)
def test_no_host_frees_what_is_reserved_for_a_job_that_lacks_licences(what):
    farm, request = RESERVED[what]
    driver = Driver(farm, {"h": 16})
    driver.add("holder", "rusage[vcs=1]", limit=60)
    driver.cycle()
    driver.add("booked", "rusage[vcs=3]", slots=4)
    driver.add("long", request, slots=2)
    assert demand(driver) == [{}, {}]
    assert driver.reason("long") == "RESERVED" and driver.message("long").endswith(what)
    driver.host("new", slots=16)
    assert not driver.cycle().starts


def test_a_job_counts_if_only_hosts_are_reserved():
    driver = Driver("", {"h": 4})
    driver.add("holder", limit=60)
    driver.cycle()
    driver.add("booked", slots=4)
    driver.add("long")
    assert demand(driver)[0] == {"slots": 5, "tasks": 2}
    assert driver.reason("long") == "RESERVED" and "includes" not in driver.message("long")
