import json
import shlex
from datetime import datetime

import pytest

from tests.support.waiting import wait_until


def states(slotwise, *ids):
    return [slotwise.json("show", task_id)["state"] for task_id in ids]


def test_ls_of_an_array_has_what_show_has_for_each_element(slotwise):
    array = slotwise.submit("--array", "0-2", "sh", "-c", "exit $SLOTWISE_ARRAY_INDEX")
    assert "1 succeeded, 2 failed" in slotwise("wait", array, code=1).err
    elements = slotwise.json("ls", array)
    assert [(one["id"], one["exit_code"]) for one in elements] == [
        (f"{array}[{index}]", index) for index in range(3)
    ]
    shown = slotwise.json("show", f"{array}[1]")
    assert shown.pop("live_use") is None
    # A listing has no private options.
    assert elements[1] == shown | {"umask": None, "submit_env": {}}
    assert datetime.fromisoformat(elements[1]["attempts"][0]["end_time"]).tzinfo
    assert len(slotwise.json("ls", array, "--state", "Failed,cancelled")) == 2


def test_ls_reads_every_page(slotwise):
    array = slotwise.submit("--array", "1-2500", "--hold", "true")
    lines = slotwise("ls", array).out.splitlines()
    assert [line.split()[0] for line in lines[1:]] == [f"{array}[{i}]" for i in range(1, 2501)]


def test_ls_says_why_a_task_waits(slotwise):
    held = slotwise.submit("--hold", "true")
    slotwise.submit("--after", held, "true")
    slotwise.submit("-n", 999, "true")
    wait_until(lambda: "TOO_BIG" in slotwise("ls", "--limit", 1).out)
    _, _, after, first = slotwise("ls", "--limit", 3).out.splitlines()
    assert held in after.partition(" true ")[2]
    assert "held" in first.lower()


def test_users_text_cannot_steer_the_terminal(slotwise):
    task_id = slotwise.submit(
        "--hold", "--name", "[red]a\x1b[2J", "--env", "K=secret", "echo", "b\nc"
    )
    for page in slotwise("ls", "--limit", 1).out, slotwise("show", task_id).out:
        assert "[red]a?[2J" in page
        assert "\x1b" not in page and "b\nc" not in page and "secret" not in page


def test_a_name_that_the_terminal_cannot_show_is_escaped(farm, slotwise):
    task_id = slotwise.submit("--name", "café", "true")
    assert "caf\\xe9" in farm.cli("show", task_id, env={"PYTHONIOENCODING": "ascii"}).stdout


def test_wait_times_out_and_leaves_the_task_alone(slotwise):
    held = slotwise.submit("--hold", "true")
    slotwise("wait", held, "--timeout", "50ms", code=124)
    slotwise("release", held)
    slotwise("wait", "-", stdin=f"{held}\n")


def test_wait_draws_a_bar_on_a_terminal(slotwise, monkeypatch):
    array = slotwise.submit("--array", "1-4", "sh", "-c", "test $SLOTWISE_ARRAY_INDEX != 2")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    drawn = slotwise("wait", array, code=1).err
    assert "4/4" in drawn and "1 did not succeed" in drawn


def test_a_pending_task_can_be_held_and_given_a_new_priority(slotwise):
    task_id = slotwise.submit("-n", 999, "true")
    assert slotwise.json("hold", task_id)[0]["state"] == "WAITING"
    assert slotwise.json("move", task_id, "--priority", 300)[0]["priority"] == 300
    assert slotwise.json("release", task_id)[0]["state"] == "PENDING"


def test_a_refused_move_names_the_cause_in_the_users_words(slotwise):
    task_id = slotwise.submit("--hold", "true")
    assert slotwise("move", task_id, "-q", "x", code=1).err == "error: there is no queue 'x'\n"
    assert slotwise("move", task_id, "--priority", 5, code=1).err.startswith("error: priority: ")


def test_logs_tells_a_terminal_why_there_is_no_output(slotwise, monkeypatch):
    task_id = slotwise.submit("--hold", "true")
    assert slotwise("logs", task_id).err == ""
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert "HELD" in slotwise("logs", task_id).err


def test_cancel_by_filter_leaves_the_rest(slotwise):
    tagged, other = (slotwise.submit("--hold", "--tag", tag, "true") for tag in ("old", "new"))
    assert slotwise.json("cancel", "--tag", "old") == {"cancelled": 1}
    assert states(slotwise, tagged, other) == ["CANCELLED", "WAITING"]


@pytest.mark.parametrize(
    "arguments", [[], [""], ["--name", ""], ["--user", "", "--state", "waiting"]]
)
def test_cancel_with_an_empty_argument_cancels_nothing(slotwise, arguments):
    held = slotwise.submit("--hold", "true")
    slotwise("cancel", *arguments, code=1)
    assert states(slotwise, held) == ["WAITING"]


def test_cancel_all_means_ones_own_even_for_an_admin(slotwise, farm, monkeypatch):
    alices = slotwise.submit("--hold", "true")
    monkeypatch.setenv("SLOTWISE_TOKEN", farm.token("admin", "carol"))
    carols = slotwise.submit("--hold", "true")
    slotwise("cancel", "--all")
    assert states(slotwise, alices, carols) == ["WAITING", "CANCELLED"]


def test_one_unknown_id_does_not_stop_the_others(slotwise):
    held = slotwise.submit("--hold", "true")
    assert "there is no task 99999999" in slotwise("cancel", 99999999, held, code=1).err
    assert states(slotwise, held) == ["CANCELLED"]


def test_retry_offers_a_command_that_adds_the_skipped_dependants_and_no_second_retry(slotwise):
    first = slotwise.submit("sh", "-c", "test -e tried || ! touch tried")
    second = slotwise.submit("--after", first, "true")
    slotwise("wait", first, second, code=1)
    done = slotwise("retry", first)
    offered = shlex.split(done.err.rpartition("slotwise ")[2])
    again, dependant = slotwise(*offered).out.split()
    assert again == done.out.strip()
    assert slotwise.json("wait", dependant)[0]["retry_of"] == second


def test_retry_names_the_tasks_that_it_made_although_another_id_is_refused(slotwise):
    failed = slotwise.submit("false")
    slotwise("wait", failed, code=1)
    done = slotwise("retry", "--json", failed, 99999999, code=1)
    assert [task["retry_of"] for task in json.loads(done.out)] == [failed]
    assert "task 99999999" in done.err


def test_an_unknown_id_prints_no_data(slotwise):
    for command in ("show", "ls", "wait", "logs", "fetch", "retry"):
        assert slotwise(command, 99999999, code=1)[1:] == (
            b"",
            b"error: there is no task 99999999\n",
        )
