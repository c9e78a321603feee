"""Shares of a GPU, and placement that strands as little as it can."""

import pytest

from slotwise.common.errors import InputError
from slotwise.farmfile.load import load_farm
from slotwise.farmfile.model import Farm
from slotwise.request.parser import parse_request
from slotwise.request.resolve import resolve
from slotwise.scheduler.core import Core
from slotwise.sim.engine import simulate
from slotwise.sim.scenario import load_scenario
from tests.scheduler.driver import Driver


def farm_of(gpus, farm="", slots=16):
    return Driver(farm, {"a": {"slots": slots, "gpu": gpus}})


def given(driver):
    """Runs a cycle: the numbers of the GPUs of each job that started."""
    return {
        start.job.id: dict(start.allocation.hosts[0].devices).get("gpu")
        for start in driver.cycle().starts
    }


def ask(driver, name, gpus, **more):
    driver.add(name, f"rusage[gpu={gpus}]", **more)
    return given(driver).get(name)


def test_shares_add_up_exactly_on_one_device():
    driver = farm_of(2)
    driver.add_many("tenth", 10, "rusage[gpu=0.1]")
    assert list(given(driver).values()) == [(0,)] * 10
    assert ask(driver, "whole", 1) == (1,)
    assert ask(driver, "least", 0.001) is None


def test_what_is_left_of_two_devices_does_not_add_up():
    driver = farm_of(2)
    assert [ask(driver, name, 0.6) for name in "xyz"] == [(0,), (1,), None]
    assert driver.message("z") == (
        "gpu: needs 0.6 on one host, and the most free on the 1 matching host is 0.4 now"
    )
    assert [(h.job.id, h.amount) for h in driver.explain("z").holders] == [("x", 0.6), ("y", 0.6)]
    assert ("a", "gpu", 1.2) in driver.in_use()
    assert driver.place("select[gpu>0.4]") is None
    driver.end("y")
    assert given(driver)["z"] == (1,)


@pytest.mark.parametrize(
    ("farm", "message"),
    [
        ("limits: {l: {per: user, max: {gpu: 0.6}}}", "limit l: 0.6 of 0.6 gpu in use, needs 0.2"),
        ("limits: {l: {per: host, max: {gpu: 30%}}}", "limit l on a: 0.6 of 0.6 gpu in use"),
        ("limits: {l: {hosts: a, max: {gpu: 0.7}}}", "limit l: 0.6 of 0.7 gpu in use"),
        ("queues: {default: {quota: {gpu: 0.75}}}", "quota default: 0.6 of 0.75 gpu in use"),
    ],
)
def test_limits_and_quota_count_shares(farm, message):
    driver = farm_of(2, farm)
    driver.add_many("j", 4, "rusage[gpu=0.2]")
    assert driver.started() == ["j1", "j2", "j3"]
    assert driver.message("j4").startswith(message)
    assert Farm.model_validate_json(driver.core.farm.model_dump_json()) == driver.core.farm


def test_reclaim_takes_only_what_frees_one_device_and_keeps_it_across_a_restart():
    driver = farm_of(
        2,
        "queues: {all: {}, own: {parent: all, quota: {gpu: 1}, reclaim: true},"
        " other: {parent: all, quota: {gpu: 1}}}",
    )
    shares = {"w": 0.7, "x": 0.7, "y": 0.3, "z": 0.3}
    held = {name: ask(driver, name, gpus, queue="other") for name, gpus in shares.items()}
    driver.at(1).add("owner", "rusage[gpu=0.6]", queue="own")
    (victim,) = driver.evicted()
    assert shares[victim] == 0.7
    driver.core = Core.restore(driver.core.snapshot())
    driver.add("sneak", "rusage[gpu=0.5]", queue="other")
    driver.end(victim)
    assert given(driver) == {"owner": held[victim]}


def test_an_earmark_that_was_stored_without_gpu_numbers_still_ends_in_a_start():
    driver = farm_of(1, "queues: {default: {preempt: true}}")
    ask(driver, "victim", 1)
    driver.at(1).add("urgent", "rusage[gpu=1]", priority=1)
    assert driver.evicted() == ["victim"]
    snapshot = driver.core.snapshot()
    snapshot.memory["hold/urgent"] = [[["a", [["gpu", 1], ["slots", 1]]]], []]
    driver.core = Core.restore(snapshot)
    assert driver.evicted() == []
    driver.end("victim")
    assert given(driver) == {"urgent": (0,)}


