import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.farm import SLOTWISE
from tests.support.time_limits import run_out_of_time
from tests.support.waiting import wait_until


def test_run_gives_both_streams_byte_for_byte_and_the_exit_code(slotwise):
    script = r"printf 'a\000\377\r\n'; printf '\033[0mb' >&2; exit 7"
    assert slotwise("run", "--", "sh", "-c", script, code=7) == (7, b"a\0\xff\r\n", b"\x1b[0mb")
    (task_id,) = slotwise.newest_id()
    assert slotwise("logs", task_id) == (0, b"a\0\xff\r\n", b"\x1b[0mb")


def test_no_shell_reads_the_command_and_its_options_stay_its_own(slotwise):
    assert slotwise("run", "printf", "%s,", "$HOME", "*", "--name").out == "$HOME,*,--name,"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--", "no-such-program"], "No such file"),
        (["-d", "os=Plan9", "--", "true"], "NO_RESOURCE"),
        (["-q", "nowhere", "--", "true"], "-q: there is no queue 'nowhere'"),
        (["--cwd", "missing", "--", "true"], "missing"),
    ],
)
def test_run_exits_125_with_the_cause_if_the_command_gave_no_code(slotwise, arguments, cause):
    assert cause in slotwise("run", *arguments, code=125).err


def test_run_of_a_task_that_was_skipped_at_once_says_so(slotwise):
    failed = slotwise.submit("false")
    slotwise("wait", failed, code=1)
    assert "SKIPPED" in slotwise("run", "--after", failed, "true", code=125).err


def test_a_timed_out_command_that_exits_0_is_no_success(slotwise, farm, tmp_path):
    script = "trap 'exit 0' TERM; touch $SLOTWISE_TASK_ID.ready; sleep 100 & wait"

    def time_it_out():
        (ready,) = wait_until(lambda: list(tmp_path.glob("*.ready")))
        run_out_of_time(farm.client(), ready.stem)

    with ThreadPoolExecutor(1) as thread:
        timing_out = thread.submit(time_it_out)
        done = slotwise("run", "--time-limit", "1h", "sh", "-c", script, code=125)
    timing_out.result()
    assert "TIMED_OUT" in done.err


def test_run_shows_every_attempt_and_logs_shows_one(slotwise):
    script = "echo $SLOTWISE_ATTEMPT; test $SLOTWISE_ATTEMPT = 3"
    assert slotwise("run", "--retries", 5, "sh", "-c", script).out == "1\n2\n3\n"
    (task_id,) = slotwise.newest_id()
    assert slotwise("logs", task_id).out == "3\n"
    assert slotwise("logs", task_id, "--attempt", 2).out == "2\n"
    assert "has had 3" in slotwise("logs", task_id, "--attempt", 4, code=1).err


def test_run_of_an_array_prints_in_index_order_and_gives_the_first_failure(slotwise):
    script = "i=$SLOTWISE_ARRAY_INDEX; sleep 0.$((4 - i)); echo $i; exit $((i == 1 ? 0 : i))"
    done = slotwise("run", "--array", "1-3", "sh", "-c", script, code=2)
    assert done.out == "1\n2\n3\n"
    assert "1 succeeded, 2 failed" in done.err
    assert slotwise("logs", *slotwise.newest_id()).out == "1\n2\n3\n"


def test_only_named_variables_are_passed_and_it_runs_where_it_was_submitted(
    slotwise, monkeypatch, tmp_path
):
    monkeypatch.setenv("MINE", "passed")
    monkeypatch.setenv("SECRET", "kept")
    done = slotwise(
        "run", "--env", "MINE", "--env", "A=b=c", "sh", "-c", "echo $MINE $A $SECRET; pwd"
    )
    assert done.out == f"passed b=c\n{tmp_path}\n"


def start_run(farm, *command):
    # A suite that runs in the background ignores SIGINT, and its children would too.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen(
            [*SLOTWISE, "run", "--", *command],
            env=farm.env(),
            cwd=farm.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupting_run_cancels_the_task(farm, slotwise, number):
    with start_run(farm, "sh", "-c", "echo $SLOTWISE_TASK_ID; exec sleep 100") as run:
        task_id = run.stdout.readline().strip()
        run.send_signal(number)
        assert run.wait() == 130
        assert run.stderr.read().count("\n") == 1
    assert slotwise.json("show", task_id)["state"] == "CANCELLED"


def test_closing_runs_pipe_cancels_the_task_quietly(farm, slotwise):
    with start_run(farm, "sh", "-c", "while echo $SLOTWISE_TASK_ID; do sleep 0.05; done") as run:
        task_id = run.stdout.readline().strip()
        run.stdout.close()
        assert (run.wait(), run.stderr.read()) == (141, "")
    wait_until(lambda: slotwise.json("show", task_id)["state"] == "CANCELLED")


def test_submit_loads_no_heavy_library(farm):
    done = farm.cli("submit", "-R", "span[hosts=1]", "true", env={"PYTHONPROFILEIMPORTTIME": "1"})
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "grpc" in loaded
    assert not loaded & {"rich", "pydantic", "lark", "sqlalchemy", "numpy", "structlog", "psycopg"}
