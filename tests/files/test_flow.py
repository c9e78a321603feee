"""Files that go from task to task: `--input-from`, `--reuse`, `--cache`, `--checkpoint`."""

import concurrent.futures
import os
import secrets
import shutil
import subprocess
import sys
import sysconfig
import time
import traceback
from dataclasses import replace
from pathlib import Path

import pytest

from slotwise.client import Executor, FunctionError, SlotwiseError, Task, TaskSpec, task_filter
from slotwise.client.functions import callee
from slotwise.tasks.store import retention
from tests.support.rights import ORDINARY, has_namespaces, with_rights
from tests.support.waiting import wait_until

EXAMPLE = Path(__file__).parents[2] / "examples" / "build-and-test"
# `open` runs every task as this user. `boxed` has a sandbox, and `apart` gives out accounts too.
BOTS = [
    "open",
    pytest.param("boxed", marks=pytest.mark.skipif(not has_namespaces(), reason="no namespaces")),
    pytest.param("apart", marks=pytest.mark.skipif(os.geteuid() != 0, reason="needs root")),
]


@pytest.fixture(scope="module")
def farm(new_farm):
    with new_farm(bots=0) as own:
        own.add_bot("-d", "role=build", name="open", wait=False)
        boxed = {"accounts": (), "prefix": with_rights(ORDINARY)} if has_namespaces() else {}
        own.add_bot("-d", "role=test", name="boxed", wait=False, **boxed)
        if os.geteuid() == 0:
            own.add_bot(name="apart", accounts=(), wait=False)
        own.wait_ready()
        yield own
        own.cli("check")


