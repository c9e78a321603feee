"""What a user hears of the things that happened around a command."""

import os
import re
from pathlib import Path

import pytest

from tests.support.http import fetch

IN_TURN = "for i in $(seq 200); do echo out $i; echo err $i >&2; done"
AS_WRITTEN = "".join(f"out {i}\nerr {i}\n" for i in range(1, 201))
GANG = ("-n", 2, "-R", "span[ptile=1]", "--launch", "all")


@pytest.fixture(scope="module")
def farm(new_farm):
    with new_farm(bots=2) as own:
        yield own


def page(farm, task_id):
    return fetch(farm.dashboard, f"/tasks/{task_id}", farm.token("user", "alice")).text


def test_a_glob_that_matches_nothing_is_told_everywhere(slotwise, farm):
    notice = "--collect 'none/*' matched nothing"
    assert notice in slotwise("run", "--collect", "none/*", "--collect", "a", "touch", "a").err
    (task_id,) = slotwise.newest_id()
    assert slotwise("wait", task_id).err == f"Task {task_id}: {notice}\n"
    assert slotwise("fetch", task_id).err == f"Task {task_id}: {notice}\n"
    assert notice in slotwise("show", task_id).out
    assert notice.replace("'", "&#39;") in page(farm, task_id)
    assert not farm.client(farm.token("user", "bob")).get(task_id).attempts[0].notices


def test_an_arrays_elements_share_one_line(slotwise):
    said = slotwise("run", "--array", "1-3", "--collect", "none", "true").err
    (task_id,) = slotwise.newest_id()
    assert said == f"Task {task_id}[1] and 2 more: --collect 'none' matched nothing\n"
    assert slotwise("wait", task_id).err == said
    assert slotwise("fetch", task_id, code=1).err.startswith(said)


def test_an_attempt_that_was_lost_and_run_again_is_told(slotwise):
    script = "[ $SLOTWISE_ATTEMPT = 2 ] || kill -KILL $PPID"
    said = slotwise("run", "--retries", 1, "sh", "-c", script).err
    assert re.search(r"an attempt on bot\d ended BOT_DIED \(.* was killed\), so it ran again", said)


def test_each_ranks_files_are_fetched_into_its_own_folder(slotwise, farm):
    Path("seed").touch()
    options = (*GANG, "--input", "seed", "--collect", "o.txt")
    assert (
        "rank0, rank1" in slotwise("run", *options, "sh", "-c", "echo $SLOTWISE_RANK > o.txt").err
    )
    (task_id,) = slotwise.newest_id()
    assert slotwise("fetch", task_id).out == "rank0/o.txt\nrank1/o.txt\n"
    assert [Path(f"rank{rank}/o.txt").read_text() for rank in (0, 1)] == ["0\n", "1\n"]
    assert farm.client().fetch(task_id, "py") == [Path("py/rank0/o.txt"), Path("py/rank1/o.txt")]
    assert "rank0, rank1" in page(farm, task_id)


def test_the_files_of_a_single_rank_need_no_folder(slotwise):
    Path("seed").touch()
    options = (*GANG, "--input", "seed", "--collect", "1")
    said = slotwise("run", *options, "sh", "-c", "touch $SLOTWISE_RANK").err
    assert re.search(r"rank 0 on bot\d: --collect '1' matched nothing", said)
    assert slotwise("fetch", *slotwise.newest_id()).out == "1\n"


def test_the_rank_that_failed_is_named(slotwise):
    script = "[ $SLOTWISE_RANK = 0 ] && exec sleep 600; exit 3"
    said = slotwise("run", *GANG, "sh", "-c", script, code=3).err
    (task_id,) = slotwise.newest_id()
    (attempt,) = slotwise.json("show", task_id)["attempts"]
    failure = f"rank 1 on {attempt['allocation']['hosts'][1]['host']} failed"
    assert attempt["failed_rank"] == 1
    assert failure in said
    assert failure in slotwise("show", task_id).out


@pytest.mark.parametrize(
    "words",
    [
        ("bsub", "-K", "-o", "log"),
        ("run", "--output", "log", "--error", "./log", "sh", "-c"),
        ("run", "--output", "log", "--merge-streams", "sh", "-c"),
    ],
)
def test_merged_streams_keep_the_order_written(slotwise, words):
    slotwise(*words, IN_TURN)
    for text in Path("log").read_text(), slotwise("logs", *slotwise.newest_id()).out:
        # `bsub` adds its job report.
        assert text.partition("\n-----")[0] == AS_WRITTEN


def test_merged_streams_have_no_error_file(slotwise):
    refusal = slotwise("submit", "--merge-streams", "--error", "err", "true", code=1).err
    assert "--error: with merged streams" in refusal


def test_bsub_says_where_a_job_ran_and_where_its_log_is(slotwise, monkeypatch):
    monkeypatch.setattr("slotwise.client.specs.working_directory", lambda: "/only/here")
    said = slotwise("bsub", "-K", "-o", "log", "echo hi").err
    assert "as the bot cannot enter '/only/here': No such file" in said
    bot, folder = re.search(r"'log' is on (\w+), in (.*)", said).groups()
    assert f"ran on {bot}, in the scratch directory {folder}" in said
    assert Path(folder, "log").read_text().startswith("hi\n")


def write_script(path, modified):
    path.parent.mkdir(exist_ok=True)
    path.write_text("true\n")
    os.utime(path, (modified, modified))


@pytest.fixture
def held(slotwise, tmp_path, monkeypatch):
    """Submits a held task from `project`. Calling it lets the task run, and gives what was said."""
    write_script(tmp_path / "project/test.sh", 2000)
    monkeypatch.chdir(tmp_path / "project")
    task_id = slotwise.submit("--hold", "sh", "-c", "sh ./test.sh")

    def release():
        slotwise("release", task_id)
        return slotwise("wait", task_id).err

    return release


def test_another_directory_at_the_same_path_is_told(held, tmp_path):
    (tmp_path / "project").rename(tmp_path / "submitters")
    write_script(tmp_path / "project/test.sh", 1000)
    assert "directory that the task was submitted from: there, 'test.sh' is older" in held()


def test_an_older_script_is_told_even_where_inodes_agree(held, tmp_path):
    write_script(tmp_path / "project/test.sh", 1000)
    assert "'test.sh' is older" in held()


def test_a_script_edited_in_a_shared_directory_is_not_remarked_on(held, tmp_path):
    write_script(tmp_path / "project/test.sh", 3000)
    assert held() == ""


def test_a_request_id_gives_the_same_task_after_a_named_file_has_changed(slotwise, tmp_path):
    words = ("--request-id", "stamped", "--hold", "sh", "test.sh")
    write_script(tmp_path / "test.sh", 1000)
    first = slotwise.submit(*words)
    write_script(tmp_path / "test.sh", 2000)
    assert slotwise.submit(*words) == first


@pytest.mark.parametrize(("grace", "shown"), [("30s", []), ("2m", ["2m"]), ("0s", ["0s"])])
def test_show_gives_a_grace_that_is_not_the_default(slotwise, grace, shown):
    task_id = slotwise("submit", "--grace", grace, "true").out.strip()
    assert re.findall(r"^Grace +(.*)", slotwise("show", task_id).out, re.MULTILINE) == shown
