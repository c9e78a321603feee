"""A short run of the fault suite, and proof that each of its checks can fail."""

from dataclasses import replace
from random import Random

import pytest

from slotwise.v1.task_pb2 import Attempt, Task
from tests.faults.faults import KINDS
from tests.faults.injector import plan_faults
from tests.faults.journal import Journal, Run
from tests.faults.leases_ahead import Held, Stranded
from tests.faults.mutants import MUTANTS, ROOT
from tests.faults.promises import PROMISES, Evidence
from tests.faults.suite import Options, run_suite
from tests.faults.visits import RelayOutcome
from tests.faults.workload import LICENCES, Order, plan_rounds

SHORT_RUN = (
    *("kill-", "freeze-", "crash-"),
    *("lose-api-replies", "lose-leader-replies", "drop-worker", "cut-api", "delay-bot"),
    "strand-claims",
)


@pytest.mark.timeout(600)
def test_the_promises_hold_through_a_fault_of_each_role():
    kinds = [kind for kind in KINDS if kind.name.startswith(SHORT_RUN)]
    kinds = [kind for kind in kinds if not (kind.needs or kind.is_for_leases_ahead)]
    report = run_suite(Options(1000, len(kinds), seed=1, gap_seconds=1.2, kinds=kinds))
    assert not report.failures, str(report)
    assert report.figures["faults by kind"].keys() == {kind.name for kind in kinds}
    assert report.figures["tasks"] >= 1000
    assert report.figures["leaders' terms"] > 1
    assert report.figures["outputs compared"] > 0


def test_a_seed_fixes_the_faults_and_the_tasks():
    def plans(seed):
        return plan_faults(Random(seed), 100, 2, 12), plan_rounds(Random(seed), 1000, 10, 12)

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
        Attempt(number=number, state=one, bot="bot1", allocation=on_bot1, exit_code=exit_code)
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


def relayed(arrived, **ending):
    return {"relays": [RelayOutcome("1", b"ab", arrived, **ending)]}


def stranded(frozen_at_line, restarted_at):
    """Task 1 ran on bot1 at time 0, though it waited behind a command that ended on line 9."""
    return {
        "stranded": [Stranded([Held("1", behind="1", bot="bot1")], "froze", restarted_at)],
        "notes": {"froze": [frozen_at_line]},
    }


def given_up(outage, runs=(RUN,)):
    """It was queued at 5 and claimed at 10, its command ended at 11, and its task at 40."""
    tasks = ended(Task.BOT_DIED, Attempt.BOT_DIED)
    (attempt,) = tasks["1"].attempts
    attempt.queue_time.seconds, attempt.start_time.seconds, attempt.end_time.seconds = 5, 10, 11
    tasks["1"].end_time.seconds = 40
    return DIED | {"tasks": tasks, "runs": runs, "bot_outages": {"bot1": [outage]}}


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
        ({"wrong_files": {("1", 1): []}}, ""),
        ({"wrong_files": {("1", 1): ["large.out"]}}, "5"),
        ({"runs": [replace(RUN, signs_while_suspended=1)]}, ""),
        ({"runs": [replace(RUN, signs_while_suspended=2)]}, "suspension"),
        (stranded(frozen_at_line=5, restarted_at=1), "leases ahead"),
        (stranded(frozen_at_line=10, restarted_at=1), ""),
        (stranded(frozen_at_line=5, restarted_at=-1), ""),
        (relayed(b"ab", exit_code=0), ""),
        (relayed(b"a", error="it broke"), ""),
        (relayed(b"a", exit_code=129), ""),
        (relayed(b"b", error="it broke"), "relays"),
        (relayed(b"a", exit_code=0), "relays"),
        (relayed(b"ab"), "relays"),
        (given_up(outage=(20, 45)), ""),
        (given_up(outage=(41, 45)), "4"),
        (given_up(outage=(6, 9)), "4"),
        (given_up(outage=(6, 9), runs=[]), ""),
        (given_up(outage=(1, 4), runs=[]), "4"),
    ],
)
def test_doctored_evidence_breaks_the_promise_that_it_is_about(change, broken):
    evidence = replace(GOOD, **change)
    names = [name for name, check in PROMISES.items() if any(check(evidence))]
    assert "".join(name.removeprefix("promise ") for name in names) == broken


def test_the_journal_counts_signs_of_life_in_a_suspension(tmp_path):
    journal = Journal(tmp_path / "journal")
    lines = (
        *("start 1 1 0 7 bot1 1", "start 2 1 0 8 bot1 1", "time 5", "alive 1 1 0 7"),
        *("suspended 1 1", "alive 1 1 0 7", "alive 2 1 0 8", "resuming 1 1", "end 1 1 0 7"),
    )
    journal.path.write_text("\n".join(lines))
    runs, _ = journal.read()
    assert [run.signs_while_suspended for run in runs] == [1, 0]
