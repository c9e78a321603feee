"""Tokens that expire, `licences follow` and `logs --state`."""

import pytest

from slotwise.client import SlotwiseError, Task, TaskSpec
from slotwise.v1.pools_pb2 import GetPoolUsageRequest, SetSharedCountRequest
from tests.support.waiting import wait_until


def test_a_token_expires_and_takes_its_tasks_tokens_with_it(farm):
    token = farm.json("token", "create", "brief", "--expires", "90d")
    ((days,),) = farm.sql("SELECT expires_at - created_at FROM token WHERE name = 'brief'")
    assert days.total_seconds() == pytest.approx(90 * 86400, abs=600)
    client = farm.client(token["secret"])
    task = client.submit(["sh", "-c", "echo $SLOTWISE_TOKEN; exec sleep 600"])
    (piece,) = wait_until(lambda: list(client.stream_output(task, follow=False)))
    in_task = farm.client(piece.data.decode().strip())
    assert in_task.get(task).state == Task.RUNNING

    farm.sql("UPDATE token SET expires_at = now() WHERE name = 'brief'")
    farm.sql("NOTIFY slotwise_tokens")

    def refusal(caller):
        try:
            caller.get(task)
        except SlotwiseError as error:
            return error.message

    assert "has expired" in refusal(in_task)
    assert "the token has expired" in wait_until(lambda: refusal(client))
    farm.client().cancel(task)
    farm.client().wait(task)


def test_a_token_for_an_unknown_namespace_is_made_with_a_warning(farm):
    done = farm.cli("token", "create", "typo", "--namespace", "chpi", "--namespace", "chip")
    (warning,) = (line for line in done.stderr.splitlines() if line.startswith("Warning"))
    assert "chpi" in warning and "chip" in warning and done.stdout.startswith("sw_")


def test_a_count_follows_a_command_and_stays_when_that_fails(farm):
    client = farm.client()
    holder = client.submit(TaskSpec(["sleep", "600"], request="rusage[vcs=2]"))
    wait_until(lambda: client.get(holder).state == Task.RUNNING)

    def follow(script, *options):
        arguments = ["licences", "follow", "vcs", "--once", *options, "--", "sh", "-c", script]
        done = farm.cli(*arguments, token=farm.token("licences"), check=False)
        return done.returncode, client.pools.GetPoolUsage(GetPoolUsageRequest()).shared[0].count

    assert follow("echo 30") == (0, 30)
    # Of the 7 that are checked out, the farm has 2.
    assert follow("printf ' 20 7\\r\\n'", "--spare", "3") == (0, 12)
    assert follow("echo 5; exit 1") == (1, 12)
    assert follow("echo no server") == (1, 12)
    assert follow("sleep 600 | cat", "--timeout", "100ms") == (1, 12)
    client.pools.SetSharedCount(SetSharedCountRequest(resource="vcs", count=10))
    client.cancel(holder)
    client.wait(holder)


def test_following_goes_on_after_a_failure(farm, tmp_path):
    # The first run fails, the second gives a count, and the third stops the follower.
    script = "echo >> runs; case $(wc -l < runs) in 1) false;; 2) echo 11;; *) kill $PPID;; esac"
    arguments = ["licences", "follow", "vcs", "--every", "10ms", "--", "sh", "-c", script]
    done = farm.cli(*arguments, token=farm.token("licences"), cwd=tmp_path, check=False)
    assert done.stderr.splitlines()[:2] == [
        "The count of vcs stays, as the command failed: it exited with 1",
        "The count of vcs is now 11.",
    ]


def test_logs_can_be_of_only_the_failed_elements(farm):
    script = "echo $SLOTWISE_ARRAY_INDEX; exit $((SLOTWISE_ARRAY_INDEX % 2))"
    client = farm.client()
    array = client.wait(client.submit(TaskSpec(["sh", "-c", script], array="1-3"))).id
    assert farm.cli("logs", array, "--state", "failed").stdout == "1\n3\n"
    assert farm.cli("logs", f"{array}[2]", "--state", "failed").stdout == ""
    assert farm.cli("logs", f"{array}[3]", "--state", "failed").stdout == "3\n"
