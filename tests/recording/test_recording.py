import dataclasses
import itertools
import json
import random
import typing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotwise.common.errors import InputError
from slotwise.farmfile.load import load_farm
from slotwise.recording import frames
from slotwise.recording.decode import Batch, SegmentDecoder
from slotwise.recording.encode import SegmentEncoder
from slotwise.recording.reader import Recording
from slotwise.recording.recorder import Recorder
from slotwise.recording.replay import Replay
from slotwise.scheduler import events
from slotwise.scheduler.core import Core
from slotwise.scheduler.events import Allocation, Host, HostShare, Job, Record, Shape
from slotwise.sim.scenario import load_scenario
from slotwise.v1 import recording_pb2
from tests.support.simulation import SCENARIOS, busy_scenario, moments, recorded, slotwise

Messages = recording_pb2.Recording

FARM = load_farm("resources: {lic: {shared: 2}}\nlimits: {l: {per: host, max: {slots: 75%}}}")
SHAPE = Shape("rusage[lic=1]", 1, 2, (("os", ("a", "b")),), "h", ("g",), "q", "n", "u", 5, True)
SHAPE = dataclasses.replace(SHAPE, preferences=(("cache", ("c",)),))
JOB = Job("id", SHAPE, "task", 7, 8, 9, "array", 3, 2, 11)
HOST = Host(
    "h",
    {"slots": 4},
    {"os": ("a",)},
    accepting=False,
    windows=(events.Window(5, 9, "fans"),),
    set_aside=True,
    set_aside_for=("ann",),
)
SHARE = HostShare("h", (Record("gpu", 0.46),), (("gpu", (3,)),))
RUNNING = events.RunningJob(JOB, Allocation((SHARE,), (Record("lic", 1),)), 4, "other", ("g",))
SNAPSHOT = events.Snapshot(FARM, (HOST,), (JOB,), (RUNNING,), ("q",), {"lic": 1}, {"k": [1.5]})
SNAPSHOT = dataclasses.replace(SNAPSHOT, lined_up=("id",))
EVENTS = [
    events.HostSet(HOST),
    events.JobEnded("a", finished=False),
    events.JobAdded(JOB),
    events.HostRemoved("h"),
    events.JobEnded("b"),
    events.JobsLinedUp(("c", "d")),
    events.JobEnded("id", heir="c"),
    events.JobReturned("d"),
    events.MemberEnded("id", "h"),
    events.JobRetimed("id", 90_000),
    events.FarmApplied(FARM),
    events.SharedCountSet("lic", 0),
    events.QueueStopped("q"),
    events.QueueResumed("q"),
]


@pytest.fixture(scope="module")
def data():
    return recorded((SCENARIOS / "reclaim.yaml").read_text())


@pytest.fixture
def replayed(tmp_path):
    def run(data, *options):
        (tmp_path / "r").write_bytes(data)
        return slotwise("replay", tmp_path / "r", *options)

    return run


def split(data):
    return list(frames.unpack(data, len(frames.MAGIC)))


def with_body(data, frame, body):
    """The recording with one frame's body replaced, and its checksums put right."""
    return data[: frame.offset] + frames.pack(frame.kind, frame.time_ms, body) + data[frame.end :]


def verified(data):
    replay = Replay(Recording(data))
    while replay.step():
        pass
    return replay


def test_the_samples_set_every_field_of_every_event():
    assert {type(event) for event in EVENTS} == set(typing.get_args(events.Event))
    for sample in (SHAPE, JOB, HOST, SHARE, RUNNING, SNAPSHOT):
        for field in dataclasses.fields(sample):
            assert getattr(sample, field.name) not in (field.default, {}), field.name


def test_snapshots_and_events_come_back_as_they_went_in():
    encoder, decoder = SegmentEncoder(), SegmentDecoder()
    assert decoder.checkpoint(0, encoder.snapshot(0, SNAPSHOT)).snapshot == SNAPSHOT
    message = encoder.batch(1, EVENTS, list(range(len(EVENTS), 0, -1)))
    assert decoder.batch(len(EVENTS), message, has_cycle=False).events == list(enumerate(EVENTS))
    assert not message.shapes


def test_what_plugins_put_in_the_environment_is_not_recorded():
    allocation = Allocation((SHARE,), annotations=(("KEY", "hunter2"),))
    state = events.Snapshot(FARM, running=(events.RunningJob(JOB, allocation, 0),))
    assert b"hunter2" not in SegmentEncoder().snapshot(0, state).SerializeToString()


def test_a_replay_tells_what_the_simulation_did(tmp_path):
    (tmp_path / "s.yaml").write_text(json.dumps(busy_scenario(1)))
    original = slotwise("sim", tmp_path / "s.yaml", "--json", "--record", tmp_path / "r").lines
    assert slotwise("replay", tmp_path / "r", "--json").lines[:-1] == original[:-1]
    assert slotwise("replay", tmp_path / "r", "--verify").code == 0


def churn(seed):
    """Chunks from backends that restart, with searches cut short by a fast-running stopwatch."""
    rng = random.Random(seed)
    workload = load_scenario(json.dumps(busy_scenario(seed)))
    ticks = itertools.count()
    state, chunks, tasks = workload.start, [], iter(workload.arrivals)
    for start_ms in (0, 50_000, 100_000):
        core = Core.restore(state, stopwatch=lambda: next(ticks) * 0.11)
        recorder = Recorder(core, start_ms, segment_steps=1, segment_age_ms=10_000)
        for now_ms in range(start_ms, start_ms + 30_000, 1000):
            if task := next(tasks, None):
                recorder.apply(events.JobAdded(task.job), now_ms)
            for view in list(core.jobs()):
                if rng.random() < (0.1 if view.running else 0.02):
                    recorder.apply(events.JobEnded(view.job.id, rng.random() < 0.8), now_ms)
            recorder.cycle(now_ms, max_starts=rng.choice([None, 1]))
            chunks += recorder.take()
        state = core.snapshot()
    return chunks


