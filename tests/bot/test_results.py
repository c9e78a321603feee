"""A result reaches the farm whatever happens to the bot that holds it."""

import json
import os
import shutil
import signal
import time
from contextlib import contextmanager

import pytest

from slotwise.client.errors import SlotwiseError
from slotwise.v1.task_pb2 import Attempt, Task
from tests.bot.bench import Bench
from tests.bot.support import is_running, needs_root, numbers_in, sh, until_exists
from tests.support.waiting import wait_until

SCRIPT = f"echo first; echo $$ $PPID > pids; {until_exists('go')}; seq $LINES; echo made > made"


@pytest.fixture(scope="module")
def patient_farm(new_farm):
    """Waits for a bot to restart, however busy the machine is."""
    with new_farm(bots=0) as own:
        yield own


@pytest.fixture(scope="module")
def hasty_farm(new_farm):
    """Soon calls a silent bot lost."""
    with new_farm(bots=0, settings={"SLOTWISE_SESSION_TIMEOUT": "8s"}) as own:
        yield own


on_hasty_farm = pytest.mark.parametrize("bench", ["hasty_farm"], indirect=True)


@pytest.fixture
def bench(request, tmp_path, monkeypatch):
    farm = request.getfixturevalue(getattr(request, "param", "patient_farm"))
    monkeypatch.chdir(tmp_path)
    bench = Bench(farm, tmp_path)
    yield bench
    bench.close()


def start(bench, lines=3, **options):
    task_id = bench.submit(sh(SCRIPT), env={"LINES": str(lines)}, collect="made", **options)
    bench.pids(2)
    wait_until(lambda: bench.client.read_output(task_id)[0])
    return task_id


def let_it_end(bench):
    (bench.folder / "go").touch()
    wait_until(lambda: not is_running(bench.pids(2)[0]))


def outbox(bench, bot, pattern="*"):
    return list((bench.farm.folder / bot.name).glob(f"*/outbox/{pattern}"))


@contextmanager
def api_down(bench):
    (api,) = bench.farm.all("api")
    api.kill()
    try:
        yield
    finally:
        api.start()


def assert_whole(bench, task_id, lines=3):
    (attempt,) = bench.client.get(task_id).attempts
    assert (attempt.HasField("exit_code"), attempt.exit_code) == (True, 0)
    wanted = b"first\n" + b"".join(b"%d\n" % number for number in range(1, lines + 1))
    is_whole = bench.client.read_output(task_id)[0] == wanted
    assert is_whole
    (bench.folder / "made").unlink()
    bench.client.fetch(task_id)
    assert (bench.folder / "made").read_text() == "made\n"


def test_a_result_that_is_delivered_at_once_touches_no_disk(bench):
    bot = bench.add_bot()
    (folder,) = (bench.farm.folder / bot.name).glob("*/outbox")
    bench.run(["true"])
    before = folder.stat().st_mtime_ns
    # On a busy machine one of them may be slow enough to be written down.
    for _ in range(10):
        bench.run(["echo", "hello"])
        if before == (before := folder.stat().st_mtime_ns):
            return
    pytest.fail("every task changed the outbox")


def test_a_result_outlives_a_bot_that_never_heard_of_it(bench):
    bot = bench.add_bot()
    task_id = start(bench)
    bot.freeze()
    let_it_end(bench)
    bot.kill()
    bot.start()
    assert bench.wait(task_id).state == Task.SUCCEEDED
    assert_whole(bench, task_id)
    assert bench.run(["true"]).state == Task.SUCCEEDED
    wait_until(lambda: not outbox(bench, bot))


def test_a_result_that_waits_outlives_both_the_bot_and_its_keeper(bench):
    bot = bench.add_bot()
    task_id = start(bench, lines=1_000_000)
    with api_down(bench):
        let_it_end(bench)
        wait_until(lambda: outbox(bench, bot, "*.json"))
        bot.freeze()
        os.kill(bench.pids(2)[1], signal.SIGKILL)
        bot.kill()
        bot.start()
    assert bench.wait(task_id).state == Task.SUCCEEDED
    assert_whole(bench, task_id, lines=1_000_000)


def billed_seconds(farm):
    rows = json.loads(farm.cli("usage", "--by", "project", "--json").stdout)
    return 3600 * sum(row["slot_hours"] for row in rows if row["project"] == "late")


@pytest.mark.parametrize(
    ("bench", "is_given_up"), [("patient_farm", False), ("hasty_farm", True)], indirect=["bench"]
)
def test_a_result_that_waits_is_timed_and_billed_as_its_command_ran(bench, is_given_up):
    bot = bench.add_bot()
    task_id = start(bench, project="late")
    with api_down(bench):
        let_it_end(bench)
        wait_until(lambda: outbox(bench, bot, "*.json"))
        written_at = time.time()
        bot.kill()
    if is_given_up:
        assert bench.wait(task_id).state == Task.BOT_DIED
    bot.start()
    wait_until(lambda: bench.client.get(task_id).attempts[0].HasField("exit_code"))
    task = bench.wait(task_id)
    (attempt,) = task.attempts
    began, ended = (one.ToNanoseconds() / 1e9 for one in (attempt.start_time, attempt.end_time))
    assert began < ended < written_at
    assert task.state == Task.BOT_DIED or task.end_time == attempt.end_time
    assert billed_seconds(bench.farm) == pytest.approx(ended - began, abs=0.01)


