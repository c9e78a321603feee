import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotwise.common.errors import InputError
from slotwise.sim.scenario import load_scenario
from tests.support.simulation import SCENARIOS, moments, slotwise, told

ONE_HOST = "hosts: [{name: h, resources: {slots: 2}}]\n"


def run(name):
    return slotwise("sim", SCENARIOS / f"{name}.yaml", "--json").lines


def starts(lines):
    return [(one["time"], one["task"], one["hosts"]) for one in lines if one["event"] == "start"]


def pends(lines):
    return [(one["time"], one["task"], one["reason"]) for one in lines if one["event"] == "pend"]


def test_a_short_task_backfills_and_a_long_one_does_not():
    lines = run("backfill")
    assert moments(lines, "start") == [(0, "first"), (3, "short"), (100, "wide"), (150, "long")]
    assert pends(lines)[:2] == [(1, "wide", "HOST_RESOURCES"), (2, "long", "RESERVED")]


def test_the_summary_follows_from_the_waits():
    summary = run("backfill")[-1]
    assert (summary["event"], summary["tasks"], summary["started"]) == ("summary", 4, 4)
    assert (summary["mean_wait"], summary["max_wait"]) == ((99 + 148) / 4, 148)
    assert summary["mean_bounded_slowdown"] == pytest.approx((2 + 149 / 50 + 648 / 500) / 4)
    assert summary["utilization"] == pytest.approx((600 + 400 + 1000 + 80) / (8 * 650))


def test_limits_hold_back_compounds():
    lines = run("limits-and-compounds")
    assert starts(lines) == [
        (2000, "201", {"w01": 3}),
        *((2000, f"arr[{index}]", {"w02": 1}) for index in (1, 2, 3)),
        (3000, "202", {"w01": 3, "w02": 2}),
        (3000, "203", {"w02": 1}),
    ]
    assert lines[0]["shared"] == {"license": 1}
    reasons = {"202": "LIMIT", "203": "LIMIT", "204": "TOO_BIG", "205": "TOO_BIG"}
    assert pends(lines) == [(2000, *pair) for pair in reasons.items()]
    assert (lines[-1]["tasks"], lines[-1]["started"]) == (8, 6)


def test_a_smaller_array_leaves_room_under_the_limit():
    text = (SCENARIOS / "limits-and-compounds.yaml").read_text().replace('"1-3"', '"1-2"')
    assert (2000, "203", {"w02": 1}) in starts(told(text))


def test_a_gang_waits_for_one_rack():
    lines = run("one-rack")
    assert starts(lines) == [(0, "pinned", {"b1": 4}), (100, "gang", {"b1": 4, "b2": 4})]
    assert pends(lines) == [(1, "gang", "TOPOLOGY")]


def test_reclaim_evicts_only_what_it_needs_and_holds_the_room():
    lines = run("reclaim")
    evictions = [line for line in lines if line["event"] == "evict"]
    assert [(line["time"], line["for"]) for line in evictions] == [(10, "mine")] * 3
    assert pends(lines)[0] == (10, "mine", "AWAITING_EVICTION")
    assert [time for time, _ in moments(lines, "start")] == [0] * 8 + [15] + [65] * 3
    restarted = {task for time, task in moments(lines, "start") if time == 65}
    assert restarted == {line["task"] for line in evictions}
    assert [time for time, _ in moments(lines, "end")] == [65] + [1000] * 5 + [1065] * 3


def test_licences_are_held_once_for_a_task_on_two_hosts():
    lines = run("two-hosts-and-licences")
    assert (lines[0]["hosts"], lines[0]["shared"]) == ({"a": 3, "b": 1}, {"lic": 2, "lic2": 5})
    assert pends(lines) == [(0, "greedy", "SHARED_RESOURCE")]
    assert moments(lines, "start") == [(0, "split"), (10, "greedy")]


def test_tasks_of_one_instant_keep_the_files_order():
    tasks = [{"name": name, "runs": 0.5, "slots": 2} for name in ("z", "10", "9", "a")]
    lines = told(ONE_HOST + f"tasks: {json.dumps(tasks)}")
    assert moments(lines, "start") == [(0, "z"), (0.5, "10"), (1, "9"), (1.5, "a")]


def test_a_queues_defaults_apply_and_a_task_stops_at_its_limit():
    lines = told(
        ONE_HOST + "farm: {queues: {default: {default_time_limit: 1m, default_expire: 30}}}\n"
        "tasks: [{name: a, runs: 1h, slots: 2}, {name: b, runs: 5}]"
    )
    assert (moments(lines, "end"), moments(lines, "cancel")) == ([(60, "a")], [(30, "b")])


def test_a_victim_without_grace_exits_at_once():
    lines = told(
        ONE_HOST + "farm: {queues: {default: {preempt: true}}}\n"
        "tasks: [{name: a, runs: 50, slots: 2}, {name: b, at: 5, runs: 5, priority: 1}]"
    )
    assert moments(lines, "start") == [(0, "a"), (5, "b"), (10, "a")]