@pytest.mark.parametrize("seed", range(2))
def test_an_export_from_any_snapshot_verifies(seed):
    chunks = churn(seed)
    firsts = [position for position, chunk in enumerate(chunks) if chunk.starts_segment]
    assert len(firsts) > 6
    for first in firsts:
        stored = b"".join(chunk.data for chunk in chunks[first:])
        replay = verified(frames.header("pool") + stored + frames.end_mark())
        assert replay.difference is None
        if first == 0:
            batches = [entry for entry in replay.recording.entries() if isinstance(entry, Batch)]
            assert replay.cycles == 90
            assert any(batch.cycle.cuts for batch in batches)


def test_a_changed_decision_fails_and_is_named(data, replayed):
    frame = split(data)[2]
    batch = Messages.Batch.FromString(frame.body())
    batch.allocations[0].hosts[0].host = "elsewhere"
    output = replayed(with_body(data, frame, batch.SerializeToString()), "--verify")
    assert output.code == 1
    assert output.err.splitlines() == [
        "session 1, at 0, differs:",
        "  recorded: start bulk[1] on elsewhere {'slots': 1}",
        "  replayed: start bulk[1] on h {'slots': 1}",
    ]


def test_a_changed_snapshot_fails():
    data = frames.header("p") + b"".join(chunk.data for chunk in churn(0)) + frames.end_mark()
    frame = [frame for frame in split(data) if frame.kind == frames.FrameKind.SNAPSHOT][1]
    snapshot = Messages.Snapshot.FromString(frame.body())
    snapshot.hosts[0].accepting = False
    assert (
        "hosts"
        in verified(with_body(data, frame, snapshot.SerializeToString())).difference.recorded
    )


def test_any_changed_byte_is_noticed(data):
    for position in range(len(data)):
        with pytest.raises(InputError, match=r"damaged|not a recording"):
            Recording(data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :])


def test_a_missing_frame_or_extra_bytes_are_noticed(data, replayed):
    frame = split(data)[3]
    assert "missing" in replayed(data[: frame.offset] + data[frame.end :], "--verify").err
    assert "out of place" in replayed(data + b"\n", "--verify").err


def test_a_cut_off_recording_replays_its_whole_cycles(data, replayed):
    _, snapshot, *cycles, _ = split(data)
    for length in range(snapshot.end, len(data), 13):
        replay = verified(data[:length])
        assert replay.recording.cut_off
        assert replay.cycles == sum(frame.end <= length for frame in cycles)
    output = replayed(data[: cycles[2].end + 5], "--json")
    assert "cut off; replaying up to its last whole session, number 3" in output.err
    assert moments(output.lines, "start")[-1] == (15, "mine")
    assert "before the end of its first snapshot" in replayed(data[: snapshot.end - 1]).err


def test_a_newer_format_and_another_kind_of_file_are_refused(data, replayed):
    newer = Messages.Header(format=frames.FORMAT + 1, version="9.0").SerializeToString()
    output = replayed(with_body(data, split(data)[0], newer) + b"laid out in a new way")
    assert (output.code, "newer Slotwise '9.0'" in output.err) == (1, True)
    assert "not a recording" in replayed(b"hosts: []").err


def test_a_kept_recording_of_format_1_opens():
    lines = slotwise("replay", Path(__file__).with_name("format-1.rec"), "--json").lines
    assert moments(lines, "start")[-2:] == [(3000, "202"), (3000, "203")]
    assert (lines[-1]["tasks"], lines[-1]["started"]) == (8, 6)


def test_another_schedulers_recording_keeps_its_decisions_waits_and_what_ifs():
    """In it, `order: fair` gave `bo` all four slots, where today he would get two."""
    path = Path(__file__).with_name("first-scheduler.rec")
    lines = slotwise("replay", path, "--json").lines
    assert moments(lines, "start")[1:7] == [
        *((60, f"bo[{n}]") for n in range(1, 5)),
        (105, "urgent"),
        (115, "bo[4]"),
    ]
    assert moments(lines, "evict") == [(100, "bo[4]")]
    waits = {line["task"]: line["reason"] for line in lines if line["event"] == "pend"}
    assert (waits["ann[1]"], waits["urgent"]) == ("HOST_RESOURCES", "AWAITING_EVICTION")
    before, after = slotwise("replay", path, "--add-hosts", "h:2", "--json").lines
    assert (before["fit"]["recorded"]["max_wait"], after["max_wait"]) == (1055, 0)
    assert Replay(Recording.open(path)).trace("bo[3]", 2).allocation

    verdict = slotwise("replay", path, "--verify", "--json")
    assert verdict.code == 1 and json.loads(verdict.out)["other_scheduler"]
    assert "Another version of the scheduler made this recording" in verdict.err


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    index=st.integers(0, 4), position=st.integers(0, 999), junk=st.binary(min_size=1, max_size=3)
)
def test_any_bytes_behind_a_right_checksum_replay_or_are_refused(data, index, position, junk):
    frame = split(data)[index]
    body = bytearray(frame.body())
    position %= len(body)
    body[position : position + len(junk)] = junk
    try:
        assert verified(with_body(data, frame, bytes(body))).cycles == len(split(data)) - 3
    except InputError as error:
        assert str(error).isprintable()
