"""The stored recording, and the three ways to arrive at the scheduler's state."""

import asyncio
import random
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

import pytest

from slotwise.backend.leader import loading
from slotwise.backend.leader.election import Term
from slotwise.backend.leader.loop import Leader
from slotwise.backend.rpc import past
from slotwise.backend.store.archive import Archive
from slotwise.recording.frames import MAGIC, unpack
from slotwise.recording.reader import Recording
from slotwise.recording.recorder import Recorder
from slotwise.recording.replay import Replay
from slotwise.remoteworkers import bots_pb2
from slotwise.scheduler.events import HostSet, JobEnded
from tests.backend.harness import code_of, reservation, seconds, secret
from tests.support.waiting import eventually

FARM = """
resources: {license: {shared: 2}}
limits: {each: {per: user, max: {slots: 7}}}
queues:
  all: {}
  a: {parent: all, quota: {slots: 5}, reclaim: true, order: fair}
  b: {parent: all, quota: {slots: 5}, preempt: true, order: adaptive}
"""
REQUESTS = ["", "", "rusage[license=1]", "rusage[gpu=1]", "rusage[mem=30]", "span[ptile=1]"]


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr(loading, "Recorder", partial(Recorder, segment_steps=1))


def replayed(data):
    replay = Replay(Recording(data))
    while replay.step():
        pass
    assert replay.difference is None
    return replay


async def act_as_a_bot(bot, chance):
    for lease in (await bot.check_in()).values():
        if chance.random() < (0.6 if lease.state == bots_pb2.CANCELLED else 0.2):
            await bot.complete(lease.id, ends_gang=chance.random() < 0.3)
        else:
            await bot.report(lease.id, gang_ready=chance.random() < 0.7)


async def churn(backend, chance, steps):
    await backend.apply(FARM)
    bots = [await backend.join(f"b{n}", slots=3, gpu=2, mem=100) for n in range(4)]
    for step in range(steps):
        bot, roll = chance.choice(bots), chance.random()
        demand = {
            "request": chance.choice(REQUESTS),
            "min_slots": chance.randint(1, 3),
            "queue": chance.choice("ab"),
            "user": chance.choice("uvw"),
            "time_limit": seconds(chance.choice([60, 600])),
            "task_id": str(step),
        }
        await backend.create(f"r{step}", priority=chance.choice([50, 100]), demand=demand)
        if roll < 0.7:
            await act_as_a_bot(bot, chance)
        elif roll < 0.8:
            await backend.cancel(f"r{chance.randint(0, step)}")
        elif roll < 0.85:
            await bot.open()
        elif roll < 0.9:
            await backend.pools("SetSharedCount", resource="license", count=chance.randint(0, 3))
        elif roll < 0.93:
            await backend.pools("DrainBot", bot=bot.name, deadline=seconds(0))
        else:
            await backend.pools("UndrainBot", bot=bot.name)
        if step == steps // 3:
            await backend.restart()


def next_decisions(core, hosts, from_ms):
    """Runs the backlog down, ending the oldest task before each session."""
    for host in hosts:
        core.apply(HostSet(replace(host, accepting=True)), from_ms)
    decisions = []
    for now_ms in range(from_ms, from_ms + 60_000, 1000):
        result = core.cycle(now_ms)
        decisions += [*result.starts, *result.evictions]
        running = sorted((one.started_at_ms, one.job.id) for one in core.snapshot().running)
        if running:
            core.apply(JobEnded(running[0][1]), now_ms)
    return decisions


@pytest.mark.parametrize("seed", range(3))
async def test_after_churn_the_live_the_rebuilt_and_the_replayed_core_decide_alike(
    backend, seed, short_segments
):
    await churn(backend, random.Random(seed), steps=70)
    await eventually(lambda: backend.look(lambda state: not state.bots.drain_deadlines.next_ms()))
    data = await backend.recording()
    live, now_ms = await backend.look(lambda state: (state.core, state.now_ms + 1000))
    await backend.stop()
    leader = Leader(backend.database, backend.settings, Term(None, "default", 0, 1))
    parsing = asyncio.create_task(leader.parser.run())
    rebuilt = await loading.load(backend.database, backend.settings, leader)
    parsing.cancel()
    await backend.start()

    replay = replayed(data)
    assert len(replay.recording.segments) > 1
    hosts = live.snapshot().hosts
    expected = next_decisions(live, hosts, now_ms)
    assert len(expected) > 10
    assert next_decisions(rebuilt.core, hosts, now_ms) == expected
    assert next_decisions(replay.core, hosts, now_ms) == expected


