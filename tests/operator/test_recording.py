import stat

import pytest

from slotwise.recording import frames
from slotwise.recording.decode import Batch, Checkpoint
from slotwise.recording.reader import Recording
from slotwise.v1 import recording_pb2

QUEUES = """
queues:
  company: {}
  a: {parent: company, quota: {slots: 2}}
  b: {parent: company, quota: {slots: 4}, reclaim: true}
"""
ENDLESS_SEARCH_FIRST = """
scheduler:
  plugins: [slow, node_local_greedy, multi_node_gang]
  budgets: {slow: 10ms, default: 10s}
"""


def tampered(data):
    """Without its last decision to start a task, but with every checksum right."""
    batches = {
        frame: recording_pb2.Recording.Batch.FromString(frame.body())
        for frame in frames.unpack(data, len(frames.MAGIC))
        if frame.kind == frames.FrameKind.CYCLE
    }
    frame, batch = next(pair for pair in reversed(batches.items()) if pair[1].started_ids)
    del batch.started_ids[-1], batch.started_allocations[-1]
    changed = frames.pack(frame.kind, frame.time_ms, batch.SerializeToString())
    return data[: frame.offset] + changed + data[frame.end :]


def test_a_live_recording_of_all_that_can_happen_verifies_and_a_tampered_one_does_not(
    desk, with_slow_plugin
):
    farm, path = desk.farm, desk.folder / "farm.rec"
    desk.configure(QUEUES + ENDLESS_SEARCH_FIRST)
    desk.until_succeeded(desk.submit("true", slots=4, env={"PASSWORD": "hunter2"}))
    bulk = [desk.blocker(queue="a", grace="1s") for _ in range(6)]
    desk.until_running(*bulk)
    gang = desk.blocker("gang", slots=4, queue="b")
    desk.until_running(gang)
    unwanted = desk.submit("true", queue="a", slots=2, request="select[hname==nobody]")
    desk.until_pending_for(unwanted, "NO_HOST_MATCHES")
    farm.leader().restart()
    farm.wait_ready()
    desk.open("gang")
    (ran,) = desk.until_succeeded(gang)
    desk.until_running(*bulk)
    farm.cli("cancel", unwanted, bulk[0])
    desk.open()
    desk.until_succeeded(*bulk[1:])
    desk.until_idle()

    farm.cli("record", "-o", path)

    entries = list(Recording.open(path).entries())
    assert len(ran.attempts[0].allocation.hosts) == 2
    cycles = [entry.cycle for entry in entries if isinstance(entry, Batch) and entry.cycle]
    assert any(cycle.evictions for cycle in cycles)
    assert any(cycle.cuts for cycle in cycles)
    assert any(isinstance(entry, Checkpoint) and entry.restart for entry in entries[1:])
    bodies = b"".join(one.body() for one in frames.unpack(path.read_bytes(), len(frames.MAGIC)))
    assert b"hname==nobody" in bodies
    assert not any(text in bodies for text in (b"hunter2", b"sleep", farm.admin_token.encode()))
    farm.cli("replay", path, "--verify", env=with_slow_plugin)

    path.write_bytes(tampered(path.read_bytes()))
    done = farm.cli("replay", path, "--verify", env=with_slow_plugin, check=False)
    assert done.returncode == 1 and "differ" in done.stdout + done.stderr


def test_a_failed_export_leaves_the_file_that_was_there(desk):
    path = desk.folder / "farm.rec"
    path.write_text("yesterday's")
    path.chmod(0o600)

    refused = desk.farm.cli("record", "-o", path, token=desk.farm.token("user"), check=False)
    assert refused.returncode == 1 and "admin" in refused.stderr
    assert [file.read_text() for file in desk.folder.iterdir()] == ["yesterday's"]

    desk.farm.cli("record", "-o", path, "--since", "1h")
    assert not Recording.open(path).cut_off
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("target", ["-", "/dev/stdout"])
def test_a_recording_can_go_down_a_pipe(three_bots, target):
    assert not Recording(three_bots.cli("record", "-o", target, text=False).stdout).cut_off