@pytest.fixture
def ann(farm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("seed").write_text(secrets.token_hex())
    return farm.client(farm.token("user", "ann"))


@pytest.fixture
def bob(farm):
    return farm.client(farm.token("user", "bob"))


def sh(script, bot="open", **options):
    return TaskSpec(["sh", "-c", script], dimensions={"id": bot} if bot else (), **options)


def run(client, spec):
    return client.wait(client.submit(spec), timeout=120)


def said(client, task):
    return client.read_output(getattr(task, "id", task))[0].decode().split()


def source_of(client, task_id):
    return client.wait(task_id, timeout=120).attempts[-1].reused_from


def outlasts_retention(farm, number):
    old, lock = "now() - interval '9 days'", retention.LOCK_OLD_TASKS
    farm.sql(f"UPDATE task SET created_at = {old} WHERE id = %s", number)
    farm.sql(f"UPDATE task_result SET ended_at = {old} WHERE key >> 25 = %s", number)
    ((_, due),) = farm.sql(lock.sql, *lock.bind({"seconds": 8 * 86400, "after": number - 1}))
    farm.sql(retention.DELETE_TASKS.sql, due)
    return bool(farm.sql("SELECT id FROM task WHERE id = %s", number))


@pytest.mark.parametrize("bot", BOTS)
def test_a_task_gets_what_a_task_and_an_array_collected(ann, bot):
    tool = "mkdir bin; printf '#!/bin/sh\\ncat \"$@\"' > bin/show; chmod +x bin/show"
    *_, last = ann.submit_graph(
        [
            sh(tool, name="tool", inputs="seed", collect=["bin", "seed"]),
            sh(
                "echo $SLOTWISE_ARRAY_INDEX > n",
                name="parts",
                array="3,5",
                input_from="tool",
                collect="n",
            ),
            sh(
                "bin/show */n && echo >> 3/n && ls",
                bot,
                inputs="seed",
                input_from=["tool", "parts"],
            ),
        ]
    )
    ann.wait(last, timeout=120)
    assert said(ann, last) == ["3", "5", "3", "5", "bin", "seed"]


def test_passed_files_are_guarded_and_outlast_their_source(ann, bob):
    source = run(ann, sh("echo other > seed", inputs="seed", collect="seed")).id
    with pytest.raises(SlotwiseError, match="only ann or an admin may use the files"):
        bob.submit(sh("cat seed", input_from=source))
    clash = run(ann, sh("true", inputs="seed", input_from=source))
    assert (clash.state, clash.message) == (Task.FAILED, "two different files would be 'seed'")
    with pytest.raises(SlotwiseError, match="collects no files"):
        ann.submit(sh("true", input_from=clash.id))

    taker = ann.submit(sh("cat seed; exit 1", input_from=source, collect="seed", hold=True))
    with pytest.raises(SlotwiseError, match="depends on task"):
        ann.delete(source)
    ann.release(taker)
    ann.wait(taker, timeout=120)
    again = ann.wait(ann.retry(taker).tasks[0].id, timeout=120)
    assert said(ann, again) == ["other"]
    ann.delete(source)
    assert ann.fetch(taker, "got")[0].read_text() == "other\n"
    with pytest.raises(SlotwiseError, match=f"there is no task {source}"):
        ann.retry(taker)


def test_after_a_retry_the_next_task_gets_the_whole_array(ann, tmp_path):
    flaky = f"echo $SLOTWISE_ARRAY_INDEX > n; [ $(cat n) = 1 ] || ! mkdir {tmp_path}/once"
    parts, total = ann.submit_graph(
        [
            sh(flaky, name="parts", array="1-2", inputs="seed", collect="n"),
            sh("cat */n", input_from="parts"),
        ]
    )
    assert ann.wait(total, timeout=120).state == Task.SKIPPED
    again, total = ann.retry(parts, with_dependants=True).tasks
    assert said(ann, ann.wait(total.id, timeout=120)) == ["1", "2"]

    later = ann.submit(sh("cat */n", input_from=again.id, hold=True))
    with pytest.raises(SlotwiseError, match=f"task {later} depends on task {parts}"):
        ann.delete(parts)
    ann.cancel(later)
    ann.wait(later, timeout=120)
    ann.delete(parts)


def test_a_task_stays_while_a_retry_may_need_its_checkpoint(farm, ann):
    # No bot has this name, so the retries wait.
    first = ann.submit(sh("true", "absent", checkpoint="n", wait_for_capacity=True))
    last = first
    for _ in range(2):
        ann.cancel(last)
        ann.wait(last, timeout=120)
        last = ann.retry(last).tasks[0].id
    with pytest.raises(SlotwiseError, match=f"task {last} depends on task {first}"):
        ann.delete(first)
    assert outlasts_retention(farm, int(first))
    ann.cancel(last)
    ann.wait(last, timeout=120)
    assert not outlasts_retention(farm, int(first))


def test_only_an_identical_success_of_the_same_user_is_reused(farm, ann, bob, monkeypatch):
    spec = sh("od -An -N8 -tx8 /dev/urandom | tee out", inputs="seed", collect="out", reuse=True)
    first = run(ann, spec)
    os.mkdir("elsewhere")
    shutil.copy("seed", "elsewhere")
    monkeypatch.chdir("elsewhere")
    held = ann.submit(replace(spec, name="other", priority=150, hold=True))
    second = run(ann, spec)
    assert (second.state, second.exit_code, second.attempts[0].bot) == (Task.SUCCEEDED, 0, "")
    assert said(ann, second) == said(ann, first)
    shown = farm.cli("show", second.id).stdout
    assert f"Result of task {first.id}" in " ".join(shown.split())
    assert f"reused the result of task {first.id}" in farm.cli("why", second.id).stdout
    assert ann.get(held).state == Task.WAITING
    assert source_of(ann, ann.release(held).id) == first.id

    assert not source_of(bob, bob.submit(spec))
    assert not source_of(ann, ann.submit(replace(spec, env={"A": "1"})))
    Path("seed").write_text(secrets.token_hex())
    assert not source_of(ann, ann.submit(spec))
    failing = sh("exit 1", inputs="seed", reuse=True)
    assert [run(ann, failing).state for _ in range(2)] == [Task.FAILED] * 2

    written = said(ann, first)
    ann.delete(first.id)
    assert ann.fetch(second.id)[0].read_text().split() == written
    with pytest.raises(SlotwiseError, match=f"task {first.id}, which has been deleted"):
        said(ann, second)


def test_reuse_goes_by_index_and_by_the_content_of_passed_files(ann):
    def shards(text, array):
        source = ann.submit(sh(f"echo {text} > made", inputs="seed", collect="made"))
        task = run(ann, sh("cat made", array=array, input_from=source, reuse=True))
        elements = ann.list_tasks(task_filter(array=task.id))
        return task.id, [one.attempts[0].reused_from for one in elements]

    text = secrets.token_hex()
    first, _ = shards(text, "1-2")
    assert shards(f"'{text}'", "2-3")[1] == [f"{first}[2]", ""]
    assert shards(f"{text}.", "2")[1] == [""]


def test_retention_keeps_a_task_for_as_long_as_one_that_reused_it(farm, ann):
    spec = sh("echo once", inputs="seed", reuse=True)
    first, second = (int(run(ann, spec).id) for _ in range(2))
    assert outlasts_retention(farm, first)
    ann.delete(str(second))
    assert not outlasts_retention(farm, first)


def test_many_inputs_are_the_same_in_any_order(ann):
    names = [f"file{number}" for number in range(101)]
    for name in names:
        Path(name).touch()
    one, other = ann.prepare([sh("true", inputs=order) for order in (names, names[::-1])])
    assert one.inputs == other.inputs


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reuse": True}, "shared directory"),
        ({"reuse": True, "inputs": "seed", "output": "/out"}, "outside the scratch"),
        ({"checkpoint": "../a"}, "relative path"),
        ({"checkpoint": "."}, "relative path"),
        ({"checkpoint": "a", "cwd": "."}, "scratch directory"),
        ({"caches": {"a": "/a"}}, "relative path"),
        ({"caches": {"../a": "a"}}, "not a name"),
        ({"caches": {"a": "a", "b": "./a/b"}}, "overlap"),
        ({"caches": {"a": "a/b"}, "checkpoint": "a"}, "overlap"),
    ],
)
def test_options_that_cannot_work_are_refused(ann, options, cause):
    with pytest.raises(SlotwiseError, match=cause):
        ann.submit(sh("true", **options))


