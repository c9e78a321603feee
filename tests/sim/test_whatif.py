import json
import re
from xml.etree import ElementTree

import pytest

from slotwise.farmfile.load import load_farm
from slotwise.recording import frames
from slotwise.recording.reader import Recording
from slotwise.recording.recorder import Recorder
from slotwise.scheduler.core import Core
from slotwise.scheduler.events import Host, HostSet, Job, JobAdded, JobEnded, Shape
from slotwise.sim.charts import Series, averaged, line_chart
from slotwise.sim.engine import simulate
from slotwise.sim.recorded import read_run
from tests.support.simulation import SCENARIOS, busy_scenario, moments, recorded, slotwise


def figures(line):
    return {key: line[key] for key in (*line["queues"]["a"], "queues")}


@pytest.fixture
def backfill(tmp_path):
    path = tmp_path / "backfill.rec"
    path.write_bytes(recorded((SCENARIOS / "backfill.yaml").read_text()))
    return path


@pytest.mark.parametrize("seed", range(4))
def test_an_unchanged_farm_reproduces_the_recorded_figures(tmp_path, seed):
    scenario = busy_scenario(seed) | ({"sessions": list(range(0, 300, 7))} if seed == 3 else {})
    (tmp_path / "s.yaml").write_text(json.dumps(scenario))
    (tmp_path / "farm.yaml").write_text(json.dumps(scenario["farm"]))
    original = slotwise("sim", tmp_path / "s.yaml", "--json", "--record", tmp_path / "r").lines[-1]
    before, after = slotwise(
        "replay", tmp_path / "r", "--farm", tmp_path / "farm.yaml", "--json"
    ).lines
    assert original["evictions"] > 0
    assert (before["run"], after["run"]) == ("unchanged", "what-if")
    assert figures(original) == figures(before["fit"]["recorded"]) == figures(after)
    assert figures(before) == figures(after) and before["fit"]["close_share"] == 1


def test_a_new_farm_is_shown_beside_the_old(backfill, tmp_path):
    (tmp_path / "farm.yaml").write_text("queues: {default: {strategy: strict}}")
    lines = slotwise("replay", backfill, "--farm", tmp_path / "farm.yaml").out.splitlines()
    row = next(line for line in lines if line.startswith("default"))
    assert re.split(r"\s\s+", row)[:5] == ["default", "loses", "4", "0", "1m2s -> 1m38s"]


def test_hosts_can_be_added_and_removed(backfill):
    assert slotwise("replay", backfill, "--add-hosts", "h:2", "--json").lines[1]["max_wait"] == 0
    assert slotwise("replay", backfill, "--remove-hosts", "h*", "--json").lines[1]["started"] == 0
    assert "no host 'g'" in slotwise("replay", backfill, "--remove-hosts", "g").err


def test_a_farm_without_a_recorded_queue_is_refused(tmp_path):
    (tmp_path / "r").write_bytes(recorded((SCENARIOS / "reclaim.yaml").read_text()))
    (tmp_path / "farm.yaml").write_text("queues: {a: {}}")
    output = slotwise("replay", tmp_path / "r", "--farm", tmp_path / "farm.yaml")
    assert output.code == 1
    assert "task 'mine': there is no queue 'b'" in output.err


def test_unfinished_tasks_get_a_stated_run_time_in_both_outcomes():
    def add(name, now_ms, **shape):
        recorder.apply(JobAdded(Job(name, Shape(**shape), name, queued_at_ms=now_ms)), now_ms)
        recorder.cycle(now_ms)

    recorder = Recorder(Core(), 0)
    recorder.apply(HostSet(Host("h", {"slots": 1})), 0)
    add("done", 0)
    recorder.apply(JobEnded("done"), 20_000)
    add("running", 20_000)
    add("waiting", 21_000, time_limit_ms=7000)
    chunks = recorder.take()
    # The next backend finds a task that the last one never recorded.
    state = recorder.core.snapshot()
    core = Core.restore(state)
    core.apply(JobAdded(Job("late", Shape(user="x"), "late", queued_at_ms=22_000)), 22_000)
    chunks += Recorder(Core.restore(core.snapshot()), 22_000).take()
    data = frames.header("p") + b"".join(chunk.data for chunk in chunks) + frames.end_mark()

    run, lines = read_run(Recording(data)), []
    again = simulate(run.workload, tell=lines.append)
    assert moments(lines, "end") == [(20, "done"), (40, "running"), (47, "waiting"), (67, "late")]
    assert again.figures() == run.tally.figures()
    for note, basis in zip(run.assumptions, ("like tasks", "time limit", "all tasks"), strict=True):
        assert note.startswith("1 task never finished")
        assert basis in note