@on_hasty_farm
def test_a_late_result_is_added_to_its_attempt_and_changes_no_state(bench):
    bot = bench.add_bot()
    task_id = start(bench, lines=100_000)
    with api_down(bench):
        let_it_end(bench)
        bot.kill()
    ended = bench.wait(task_id)
    assert (ended.state, ended.attempts[0].HasField("exit_code")) == (Task.BOT_DIED, False)
    bot.start()
    wait_until(lambda: "came later: SUCCEEDED" in bench.client.get(task_id).attempts[0].message)
    assert_whole(bench, task_id, lines=100_000)
    task = bench.client.get(task_id)
    assert (task.state, task.attempts[0].state) == (Task.BOT_DIED, Attempt.BOT_DIED)
    assert (task.end_time, task.HasField("exit_code")) == (ended.end_time, False)
    wait_until(lambda: not outbox(bench, bot))


@on_hasty_farm
def test_each_member_of_a_gang_adds_its_own_late_result(bench):
    bots = [bench.add_bot(slots=1, wait=False), bench.add_bot(slots=1)]
    script = (
        f"echo $$ >> pids; {until_exists('go')}; echo $SLOTWISE_RANK; exit $((SLOTWISE_RANK * 3))"
    )
    task_id = bench.submit(sh(script), slots=2, launch="all")
    pids = bench.pids(2)
    for bot in bots:
        bot.freeze()
    (bench.folder / "go").touch()
    wait_until(lambda: not any(map(is_running, pids)))
    for bot in bots:
        bot.kill()
    assert bench.wait(task_id).state == Task.BOT_DIED
    for bot in bots:
        bot.start()
    wait_until(lambda: bench.client.get(task_id).attempts[0].message.count("came later") == 2)
    task = bench.client.get(task_id)
    (attempt,) = task.attempts
    assert "the result of rank 0 came later: SUCCEEDED" in attempt.message
    assert "the result of rank 1 came later: FAILED" in attempt.message
    assert (task.state, attempt.state, attempt.exit_code) == (Task.BOT_DIED, Attempt.BOT_DIED, 3)
    assert sorted(bench.client.read_output(task_id)[0].split()) == [b"0", b"1"]


@needs_root
@pytest.mark.parametrize("may_read", [True, False])
def test_a_restarted_bot_delivers_with_only_the_users_rights(
    bench, open_folder, monkeypatch, may_read
):
    bench.folder = open_folder / "task"
    bench.folder.mkdir()
    shutil.chown(bench.folder, "nobody")
    monkeypatch.chdir(bench.folder)
    bot = bench.add_bot("--user", "nobody", "--work-dir", open_folder / "work")
    task_id = start(bench)
    bot.freeze()
    let_it_end(bench)
    bot.kill()
    wait_until(lambda: list(open_folder.glob("work/*/outbox/*.json")))
    made = bench.folder / "made"
    assert made.owner() == "nobody"
    if not may_read:
        made.chmod(0)
    bot.start()
    task = bench.wait(task_id)
    if may_read:
        assert task.state == Task.SUCCEEDED
        assert_whole(bench, task_id)
    else:
        assert (task.state, task.attempts[0].collected) == (Task.FAILED, [])
        assert "cannot read 'made': Permission denied" in task.attempts[0].message


def test_a_command_that_dies_with_its_bot_keeps_its_output(bench):
    bot = bench.add_bot()
    script = f"echo $$ > pids; {until_exists('go')}; echo last words; echo $$ > said; sleep 600"
    task_id = bench.submit(sh(script))
    bench.pids()
    bot.freeze()
    (bench.folder / "go").touch()
    wait_until(lambda: numbers_in(bench.folder / "said"))
    bot.kill()
    bot.start()
    assert bench.wait(task_id).state == Task.BOT_DIED
    assert bench.client.read_output(task_id)[0] == b"last words\n"


def test_a_task_that_must_not_run_again_ends_when_it_is_evicted(bench):
    bot = bench.add_bot()
    task_id = start(bench, no_rerun=True)
    assert bot.stop(signal.SIGINT) == 0
    task = bench.wait(task_id)
    assert (task.state, [one.state for one in task.attempts]) == (Task.FAILED, [Attempt.EVICTED])
    assert "evicted" in task.message
    assert f"the bot {bot.name} was stopped" in task.message


def test_a_task_that_must_not_run_again_cannot_have_retries(bench):
    with pytest.raises(SlotwiseError, match="cannot have retries"):
        bench.submit(["true"], no_rerun=True, retries=1)