@pytest.mark.parametrize("bot", BOTS)
def test_a_cache_is_one_users_and_follows_no_link(ann, bob, bot):
    name = secrets.token_hex()
    count = sh("echo x >> a/b/n; mkdir -p a/b/d; wc -l < a/b/n", bot, caches={name: "a/b"})
    counts = [said(user, run(user, count)) for user in (ann, bob, ann)]
    assert counts == [["1"], ["1"], ["2"]]
    kept = run(ann, sh("touch c/d/more", bot, caches={name: "c"}, collect="c/n"))
    assert (kept.state, ann.fetch(kept)[0].read_text()) == (Task.SUCCEEDED, "x\nx\n")

    Path("mine/b").mkdir(parents=True)
    for script in (f"ln -s {os.getcwd()}/mine a", f"mkdir a; ln -s {os.getcwd()}/mine a/b"):
        task = run(ann, sh(f"rm -r a; {script}", bot, caches={name: "a/b"}))
        assert "was not kept" in task.attempts[0].notices[0]
    assert os.listdir("mine") == ["b"]
    assert said(ann, run(ann, count)) == ["1"]


def test_a_task_goes_to_the_bot_that_has_its_cache(farm, ann):
    for bot in ("open", "boxed"):
        caches = {secrets.token_hex(): "c"}
        run(ann, sh("true", bot, caches=caches))
        # The bot tells of the cache when it completes the lease.
        wait_until(lambda: farm.sql("SELECT count(*) FROM reservation") == [(0,)])
        assert run(ann, sh("true", "", caches=caches)).attempts[0].bot == bot


@pytest.mark.parametrize("bot", BOTS)
def test_a_checkpoint_is_replaced_only_by_a_whole_one(ann, bot):
    Path("state").mkdir()
    Path("state/shipped").touch()
    script = """case $SLOTWISE_ATTEMPT in
        1) cd state; rm shipped; mkdir 1 empty; echo one > 1/.n; ln -s "$PWD/1" last; exit 1;;
        2) echo two > state/1/.n; mkfifo state/pipe; exit 1;;
        3) echo three > state/1/.n; ln -s /etc state/out; exit 1;;
        4) rm -r state; ln -s /etc state; exit 1;;
        5) cat state/last/.n; ls state;;
        esac"""
    task = run(ann, sh(script, bot, inputs="state", checkpoint="./state/", retries=4))
    assert said(ann, task) == ["one", "1", "empty", "last"]
    assert [one.saved_checkpoint for one in task.attempts] == [True] + [False] * 4
    assert all("was not saved" in one.notices[0] for one in task.attempts[1:4])


def test_a_checkpoint_survives_an_eviction_and_a_retry_and_goes_to_another_bot(ann):
    script = """echo $SLOTWISE_ATTEMPT >> n; cat n
        case $(wc -l < n) in 1) exec sleep 1000;; 2|3) exit 1;; esac"""
    task_id = ann.submit(sh(script, "", checkpoint="n", retries=1))
    wait_until(lambda: said(ann, task_id))
    ann.requeue(task_id)
    evicted, failed, last = ann.wait(task_id, timeout=120).attempts
    assert evicted.state == evicted.EVICTED and failed.bot != last.bot
    again = ann.wait(ann.retry(task_id).tasks[0].id, timeout=120)
    assert said(ann, again) == ["1", "2", "3", "1"]


