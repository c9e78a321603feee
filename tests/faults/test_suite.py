"""A short run of the fault suite, and proof that each of its checks can fail."""

from dataclasses import replace
from random import Random

import pytest

from slotwise.v1.task_pb2 import Attempt, Task
from tests.faults.faults import KINDS, plan_faults
from tests.faults.journal import Run
from tests.faults.mutants import MUTANTS, ROOT
from tests.faults.promises import PROMISES, Evidence
from tests.faults.suite import run_suite
from tests.faults.workload import LICENCES, Order, plan_rounds

SHORT_RUN = (
    *("kill-", "freeze-", "crash-"),
    *("lose-api-replies", "lose-leader-replies", "drop-worker", "cut-api", "delay-bot"),
    "strand-claims",
)


@pytest.mark.timeout(600)
def test_the_promises_hold_through_a_fault_of_each_role():
    kinds = [kind for kind in KINDS if kind.name.startswith(SHORT_RUN)]
    report = run_suite(tasks=1000, fault_count=len(kinds), seed=1, gap_seconds=1.2, kinds=kinds)
    assert not report.failures, str(report)
    assert report.figures["faults by kind"].keys() == {kind.name for kind in kinds}
    assert report.figures["tasks"] >= 1000
    assert report.figures["leaders' terms"] > 1
    assert report.figures["outputs compared"] > 0


def test_a_seed_fixes_the_faults_and_the_tasks():
    def plans(seed):
        return plan_faults(Random(seed), 100, 2), plan_rounds(Random(seed), 1000, 10)

    assert plans(1) == plans(1)
    assert all(one != other for one, other in zip(plans(1), plans(2), strict=True))


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_still_fits_the_source(name):
    source = (ROOT / MUTANTS[name].path).read_text()
    assert MUTANTS[name].applied_to(source) != source


RUN = Run("1", attempt=1, rank=0, hosts=["bot1"], slots=1, first=0, last=9, finished=True)
ORDER = Order(ticks=1, lines=1, licensed=True)


def ended(state, *attempts, exit_code=0):
    on_bot1 = {"hosts": [{"host": "bot1"}]}
    made = [
        Attempt(number=number, state=one, allocation=on_bot1, exit_code=exit_code)
        for number, one in enumerate(attempts, 1)
    ]
    return {"1": Task(id="1", state=state, attempts=made)}


GOOD = Evidence(
    orders={"1": ORDER},
    tasks=ended(Task.SUCCEEDED, Attempt.SUCCEEDED),
    runs=[RUN],
    cancel_replies={},
    first_seen_ended={"1": (Task.SUCCEEDED, 0)},
    bot_outages={},
    outputs={("1", 1): (b"1 1 1 1\n", b"1\n")},
    slots=8,
)
DIED = {"tasks": ended(Task.BOT_DIED, Attempt.BOT_DIED), "first_seen_ended": {}}
LOST = DIED | {"bot_outages": {"bot1": [(0, 1)]}}
GANG = [replace(RUN, rank=rank, hosts=list("abcdefgh")) for rank in range(LICENCES + 1)]


@pytest.mark.parametrize(
    ("change", "broken"),
    [
        ({}, ""),
        ({"tasks": {}, "runs": []}, "1"),
        ({"orders": {}, "outputs": {}}, "1"),
        ({"tasks": ended(Task.RUNNING, Attempt.SUCCEEDED)}, "1"),
        ({"first_seen_ended": {"1": (Task.FAILED, 0)}}, "1"),
        ({"runs": []}, "1"),
        ({"tasks": ended(Task.SUCCEEDED, Attempt.FAILED, Attempt.SUCCEEDED)}, "1"),
        ({"runs": [RUN, RUN]}, "2"),
        ({"runs": [RUN, replace(RUN, attempt=2)]}, "2"),
        ({"cancel_replies": {"1": Task(state=Task.CANCELLED)}}, "2"),
        ({"runs": [replace(RUN, slots=9)]}, "3"),
        ({"runs": GANG}, "3"),
        ({"runs": GANG[:-1]}, ""),
        (DIED, "4"),
        (DIED | {"bot_outages": {"bot2": [(0, 1)]}}, "4"),
        (LOST, ""),
        ({"outputs": {("1", 1): (b"", b"1\n")}}, "45"),
        (LOST | {"outputs": {("1", 1): (b"", b"1\n")}}, "5"),
        (LOST | {"tasks": ended(Task.BOT_DIED, Attempt.BOT_DIED, exit_code=None)}, "5"),
    ],
)
def test_doctored_evidence_breaks_the_promise_that_it_is_about(change, broken):
    evidence = replace(GOOD, **change)
    assert "".join(name[-1] for name, check in PROMISES.items() if any(check(evidence))) == broken
