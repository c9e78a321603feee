from pathlib import Path

import pytest

from slotwise.client import SlotwiseError, Task


def test_every_option_reaches_the_stored_task(slotwise, tmp_path):
    first = slotwise.submit("--hold", "true")
    task = slotwise.json(
        "submit",
        *("-n", "2,4", "-R", "span[hosts=1]", "-R", "rusage[mem=1]", "-d", "os=Linux|Mac"),
        *("--priority", 150, "--launch", "all", "--time-limit", "1h30m", "--grace", "0.5s"),
        *("--expire", "10m", "--wait-for-capacity", "--array", "1-100%10", "--retries", 2),
        *("--after", first, "--after-any", first, "--after-failure", first, "--cwd", "sub/"),
        *("--name", "n", "--tag", "a", "--tag", "b", "--mem-limit", "2G", "--exclusive"),
        *("--output", "o", "--error", "e", "--collect", "*.x", "--hold", "--", "echo", "hi"),
    )
    assert task["slices"] == [
        {
            "dimensions": ["os=Linux|Mac"],
            "request": "span[hosts=1] rusage[mem=1]",
            "slots": 2,
            "max_slots": 4,
            "expire": 600,
            "wait_for_capacity": True,
            "queue": "",
            "cluster_queue": "",
        }
    ]
    assert [one["condition"] for one in task["after"]] == ["SUCCESS", "ANY", "FAILURE"]
    assert (task["stdout_file"]["path"], task["stderr_file"]["path"]) == ("o", "e")
    expected = {
        "state": "WAITING",
        "exit_code": None,
        "attempts": [],
        "command": ["echo", "hi"],
        "priority": 150,
        "launch": "ALL",
        "time_limit": 5400,
        "grace": 0.5,
        "retries": 2,
        "array": "1-100%10",
        "cwd": f"{tmp_path}/sub",
        "name": "n",
        "tags": ["a", "b"],
        "mem_limit_mib": 2048,
        "exclusive": True,
        "collect": ["*.x"],
        "hold": True,
    }
    assert {key: task[key] for key in expected} == expected


def test_submit_prints_only_the_id_and_says_how_the_request_was_read(slotwise):
    done = slotwise("submit", "-n", 2, "-R", "rusage[mem=1G]", "--hold", "true")
    assert done.out.strip().isdigit()
    assert "2G" in done.err


def test_a_request_id_gives_the_same_task_again_and_refuses_another(slotwise, tmp_path):
    options = ("--request-id", tmp_path)
    assert slotwise.submit(*options, "true") == slotwise.submit(*options, "true")
    assert "--request-id" in slotwise("submit", *options, "false", code=1).err


def test_the_next_slice_is_tried_when_the_first_matches_no_bot(slotwise):
    assert (
        slotwise(
            "run", "--slice", "-d os=Plan9", "--slice", "-n 2", "printenv", "SLOTWISE_SLOTS"
        ).out
        == "2\n"
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-n", "0"], "-n: '0' is not a count"),
        (["-n", "8,2"], "-n: '8,2' is not a count"),
        (["--retries", "-1"], "--retries: '-1' is negative"),
        (["--priority", 10**20], "--priority: "),
        (["--priority", 5], "--priority: below 100 it needs an admin"),
        (["--request-id", "caf\udce9"], "is not UTF-8 text"),
        (["--time-limit", "soon"], "--time-limit: 'soon' is not a duration"),
        (["--time-limit", "0"], "--time-limit: it must be above zero"),
        (["--mem-limit", "lots"], "--mem-limit: 'lots' is not a size"),
        (["--launch", "some"], "--launch: write first or all"),
        (["--array", "5-1"], "--array: array range '5-1' ends before"),
        (["--array", ""], "--array: it is empty"),
        (["-R", "rusage[mem=1"], "-R: this '[' is never closed"),
        (["-d", "linux"], "-d: 'linux' is not a dimension"),
        (["--env", "NO_SUCH_VARIABLE"], "--env: 'NO_SUCH_VARIABLE' is not set"),
        (["--after", "99999999"], "--after: there is no task 99999999"),
        (["--input-from", "99999999"], "--input-from: there is no task 99999999"),
        (["--after-any", "99999999"], "--after-any: there is no task 99999999"),
        (["--after", ""], "'' is not a task id"),
        (["--slice", "--hold"], "--slice takes"),
        (["--input", "absent"], "'absent' does not exist"),
        (["--input", "../x"], "would leave the scratch directory"),
        (["--collect", "../x"], "--collect: '../x' must be a relative path"),
        (["--name", "caf\udce9"], "is not UTF-8"),
        (["--each", "absent"], "absent: No such file"),
    ],
)
def test_bad_input_is_refused_with_its_cause_and_stores_nothing(slotwise, arguments, cause):
    before = slotwise.newest_id()
    done = slotwise("submit", *arguments, "--", "true", code=1)
    assert cause in done.err
    assert (done.out, slotwise.newest_id()) == ("", before)