def test_a_rank_that_succeeded_keeps_its_checkpoint_when_another_fails(farm, ann):
    script = """echo $SLOTWISE_ATTEMPT >> n; cat n
        [ $SLOTWISE_RANK = 0 -o $SLOTWISE_ATTEMPT = 2 ] || exec sleep 1000"""
    gang = {"slots": 2, "request": "span[ptile=1]", "launch": "all"}
    task_id = ann.submit(sh(script, "", checkpoint="n", retries=1, **gang))
    wait_until(lambda: farm.sql("SELECT 1 FROM checkpoint WHERE key >> 25 = %s", int(task_id)))
    wait_until(lambda: said(ann, task_id) == ["1", "1"])
    ann.signal(task_id, "KILL")
    assert ann.wait(task_id, timeout=120).state == Task.SUCCEEDED
    assert sorted(said(ann, task_id)) == ["1", "1", "2", "2"]


def test_a_checkpoint_is_saved_at_a_time_out(ann):
    spec = sh("exec sleep 1000", inputs="seed", checkpoint="seed", time_limit=0.1)
    (attempt,) = run(ann, spec).attempts
    assert (attempt.state, attempt.saved_checkpoint) == (attempt.TIMED_OUT, True)


def test_the_example_builds_on_one_bot_tests_on_another_and_then_does_no_work(farm, ann):
    folder = shutil.copytree(EXAMPLE, farm.folder / "project")
    if has_namespaces():
        assert run(ann, sh(f"test ! -e {folder}", "boxed", inputs="seed")).state == Task.SUCCEEDED
    env = farm.env(farm.token("user", "cy"))
    env["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]

    def bots_used():
        assert (
            subprocess.check_output(folder / "run.sh", env=env).split()[-3:]
            == b"5 tests passed".split()
        )
        report, shards, build = list(ann.list_tasks(task_filter(user="cy")))[:3]
        tasks = [build, *ann.list_tasks(task_filter(array=shards.id)), report]
        return [attempt.bot for task in tasks for attempt in task.attempts]

    assert bots_used()[:4] == ["open", "boxed", "boxed", "boxed"]
    assert bots_used() == [""] * 5


def executor(farm, bot="open", python="", **options):
    spec = TaskSpec(dimensions={"id": bot}, **options)
    return Executor(spec, python=python, server=farm.server, token=farm.token("user", "ann"))


@pytest.mark.parametrize("bot", BOTS[:2])
def test_functions_go_out_and_values_and_exceptions_come_back(farm, ann, bot):
    for number in range(101):
        Path(f"module{number}.py").write_text(f"value = {number}")
    offset = 10

    def fail_here():
        raise KeyError("why")

    with executor(farm, bot, inputs=".", slots=2) as pool:
        values = pool.map(lambda n: __import__(f"module{n}").value + offset, [1, 100])
        slots = pool.submit(os.getenv, key="SLOTWISE_SLOTS")
        error = pool.submit(fail_here).exception()
    assert (list(values), slots.result()) == ([11, 110], "2")
    assert (type(error), error.args) == (KeyError, ("why",))
    assert "in fail_here" in "".join(traceback.format_exception(error))
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(print)


def test_a_function_that_is_cancelled_dies_or_meets_another_python(farm, ann, monkeypatch):
    with executor(farm, name=(name := secrets.token_hex())) as pool:
        asleep = pool.submit(time.sleep, 1000)
        (task,) = wait_until(lambda: list(ann.list_tasks(task_filter(name=name, states="running"))))
        assert asleep.cancel() and concurrent.futures.wait([asleep]).done
        assert ann.wait(task.id, timeout=120).state == Task.CANCELLED
        with pytest.raises(FunctionError, match="ended FAILED; exit code 3"):
            pool.submit(os._exit, 3).result()
        assert pool.submit(int).result() == 0
    source = next(iter(ann.list_tasks(task_filter(name=name, states="succeeded"))))
    with executor(farm, input_from=source.id) as pool, pytest.raises(FunctionError):
        pool.submit(os._exit, 3).result()
    monkeypatch.setattr(callee, "python_version", lambda: "cpython 3.0")
    mismatch = pytest.raises(FunctionError, match=r"comes from cpython 3\.0, and the bot's .* is ")
    with executor(farm, python=sys.executable) as pool, mismatch:
        pool.submit(print).result()