def test_shares_do_not_starve_a_job_that_needs_a_whole_device():
    driver = farm_of(1)
    ask(driver, "first", 0.5, limit=100)
    assert ask(driver, "whole", 1) is None
    assert ask(driver, "long", 0.25, limit=200) is None
    assert driver.reason("long") == "RESERVED"
    assert ask(driver, "short", 0.25, limit=50) == (0,)


def test_a_booking_leaves_the_free_devices_to_others():
    driver = farm_of(3, slots=4)
    ask(driver, "gone", 1), ask(driver, "busy", 2, slots=2, limit=100)
    driver.end("gone")
    assert ask(driver, "booked", 2) is None
    assert ask(driver, "endless", 1) == (0,)


@pytest.mark.parametrize(("common", "expected"), [(0.4, (1,)), (0.55, (0,))])
def test_the_device_is_picked_by_what_has_been_arriving(common, expected):
    driver = farm_of(2)
    assert (ask(driver, "x", 0.6), ask(driver, "y", 0.45)) == ((0,), (1,))
    driver.add_many("seen", 30, f"rusage[gpu={common}]")
    driver.end(*(f"seen{n}" for n in range(1, 31)))
    assert ask(driver, "small", 0.15) == expected


def test_a_job_with_no_gpu_leaves_slots_to_feed_the_gpus():
    driver = Driver("", {"a": {"slots": 8, "gpu": 2}, "b": {"slots": 32, "gpu": 1}})
    assert driver.place("rusage[gpu=1]", 4, host="a") == {"a": 4}
    assert driver.place("", 4) == {"b": 4}
    driver.host("c", slots=8)
    assert driver.place("", 4) == {"c": 4}


def test_a_scenario_takes_shares():
    lines = []
    scenario = """
    hosts: [{name: h, resources: {slots: 8, gpu: 1}}]
    tasks: [{name: t, array: 1-3, runs: 10, request: "rusage[gpu=0.46]"}]
    """
    simulate(load_scenario(scenario), tell=lines.append)
    assert [line["time"] for line in lines if line["event"] == "start"] == [0, 0, 10]


@pytest.mark.parametrize(
    ("request_", "slots", "farm", "cause"),
    [
        ("rusage[gpu=1.5]", 1, "", "neither a whole number of GPUs nor a share"),
        ("rusage[gpu=0.0001]", 1, "", "finer than a thousandth"),
        ("rusage[gpu=0.5/task]", 2, "", "can't be for each slot"),
        ("1*{rusage[gpu=0.5]} + 1*{rusage[gpu=1]}", 0, "", "only one member"),
        ("rusage[gpu=0.5]", 1, "resources: {gpu: {device: false}}", "no device"),
    ],
)
def test_a_share_that_has_no_meaning_is_refused(request_, slots, farm, cause):
    with pytest.raises(InputError, match=cause):
        resolve(parse_request(request_), slots, slots, load_farm(farm))


def test_a_reclaim_frees_one_whole_gpu_when_the_youngest_shares_are_on_two():
    farm = Driver(
        """
        queues:
          site: {}
          lender: {parent: site, quota: {gpu: 1}, reclaim: true}
          borrower: {parent: site, quota: {gpu: 1}}
        """,
        {"h": {"slots": 8, "gpu": 2}},
    )
    for batch in ("old a", "gone", "old b"), ("new b",), ("new a",):
        if batch == ("new a",):
            farm.end("gone")
        for name in batch:
            farm.add(name, "rusage[gpu=0.5]", queue="borrower")
        assert farm.started() == list(batch)
    farm.add("whole", "rusage[gpu=1]", queue="lender")

    # The two youngest would repay the loan, and leave half of each GPU in use.
    victims = farm.at(1).evicted()
    assert sorted(victims) == ["new a", "old a"]
    farm.end(*victims)
    assert farm.started() == ["whole"]
