"""What a what-if reports, in the terminal, as JSON and on its page."""

import html
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest

from slotwise.farmfile.load import load_farm
from slotwise.recording import frames
from slotwise.recording.recorder import Recorder
from slotwise.scheduler.core import Core
from slotwise.scheduler.events import (
    FarmApplied,
    Host,
    HostSet,
    Job,
    JobAdded,
    JobEnded,
    Shape,
    SharedCountSet,
)
from tests.support.simulation import recorded, slotwise


class Report(NamedTuple):
    text: list[str]
    unchanged: dict
    changed: dict
    page: dict[str, str]
    """The text of each section, by id, in order."""


@pytest.fixture
def what_if(tmp_path):
    def run(recording, farm, *more):
        (tmp_path / "r").write_bytes(recording)
        (tmp_path / "farm.yaml").write_text(farm)
        command = ("replay", tmp_path / "r", "--farm", tmp_path / "farm.yaml", *more)
        text = slotwise(*command, "--report", tmp_path / "page.html").out.splitlines()
        source = (tmp_path / "page.html").read_text()
        page = {
            name: " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())
            for name, body in re.findall('<section id="(.*?)">(.*?)</section>', source, re.S)
        }
        return Report(text, *slotwise(*command, "--json").lines, page)

    return run


class Pool:
    """Records what a backend tells its scheduler. Times are in seconds."""

    def __init__(self, **slots):
        self.recorder, self.chunks = Recorder(Core(), 0), []
        self.hosts = {name: Host(name, {"slots": count}) for name, count in slots.items()}
        self.at(0, *map(HostSet, self.hosts.values()))

    def at(self, seconds, *events, cycle=True):
        for event in events:
            if isinstance(event, JobAdded):
                event = JobAdded(replace(event.job, queued_at_ms=seconds * 1000))
            self.recorder.apply(event, seconds * 1000)
        if cycle:
            self.recorder.cycle(seconds * 1000)

    def drain(self, name):
        return HostSet(replace(self.hosts[name], accepting=False))

    def restart(self, seconds):
        self.chunks += self.recorder.take()
        self.recorder = Recorder(Core.restore(self.recorder.core.snapshot()), seconds * 1000)

    def recording(self):
        self.chunks += self.recorder.take()
        return frames.header("p") + b"".join(one.data for one in self.chunks) + frames.end_mark()


def add(job_id, **shape):
    return JobAdded(Job(job_id, Shape(user="ann", **shape), task=job_id.partition(".")[0]))


def test_an_unchanged_file_makes_no_difference_despite_drains_a_restart_and_an_apply(what_if):
    farm = "limits: {two: {max: {tasks: 2}}}"
    pool = Pool(a=2, b=1)
    pool.at(1, add("1"), add("2"), add("3"))
    pool.at(5, FarmApplied(load_farm(farm)), pool.drain("a"), add("4"))
    pool.at(10, JobEnded("1", finished=False), add("1.2"))
    pool.at(20, JobEnded("2"), HostSet(pool.hosts["a"]))
    pool.restart(30)
    pool.at(30, JobEnded("3"), cycle=False)
    pool.at(60)  # The new leader has waited for its bots, which a simulation does not.
    pool.at(70, JobEnded("4"), JobEnded("1.2"))

    report = what_if(pool.recording(), farm)

    assert report.changed["change"] == []
    for row in (report.changed["effect"][by] for by in ("queues", "users")):
        ((_, figures),) = row.items()
        assert figures["outcome"] == "same" and figures["unchanged"] == figures["changed"]
    assert report.text[3].startswith("No difference") and "No difference" in report.page["verdict"]
    fit = report.unchanged["fit"]
    assert fit["close_share"] == 0.75
    assert fit["recorded"]["max_wait"] - fit["simulated"]["max_wait"] == 30
    assert "3 of 4 tasks" in report.page["fit"] and "loose match" in report.page["fit"]
    assert fit["verdict"] in report.text


def test_the_change_names_the_followed_counts_that_a_new_count_replaces(what_if):
    farm = "resources: {vcs: {shared: 20}, verdi: {shared: 5}}"
    pool = Pool(a=1)
    pool.at(1, FarmApplied(load_farm(farm)), add("1"))
    pool.at(2, SharedCountSet("vcs", 12), SharedCountSet("verdi", 3))
    pool.at(3, SharedCountSet("vcs", 9), JobEnded("1"))

    assert what_if(pool.recording(), farm.replace("20", "21")).changed["change"] == [
        "~ resources.vcs.shared: 20 -> 21",
        "- what `licences set` or `follow` made the count of vcs: 9 to 12",
    ]


SHARED_HOST = """
farm: {queues: {big: {}, small: {}}}
hosts: [{name: h, resources: {slots: 4}}]
tasks:
  - {name: first, queue: small, user: bo, runs: 10, slots: 4}
  - {name: narrow, queue: big, user: ann, at: 1, runs: 10}
  - {name: wide, queue: big, user: ann, at: 2, runs: 100, slots: 4, array: 1-2}
"""