async def test_the_recording_holds_no_payload_and_no_token(backend):
    await backend.join()
    await backend.create("r", payload={"value": b"claim-secret"})
    data = await backend.recording()
    assert replayed(data).decisions == 1
    frames = b"".join(frame.body() for frame in unpack(data, len(MAGIC)))
    assert b"b1" in frames
    assert b"claim-secret" not in frames and secret("bot").encode() not in frames


async def test_an_export_since_a_time_starts_at_the_snapshot_before_it(backend):
    await backend.join()
    await backend.create("old")
    await backend.restart()
    await backend.create("new")
    assert len(Recording(await backend.recording()).segments) == 2
    assert len(Recording(await backend.recording(since=seconds(0))).segments) == 1


async def test_old_segments_are_deleted_and_the_rest_still_replays(launch, short_segments):
    backend = await launch(recording_retention=0.2)
    bot = await backend.join()
    for number in range(10):
        await backend.create(f"r{number}")
        await bot.complete(f"r{number}")

    async def segments_left():
        return await backend.database.rows("SELECT FROM recording_chunk WHERE starts_segment")

    async def one_is_left():
        return len(await segments_left()) == 1

    await eventually(one_is_left)
    backend.settings.recording_retention = 600
    await backend.create("last")
    assert 1 <= replayed(await backend.recording()).decisions < 11


async def test_a_recording_past_its_size_loses_its_oldest_segments(backend, short_segments):
    await backend.restart()
    bot = await backend.join()
    for number in range(20):
        await backend.create(f"r{number}")
        await bot.complete(f"r{number}")
    archive = Archive(backend.database, "default")
    size, _ = await archive.end()
    await (await archive.deletion(0, size // 2)).run(backend.database)
    assert await archive.deletion(0, size // 2) is None
    assert size // 2 <= await archive.segment_before(0) < size * 3 // 4
    replayed(await backend.recording())


async def test_with_recording_off_nothing_is_stored_and_callers_are_told(launch):
    backend = await launch(recording=False)
    await backend.join()
    await backend.create_many(
        [reservation("a"), reservation("b", priority=200, demand={"task_id": "2"})]
    )
    assert await backend.count("recording_chunk") == 0
    assert await code_of(backend.recording()) == "FAILED_PRECONDITION"
    why = await backend.pools("ExplainWait", task_id="2", reservation_id="b")
    assert why.reason == "HOST_RESOURCES" and "recording is off" in why.notes[0]


@pytest.mark.parametrize("in_process_bytes", [2**20, 0], ids=["in a thread", "in a process"])
async def test_a_wait_that_is_over_is_explained_from_the_recording(
    backend, monkeypatch, in_process_bytes
):
    monkeypatch.setattr(past, "_IN_PROCESS_BYTES", in_process_bytes)
    await backend.apply("resources: {vcs: {shared: 1}}")
    bot = await backend.join(slots=2)
    for task in "12":
        await backend.create(f"r{task}", demand={"request": "rusage[vcs=1]", "task_id": task})
    await backend.skip(1)
    # The leader's clock lags this one by as long as the database took to tell it the time.
    waiting = datetime.fromtimestamp(backend.backend.current.leader.term.now_ms() / 1000, UTC)
    await backend.skip(1)
    await bot.complete("r1")
    why = await backend.pools("ExplainWait", "user", task_id="2", trace_time=waiting)
    (span,) = why.timeline
    assert (why.reason, span.reason, list(span.holders)) == (*["SHARED_RESOURCE"] * 2, ["1"])
    assert span.duration.ToMilliseconds() >= 2000
    assert "vcs: 1 of 1 in use" in why.trace


async def test_a_wait_too_long_to_read_is_answered_with_a_note(backend, monkeypatch):
    monkeypatch.setattr(past, "MAX_REPLAYED_BYTES", 1)
    (note,) = (await backend.pools("ExplainWait", task_id="1")).notes
    assert "slotwise record" in note