@pytest.mark.parametrize(
    ("templates", "cause"),
    [
        ({"A=": {"text": "x"}}, "can't be the name of a variable"),
        ({"A": {"separator": "\0"}}, "NUL"),
        ({"A": {"repeat": 9}}, "the repeat must be"),
        ({f"A{number}": {} for number in range(65)}, "the limit is 64"),
    ],
)
def test_a_bad_template_is_refused(farm, templates, cause):
    with pytest.raises(SlotwiseError, match=cause):
        farm.client().submit(Task(command=["true"], env_templates=templates))


def test_each_reads_a_list_as_windows_saves_it(slotwise):
    Path("list").write_bytes("\ufeffone\r\n\r\n  two words \r\n#é".encode())
    assert slotwise("run", "--each", "list", "printf", "<%s>").out == "<one><two words><#é>"


@pytest.mark.parametrize("script", ["printf %s. {}", 'printf %s. "{}"', "printf %s. '{}'"])
def test_a_line_stays_text_inside_a_shell_script(slotwise, script):
    line = """it's $(echo "x"); *"""
    assert (
        slotwise("run", "--each", "-", "sh", "-c", script, stdin=f"a\n{line}\n").out == f"a.{line}."
    )


def test_without_a_command_each_line_is_one(slotwise):
    assert slotwise("run", "--each", "-", stdin="# two\necho 'a  b'\necho c\n").out == "a  b\nc\n"
    before = slotwise.newest_id()
    done = slotwise("submit", "--each", "-", stdin="true\necho a > b\n", code=1)
    assert "line 2: '>' needs a shell" in done.err
    assert slotwise.newest_id() == before


def test_a_list_longer_than_one_call_gets_an_id_for_each_line_and_can_be_repeated(
    slotwise, monkeypatch, tmp_path
):
    monkeypatch.setattr("slotwise.cli.commands.submit.MAX_BATCH_TASKS", 2)
    arguments = ("--each", "-", "--name", "n-{}", "--request-id", tmp_path, "echo")
    tasks = slotwise.json("submit", *arguments, stdin="a\nb\nc\nd\ne\n")
    assert [task["name"] for task in tasks] == ["n-a", "n-b", "n-c", "n-d", "n-e"]
    assert len({task["id"] for task in tasks}) == 5
    assert slotwise.json("submit", *arguments, stdin="a\nb\nc\nd\ne\n") == tasks


def test_a_graph_runs_in_order_and_skips_what_cannot_run(slotwise):
    graph = """
    tasks:
      report: {command: echo report, after_any: [test, mend]}
      test: {command: "false"}
      ship: {command: echo ship, after: test}
      mend: {command: echo mend, after_failure: test}
    """
    ids = slotwise.submit("--file", "-", stdin=graph).split()
    tasks = slotwise.json("wait", *ids, code=1)
    assert [task["state"] for task in tasks] == ["SUCCEEDED", "FAILED", "SKIPPED", "SUCCEEDED"]


def test_one_task_that_the_server_refuses_keeps_the_whole_graph_out(slotwise):
    before = slotwise.newest_id()
    graph = "[{command: [a]}, {name: b, command: [b], queue: nowhere}]"
    done = slotwise("submit", "--file", "-", stdin=graph, code=1)
    assert done.err == "error: 'b': queue: there is no queue 'nowhere'\n"
    assert slotwise.newest_id() == before
