"""A compound that fits starts, and one is called too big only when that is proved."""

import itertools
import random
from collections import Counter

import pytest

from slotwise.scheduler.events import Shape
from slotwise.scheduler.placement import compound
from tests.scheduler.driver import Driver

ONE_SLOT_HOSTS = {name: {"slots": 1, "mem": n * 1024} for name, n in [("a", 8), ("b", 4), ("c", 2)]}


def of_sizes(sizes, unit=""):
    return " + ".join(f"1*{{rusage[mem={size}{unit}]}}" for size in sizes)


@pytest.mark.parametrize("sizes", list(itertools.permutations([2, 4, 8])), ids=str)
def test_a_compound_starts_in_whatever_order_its_members_are_written(sizes):
    placed = Driver(hosts=ONE_SLOT_HOSTS).place(of_sizes(sizes, "G"))
    assert list(placed) == [{8: "a", 4: "b", 2: "c"}[size] for size in sizes]


def test_so_does_one_whose_member_selects_by_what_another_takes():
    members = ["1*{rusage[mem=50]}", "1*{select[mem>60]}"]
    for order in (members, members[::-1]):
        assert Driver(hosts={"a": {"mem": 100}}).place(" + ".join(order)) == {"a": 2}


def test_so_does_one_of_the_most_members_that_each_need_a_host_of_their_own():
    hosts = {f"h{n:02}": {"slots": 1, "mem": 64 - n} for n in range(64)}
    assert len(Driver(hosts=hosts).place(of_sizes(range(1, 65)))) == 64


SPANS = {
    "": lambda buckets, racks: True,
    "span[hosts=1]": lambda buckets, racks: len(buckets) == 1,
    "span[ptile=1]": lambda buckets, racks: max(buckets) == 1,
    "span[ptile=2]": lambda buckets, racks: sorted(buckets) in ([1], [2], [1, 2]),
    "same[rack]": lambda buckets, racks: len(racks) == 1,
    "cu[type=rack:maxcus=1]": lambda buckets, racks: len(racks) == 1,
}


def fits_by_brute_force(hosts, members):
    def ways(slots, span):
        for names in itertools.combinations_with_replacement(hosts, slots):
            racks = {hosts[name]["labels"]["rack"] for name in names}
            if SPANS[span](list(Counter(names).values()), racks):
                yield names

    for choice in itertools.product(*(ways(slots, span) for slots, _, span in members)):
        slots, memory = Counter(), Counter()
        for names, (_, each, _) in zip(choice, members, strict=True):
            slots.update(names)
            memory.update(names * each)
        if all(slots[n] <= hosts[n]["slots"] and memory[n] <= hosts[n]["mem"] for n in hosts):
            return True
    return False


def test_it_starts_or_is_too_big_just_as_trying_every_placement_says():
    rng, outcomes = random.Random(0), Counter()
    for _ in range(150):
        hosts = {
            name: {
                "slots": rng.randint(1, 3),
                "mem": rng.randint(3, 9),
                "labels": {"rack": rng.choice("xy")},
            }
            for name in "abcd"
        }
        members = [(rng.randint(1, 3), rng.randint(1, 4), rng.choice([*SPANS])) for _ in range(3)]
        farm = Driver(hosts=hosts)
        farm.add("job", " + ".join(f"{n}*{{rusage[mem={m}] {span}}}" for n, m, span in members))
        outcome = "starts" if farm.started() else farm.reason("job")
        assert outcome == ("starts" if fits_by_brute_force(hosts, members) else "TOO_BIG"), members
        outcomes[outcome] += 1
    assert min(outcomes["starts"], outcomes["TOO_BIG"]) > 25


def test_a_search_that_is_cut_short_says_so_and_holds_up_nothing():
    # No host has room for three of the 21 members, but only trying every way could show that.
    farm = Driver(hosts={f"h{n}": {"slots": 4, "mem": 280 + n} for n in range(10)})
    job = farm.add("job", of_sizes(range(100, 121)))
    farm.add("other")
    assert farm.started() == ["other"]
    assert farm.reason("job") == "SEARCH_CUT_SHORT" and "21 members" in farm.message("job")
    assert farm.core.check(job.shape) is None


def test_too_little_in_all_is_proof_without_a_search(monkeypatch):
    monkeypatch.setattr(compound, "MAX_STEPS", 0)
    core = Driver(hosts=ONE_SLOT_HOSTS).core
    assert core.check(Shape(of_sizes([8, 4, 4], "G"))).reason == "TOO_BIG"


def test_too_big_does_not_blame_slots_of_which_there_are_enough():
    farm = Driver(hosts={"large": {"mem": 8}, "small": {"mem": 4}})
    farm.add("both", "1*{rusage[mem=5]} + 1*{rusage[mem=8]}")
    farm.cycle()
    assert farm.reason("both") == "TOO_BIG"
    assert farm.message("both").startswith("each of its 2 members fits alone, but not all together")