def test_a_task_that_now_starts_before_its_move_stays_under_its_recorded_queue(tmp_path):
    core = Core(load_farm("queues: {a: {}, b: {}}"))
    recorder = Recorder(core, 0)
    recorder.apply(HostSet(Host("h", {"slots": 1})), 0)
    for name in "first", "moved", "dropped":
        recorder.apply(JobAdded(Job(name, Shape(queue="a"), name)), 0)
    recorder.cycle(0)
    recorder.apply(JobEnded("moved", False), 5000)
    recorder.apply(JobAdded(Job("moved again", Shape(queue="b"), "moved")), 5000)
    recorder.apply(JobEnded("dropped", False), 5000)
    for name, time_ms in ("first", 10_000), ("moved again", 20_000):
        recorder.apply(JobEnded(name, True), time_ms)
        recorder.cycle(time_ms)
    chunks = b"".join(chunk.data for chunk in recorder.take())
    (tmp_path / "r").write_bytes(frames.header("p") + chunks + frames.end_mark())

    output = slotwise("replay", tmp_path / "r", "--add-hosts", "h:2")

    assert re.search(r"^b +gains +1 ", output.out, re.MULTILINE)
    assert "(now" not in output.out
    assert "1 task left the queue unfinished" in output.out + output.err


def test_a_report_is_one_page_of_charts_in_which_names_stay_text(tmp_path):
    scenario = (SCENARIOS / "reclaim.yaml").read_text().replace(" a:", " <i>a:")
    (tmp_path / "s.yaml").write_text(scenario.replace("queue: a", "queue: <i>a"))
    slotwise(
        "sim", tmp_path / "s.yaml", "--record", tmp_path / "r", "--report", tmp_path / "1.html"
    )
    slotwise("replay", tmp_path / "r", "--add-hosts", "h", "--report", tmp_path / "2.html")
    for runs in (1, 2):
        page = (tmp_path / f"{runs}.html").read_text()
        charts = [ElementTree.fromstring(svg) for svg in re.findall("<svg.*?</svg>", page)]
        assert [chart.get("aria-label") for chart in charts] == ["Utilization", "Backlog", "Waits"]
        assert [len(chart.findall("path[@fill='none']")) for chart in charts] == [runs] * 3
        assert "&lt;i&gt;a" in page
        assert not re.search("<script|<i>|src=|href=|url\\(", page)


def test_a_long_series_is_averaged_over_time():
    steps = [(0, 8), (1, 0), (2, 0), (4, 6), (6, 2)]
    assert averaged(steps, end=8, buckets=2) == [(0, 2), (2, 2), (6, 4), (8, 4)]


def test_a_chart_of_nothing_still_has_axes_and_a_legend():
    chart = ElementTree.fromstring(line_chart("t", [Series("<a>", []), Series("b", [(5, 0)])]))
    assert {"<a>", "b", "0", "5"} <= {text.text for text in chart.iter("text")}


def test_a_run_that_fails_keeps_the_old_files_and_one_that_succeeds_replaces_them(tmp_path):
    scenario = SCENARIOS / "reclaim.yaml"
    recording, report, farm = (tmp_path / name for name in ("a.rec", "old.html", "farm.yaml"))
    recording.write_bytes(kept := recorded(scenario.read_text()))
    report.write_text("old")
    report.chmod(0o640)
    farm.write_text("")

    for arguments, cause in (
        (("replay", recording, "--farm", farm, "--report", report), "has no place for task"),
        (("sim", scenario, "--record", recording, "--report", farm / "x"), "cannot write"),
    ):
        done = slotwise(*arguments)
        assert done.code == 1 and cause in done.err
        assert (report.read_text(), recording.read_bytes()) == ("old", kept)

    assert slotwise("replay", recording, "--report", report).code == 0
    assert "<svg" in report.read_text() and report.stat().st_mode & 0o777 == 0o640
    assert set(tmp_path.iterdir()) == {recording, report, farm}


def test_the_time_before_a_begin_time_is_no_wait():
    recorder = Recorder(Core(), 0)
    recorder.apply(HostSet(Host("h", {"slots": 1})), 0)
    recorder.apply(JobAdded(Job("first", Shape(), "first")), 0)
    recorder.apply(JobAdded(Job("later", Shape(), "later", not_before_ms=50_000)), 0)
    recorder.cycle(0)
    for name, now_ms in (("first", 60_000), ("later", 70_000)):
        recorder.apply(JobEnded(name), now_ms)
        recorder.cycle(now_ms)
    data = frames.header("p") + b"".join(one.data for one in recorder.take()) + frames.end_mark()

    run = read_run(Recording(data))
    assert run.tally.figures().max_wait == simulate(run.workload).figures().max_wait == 10