@pytest.mark.parametrize(("cap", "count"), [(0, 3), (1, 2)])
def test_tasks_that_never_start_are_the_headline(what_if, cap, count):
    farm = f"""
    queues: {{big: {{}}, small: {{}}}}
    limits: {{tight: {{queues: [big], max: {{slots: {cap}}}}}}}
    """
    report = what_if(recorded(SHARED_HOST), farm)

    headline = f"With this change, {count} tasks would never start: {count} in big."
    assert report.text[3] == headline and report.changed["verdict"].startswith(headline)
    assert list(report.page)[:4] == ["change", "verdict", "never-start", "queues"]
    assert headline in report.page["verdict"] and "limit tight" in report.page["never-start"]
    assert len(report.changed["never_start"]) == report.changed["never_started"] == count
    assert next(iter(report.changed["effect"]["queues"])) == "big"
    assert report.changed["effect"]["users"]["ann"]["outcome"] == "loses"
    assert report.changed["queues"]["big"]["mean_wait"] == (9 if cap else None)
    if cap:  # The two long waits are gone, and that must not read as a shorter wait.
        assert "big loses 3 0 → 2 9s 9s " in report.page["queues"]
    else:
        assert re.search(r"big loses 3 0 → 3 [\w.]+ → never", report.page["queues"])


@pytest.mark.parametrize("rerun_seconds", [100, 1], ids=["afresh", "from a checkpoint"])
@pytest.mark.parametrize("queued_first", [False, True])
def test_a_drain_evicts_two_of_three_tasks(what_if, rerun_seconds, queued_first):
    pool = Pool(a=2)
    pool.at(1, add("1"), add("2"), add("3"))
    pool.at(5, pool.drain("a"))
    for seconds, task in ((20, "1"), (25, "2")):
        events = [JobEnded(task, finished=False), add(f"{task}.2")]
        pool.at(seconds, *(reversed(events) if queued_first else events))
    pool.at(30, HostSet(Host("b", {"slots": 3})))
    pool.at(30 + rerun_seconds, JobEnded("3"), JobEnded("1.2"), JobEnded("2.2"))

    report = what_if(pool.recording(), "")

    for run in (report.unchanged["fit"]["recorded"], report.unchanged, report.changed):
        assert (run["tasks"], run["evictions"]) == (3, 2)
        assert run["mean_wait"] == pytest.approx((10 + 5 + 29) / 3)
    assert re.search(r"default same 3 0 .* 2$", report.page["queues"])
    assert any(re.fullmatch(r"default +same +3 .* 2", line) for line in report.text)
    elsewhere = what_if(pool.recording(), "", "--remove-hosts", "a").changed
    assert (elsewhere["tasks"], elsewhere["evictions"]) == (3, 0)


def test_retries_and_later_slices_count_once_and_follow_the_simulated_task(what_if):
    pool = Pool(a=1)
    pool.at(0, add("1"), add("2", min_slots=2))
    pool.at(10, JobEnded("1"))
    pool.at(12, add("1.2"))
    pool.at(15, JobEnded("2", finished=False), add("2.2"))
    pool.at(22, JobEnded("1.2"))
    pool.at(52, JobEnded("2.2"))

    report = what_if(pool.recording(), "", "--add-hosts", "a:2")

    for run in (report.unchanged["fit"]["recorded"], report.unchanged):
        assert (run["tasks"], run["started"], run["evictions"], run["max_wait"]) == (2, 2, 0, 22)
    assert (report.changed["tasks"], report.changed["max_wait"]) == (2, 0)
    assert report.changed["change"] == ["+ 2 hosts like a"]


def test_a_user_who_loses_in_a_queue_that_gains_is_named_after_the_change(what_if):
    scenario = """
    hosts: [{name: h, resources: {slots: 1}}]
    tasks:
      - {name: long, user: ann, runs: 100, array: 1-3}
      - {name: short, user: bo, at: 1, runs: 1, array: 1-5}
    """
    report = what_if(recorded(scenario), "queues: {default: {order: fair}}")

    assert report.text[:2] == ["The change:", "  ~ queues.default.order: fifo -> fair"]
    queues, users = report.text[3:5]
    assert re.fullmatch(r"No queue loses; queue default \(mean wait .*\) gains\.", queues)
    assert re.fullmatch(r"User ann \(mean wait 1m40s -> 1m43s\) loses; user bo .* gains\.", users)
    assert report.changed["verdict"] == f"{queues} {users}"
    assert "fifo → fair" in report.page["change"]
    assert f"{queues} {users}".replace("->", "→") in report.page["verdict"]
    assert re.search("ann loses .* bo gains", report.page["users"])


def test_one_more_start_does_not_hide_a_longer_wait(what_if):
    scenario = """
    farm: {limits: {none: {users: [ann], max: {gpu: 0}}}}
    hosts: [{name: h, resources: {slots: 1, gpu: 1}}]
    tasks:
      - {name: train, user: ann, runs: 100, time_limit: 100, request: "rusage[gpu=1]"}
      - {name: test, user: ann, at: 1, runs: 1}
    """
    assert what_if(recorded(scenario), "").text[4] == (
        "It is mixed for user ann (starts 1 more task, but mean wait 0s -> 1m39s)."
    )


def test_a_recording_of_format_1_takes_a_what_if():
    path = Path(__file__).parents[1] / "recording/format-1.rec"
    unchanged, changed = slotwise("replay", path, "--remove-hosts", "*", "--json").lines
    assert (unchanged["tasks"], unchanged["started"]) == (8, 6)
    assert "6 tasks would never start" in changed["verdict"]
