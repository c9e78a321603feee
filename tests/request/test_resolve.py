import pytest

from slotwise.common.errors import InputError
from slotwise.farmfile.load import load_farm
from slotwise.request.parser import parse_request
from slotwise.request.resolve import check_resources, resolve

FARM = load_farm("resources: {lic: {shared: 5}, tmp: {per: host}}")


def resolved(text, fewest=0, most=0):
    return resolve(parse_request(text), fewest, most, FARM)


@pytest.mark.parametrize(
    ("text", "asked", "slots"),
    [
        ("", (0, 0), (1, 1)),
        ("", (4, 0), (4, 4)),
        ("", (2, 8), (2, 8)),
        ("1*{} + 4*{}", (0, 0), (5, 5)),
        ("1*{} + 4*{}", (2, 8), (5, 5)),
        ("1*{} + {}", (1, 8), (2, 8)),
        ("{2*{}} || {6*{}}", (0, 0), (2, 6)),
    ],
)
def test_the_slots_come_from_the_task_or_its_compound(text, asked, slots):
    result = resolved(text, *asked)
    assert (result.min_slots, result.max_slots) == slots


@pytest.mark.parametrize(
    ("text", "asked", "cause"),
    [
        ("1*{} + 4*{}", (4, 4), "counts 5 slots, but the task asks for 4"),
        ("4*{} + {}", (4, 4), "at least 5"),
        ("{2*{}} || {a}", (0, 0), "give -n"),
        ("span[block=4]", (5, 7), "multiple of 4"),
        ("cu[maxcus=1]", (2, 2), "no topology"),
        ("", (8, 2), "ends below"),
        ("", (-1, 0), "from 1 to"),
        ("", (10**7, 0), "from 1 to"),
    ],
)
def test_a_conflict_is_refused(text, asked, cause):
    with pytest.raises(InputError, match=cause):
        resolved(text, *asked)


def test_totals_follow_each_resources_scope():
    text = "span[ptile=2] rusage[mem=2G:ngpus=1:tmp=100:lic=2:swp=5/job:duration=5]"
    assert resolved(text, 5).lines == (
        "5 slots, 2 on each host",
        "mem 2G per slot, 10G in all (10240 MiB); gpu 1 per host, 3 in all; "
        "tmp 100M per host, 300M in all; lic 2 per task, shared; swp 5M per task",
        "duration is accepted, but the amount is held for the whole run",
    )


def test_each_member_and_each_end_of_a_range_is_totalled():
    assert resolved("1*{rusage[lic=1]} + {rusage[mem=10||swp=1]}", 3, 5).lines == (
        "member 1: 1 slot",
        "member 1: lic 1 per task, shared",
        "member 2: 2 to 4 slots",
        "member 2: mem 10M per slot, 20M to 40M in all",
        "member 2: or else swp 1M per slot, 2M to 4M in all",
    )


def test_an_undeclared_resource_is_refused_with_the_nearest():
    check_resources(resolved("rusage[mem=1]").resources, {"mem"})
    with pytest.raises(InputError, match=r"'licence'; did you mean 'license'\?"):
        check_resources(resolved("rusage[mem=1||licence=1]").resources, {"mem", "license"})