def test_another_farm_file_replaces_the_scenarios(tmp_path):
    (tmp_path / "farm.yaml").write_text("queues: {default: {strategy: strict}}")
    output = slotwise(
        "sim", SCENARIOS / "backfill.yaml", "--farm", tmp_path / "farm.yaml", "--json"
    )
    assert (150, "short") in moments(output.lines, "start")


def test_plain_output_has_the_events_and_a_table():
    lines = slotwise("sim", SCENARIOS / "two-hosts-and-licences.yaml").out.splitlines()
    assert lines[0].strip() == "0  start  split on {a: 3, b: 1} with lic 2, lic2 5"
    assert lines[-1].split() == ["default", "2", "2", "5s", "10s", "1.50", "31.2%", "0"]


def test_an_output_never_overwrites_an_input(tmp_path):
    scenario = tmp_path / "s.yaml"
    scenario.write_text(ONE_HOST)
    assert "already in use" in slotwise("sim", scenario, "--record", scenario).err
    assert scenario.read_text() == ONE_HOST


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ("{name: b}", "runs: this key is required"),
        ("{name: b, runs: -1}", "not a duration"),
        ("{name: b, runs: .inf}", "not a duration"),
        ("{name: b, runs: 1, slots: 0}", "1 or more"),
        ("{name: b, runs: 1, slots: [4, 2]}", "ends below"),
        ("{name: b, runs: 1, slot: 2}", "did you mean 'slots'"),
        ("{name: b, runs: 1, queue: nope}", "no queue 'nope'"),
        ("{name: b, runs: 1, array: 3-1}", "ends before"),
        ("{name: b, runs: 1, request: 'span[stripe]'}", "stripe"),
        ("{name: b, runs: 1, request: 'rusage[lic=1]'}", "declares the resource 'lic'"),
        ('{name: "b\\e[2J", runs: 1}', "not a name"),
        ("{name: a, runs: 1}", "already a task 'a'"),
    ],
)
def test_a_bad_task_is_refused_with_its_file_and_line(tmp_path, task, cause):
    path = tmp_path / "bad.yaml"
    path.write_text(ONE_HOST + f"tasks:\n  - {{name: a, runs: 1}}\n  - {task}\n")
    output = slotwise("sim", path)
    assert (output.code, output.out) == (1, "")
    assert output.err.startswith(f"error: {path}: line 4: tasks[1]")
    assert cause in output.err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("hosts:\n- {name: n, count: 11}\n- {name: n11}", "line 3: .* already a host 'n11'"),
        ("hosts:\n- {name: n, count: 1000000000}", "line 2: .*count"),
        ("farm:\n  scheduler:\n    budgets: {magic: 1s}", "line 3: .*'magic'"),
    ],
)
def test_a_bad_scenario_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        load_scenario(text)


@settings(derandomize=True, max_examples=80, deadline=None)
@given(st.integers(330, 610), st.integers(0, 6), st.text("[]{}:,-019 ", max_size=2))
def test_any_edit_runs_or_is_refused(position, length, inserted):
    text = (SCENARIOS / "reclaim.yaml").read_text()
    try:
        lines = told(text[:position] + inserted + text[position + length :])
    except InputError as error:
        assert str(error).startswith("line ")
    else:
        assert {task for _, task in moments(lines, "start")} == {
            t for _, t in moments(lines, "end")
        }


def test_a_cap_on_a_misspelt_resource_gets_a_warning(tmp_path):
    path = tmp_path / "typo.yaml"
    path.write_text(
        "farm: {limits: {cap: {max: {slot: 1, mem: 1, tasks: 1}}}}\n"
        "hosts: [{name: h, resources: {slots: 1, mem: 1}}]"
    )
    assert slotwise("sim", path).err == (
        "warning: limits.cap.max caps 'slot', which no host has; did you mean 'slots'?\n"
    )


def test_a_recording_is_sent_to_replay(tmp_path):
    slotwise("sim", SCENARIOS / "reclaim.yaml", "--record", tmp_path / "a.rec")
    assert "slotwise replay" in slotwise("sim", tmp_path / "a.rec").err


def test_a_scenario_has_shares_of_gpus_and_maintenance_windows(tmp_path):
    path = tmp_path / "window.yaml"
    path.write_text("""
        hosts: [{name: h, resources: {slots: 4, gpu: 1}, windows: [{at: 1m, lasts: 40}]}]
        tasks:
          - {name: short, array: 1-3, gpus: 0.5, runs: 10, time_limit: 20}
          - {name: long, gpus: 1, request: "span[hosts=1]", runs: 10, time_limit: 2m}
    """)
    assert moments(slotwise("sim", path, "--json").lines, "start") == [
        (0, "short[1]"), (0, "short[2]"), (10, "short[3]"), (100, "long"),
    ]  # fmt: skip
    with pytest.raises(InputError, match=r"tasks\[0\]\.gpus.*neither a whole number"):
        load_scenario(ONE_HOST + "tasks: [{name: t, runs: 1, gpus: 1.5}]")
