"""What holds on any farm, checked on random ones. A failure names its seed."""

import itertools
import json
from collections import Counter
from dataclasses import replace
from fractions import Fraction

import pytest

from slotwise.farmfile.fields import Percent
from slotwise.recording import frames
from slotwise.recording.reader import Recording
from slotwise.recording.recorder import Recorder
from slotwise.recording.replay import Replay
from slotwise.scheduler import events
from slotwise.scheduler.actions import backfill
from slotwise.scheduler.core import Core
from slotwise.scheduler.queues import waiting
from tests.scheduler.churn import Churn

STEPS = 60


def seeds(first, count=30):
    return pytest.mark.parametrize("seed", range(first, first + count))


def steps(churn, *cores, count=STEPS):
    """Applies each step's events to every core, and leaves the cycles to the caller."""
    for batch in itertools.chain([churn.opening()], (churn.step() for _ in range(count))):
        for core, event in itertools.product(cores, batch):
            core.apply(event, churn.now_ms)
        yield churn.now_ms


def decisions(result):
    errors = [change.message for change in result.reasons if change.reason == "PLUGIN"]
    assert all(change.reason != "INTERNAL" for change in result.reasons), result.errors
    return result.starts, result.evictions, result.memory, errors


def amounts(start, hosts=()):
    shares = [share for share in start.allocation.hosts if not hosts or share.host in hosts]
    held = Counter({"tasks": int(bool(shares) or not hosts)})
    for share in shares:
        held.update({name: Fraction(str(amount)) for name, amount in share.records})
    return held + Counter(dict(() if hosts else start.allocation.shared))


def total(starts, hosts=()):
    return sum((amounts(start, hosts) for start in starts), Counter())


def ancestry(farm, queue):
    return [queue, *ancestry(farm, farm.queues[queue].parent)] if queue else []


def use_and_quota(churn, queue, starts, resource):
    farm = churn.farm
    below = [name for name in farm.queues if queue in ancestry(farm, name)]
    used = total(start for start in starts if start.job.shape.queue in below)[resource]
    return used, sum(farm.queues[name].quota.get(resource, 0) for name in below)


def assert_within_hosts(churn, start):
    running = churn.running.values()
    for share in start.allocation.hosts:
        host, used = churn.hosts[share.host], total(running, [share.host])
        assert host.accepting
        end_ms = churn.now_ms + (start.job.shape.time_limit_ms or events.NEVER)
        assert all(end_ms <= w.start_ms or w.end_ms <= churn.now_ms for w in host.windows)
        assert start.job.not_before_ms <= churn.now_ms
        there = [other for other in running if amounts(other, [share.host])]
        assert there == [start] or not any(other.job.shape.exclusive for other in there)
        assert all(used[name] <= host.resources[name] for name, _ in share.records)
        on_gpus = Counter()
        for other in running:
            for each in (each for each in other.allocation.hosts if each.host == share.host):
                part = min(1, amounts(other, [each.host])["gpu"])
                for unit in dict(each.devices).get("gpu", ()):
                    on_gpus[unit] += part
        assert on_gpus.total() == used["gpu"] and all(part <= 1 for part in on_gpus.values())
        assert all(unit < host.resources["gpu"] for unit in dict(share.devices).get("gpu", ()))


def assert_within_limits(churn, start):
    shape = start.job.shape
    for limit in churn.farm.limits.values():
        if limit.users and shape.user not in limit.users:
            continue
        bound = [
            other
            for other in churn.running.values()
            if (not limit.users or other.job.shape.user in limit.users)
            and (limit.per != "user" or other.job.shape.user == shape.user)
            and (limit.per != "queue" or other.job.shape.queue == shape.queue)
        ]
        per_host = [[share.host] for share in start.allocation.hosts]
        for hosts in per_host if limit.per == "host" else [limit.hosts]:
            for resource, cap in limit.max.items():
                if isinstance(cap, Percent):
                    cap = churn.hosts[hosts[0]].resources[resource] * cap.hundredths // 10_000
                assert not amounts(start, hosts)[resource] or total(bound, hosts)[resource] <= cap


def assert_within_quota(churn, start):
    queue, running = start.job.shape.queue, churn.running.values()
    used, quota = use_and_quota(churn, queue, running, "slots")
    if churn.farm.queues[queue].quota:
        assert used <= quota + churn.farm.queues[queue].borrow.get("slots", used)
        # After a new farm file, one queue may be so far over that another's own share is too much.
        all_used, all_quota = use_and_quota(churn, "root", running, "slots")
        assert all_used <= all_quota or (used <= quota and churn.farm.queues[queue].lend)


@seeds(0)
def test_nothing_is_over_committed_and_usage_returns_to_zero(seed):
    churn = Churn(seed)
    core = Core(churn.farm)
    for now_ms in steps(churn, core):
        result = core.cycle(now_ms)
        churn.note(result)
        licences = core.shared_counts.get("lic", churn.farm.resources["lic"].shared)
        for start in result.starts:
            assert_within_hosts(churn, start)
            assert_within_limits(churn, start)
            assert_within_quota(churn, start)
            assert not start.allocation.shared or total(churn.running.values())["lic"] <= licences
            like = [s for s in churn.running.values() if s.job.array == start.job.array]
            assert not start.job.throttle or len(like) <= start.job.throttle
        assert all(core.reason_of(name) for name in churn.pending)
    for name in [*churn.pending, *churn.running]:
        core.apply(events.JobEnded(name), churn.now_ms)
    assert sums(core) == {}
    assert not list(core.jobs())


def sums(core):
    pool = core._pool
    found = dict(pool.in_array)
    for ledger in (pool.idle, pool.ledger):
        on_hosts = {(h, r): n for h, used in ledger.on_host.items() for r, n in used.items()}
        found |= {(ledger, key): n for key, n in (ledger.counts | on_hosts).items() if n}
    return found


@seeds(100, 36)
def test_the_cache_changes_no_decision(seed, monkeypatch):
    # These farms are small, so most are made to work as those with many groups or queues do.
    if seed % 4:
        monkeypatch.setattr(waiting, "FEW_GROUPS", seed % 4 * 3 - 3)
    if seed % 3 == 0:
        monkeypatch.setattr(backfill, "_QUEUES_TIMES_PROMPT", 0)
    churn = Churn(seed)
    cached, plain = Core(churn.farm), Core(churn.farm, cache=False)
    for now_ms in steps(churn, cached, plain):
        most = churn.rng.choice([None, None, 2])
        result = cached.cycle(now_ms, max_starts=most)
        assert decisions(result) == decisions(plain.cycle(now_ms, max_starts=most))
        churn.note(result)


@seeds(200)
def test_a_restored_core_decides_as_the_one_that_kept_running(seed):
    churn = Churn(seed)
    core, stored = Core(churn.farm), {}
    restored = Core(churn.farm)
    for batch in itertools.chain([churn.opening()], (churn.step() for _ in range(STEPS))):
        for each, event in itertools.product([core, restored], batch):
            each.apply(event, churn.now_ms)
        result = core.cycle(churn.now_ms)
        assert decisions(result) == decisions(restored.cycle(churn.now_ms))
        churn.note(result)
        stored = {k: v for k, v in (stored | result.memory).items() if v is not None}
        if churn.rng.random() < 0.4:
            snapshot = core.snapshot()
            shuffled = {
                name: tuple(churn.rng.sample(items, len(items)))
                for name in ("hosts", "pending", "running")
                for items in [getattr(snapshot, name)]
            }
            memory = json.loads(json.dumps(stored, sort_keys=True))
            restored = Core.restore(replace(snapshot, memory=memory, **shuffled))


@seeds(500, 10)
def test_a_replay_decides_as_the_core_that_was_recorded(seed):
    churn = Churn(seed)
    core = Core(churn.farm, stopwatch=itertools.count(step=0.06).__next__)
    recorder, data, decided = Recorder(core, 0, segment_age_ms=30_000), frames.header(""), []
    for now_ms in steps(churn, recorder):
        result = recorder.cycle(now_ms, max_starts=churn.rng.choice([None, 2]))
        churn.note(result)
        decided += [*result.starts, *result.evictions]
        data += b"".join(chunk.data for chunk in recorder.take())
    replay = Replay(Recording(data + frames.end_mark()))
    replayed = [each for r in iter(replay.step, None) for each in (*r.starts, *r.evictions)]
    assert replayed == decided and not replay.difference


def churn_in_order_of_age(seed):
    """A farm on which a hand-over takes its short cut."""
    churn = Churn(seed, evicts=False, reconfigures=False)
    fields = churn.farm.model_dump()
    for queue in fields["queues"].values():
        queue["order"] = "fifo"
    churn.farm = type(churn.farm).model_validate(fields)
    return churn


@pytest.mark.parametrize(
    ("make_churn", "seed"), [(Churn, 611), (Churn, 618), (churn_in_order_of_age, 607)]
)
def test_rooms_pass_along_lines_alike_in_every_kind_of_core(make_churn, seed):
    churn, heirs = make_churn(seed), 0
    core, plain, restored = Core(churn.farm), Core(churn.farm, cache=False), Core(churn.farm)
    recorder, data = Recorder(core, 0, segment_age_ms=30_000), frames.header("")
    for batch in itertools.chain([churn.opening()], (churn.step() for _ in range(STEPS))):
        now_ms = churn.now_ms
        heirs += sum(isinstance(event, events.JobEnded) and bool(event.heir) for event in batch)
        for each, event in itertools.product([recorder, plain, restored], batch):
            each.apply(event, now_ms)
        result = recorder.cycle(now_ms)
        assert decisions(result) == decisions(plain.cycle(now_ms))
        assert decisions(result)[:2] == decisions(restored.cycle(now_ms))[:2]
        assert not {start.job.id for start in result.starts} & set(core.snapshot().lined_up)
        churn.note(result)
        for start in result.starts:
            assert_within_hosts(churn, start)
            assert_within_limits(churn, start)
        before = sums(core)
        for name in sorted(churn.running)[:3]:
            assert core.followers(name, 2, now_ms) == restored.followers(name, 2, now_ms)
        assert sums(core) == before
        for event in churn.line_up(core):
            for each in recorder, plain:
                each.apply(event, now_ms)
        restored = Core.restore(core.snapshot())
        data += b"".join(chunk.data for chunk in recorder.take())
    replay = Replay(Recording(data + frames.end_mark()))
    assert heirs and all(iter(replay.step, None)) and not replay.difference
    for name in [*churn.pending, *churn.running]:
        core.apply(events.JobEnded(name), churn.now_ms)
    assert sums(core) == {}


@seeds(300, 15)
def test_traces_and_queries_roll_back_exactly_and_change_no_decision(seed):
    churn = Churn(seed)
    watched, plain = Core(churn.farm), Core(churn.farm)
    for now_ms in steps(churn, watched, plain, count=40):
        before = sums(watched)
        for job in churn.rng.sample(list(churn.pending.values()), min(3, len(churn.pending))):
            assert 1 <= watched.explain(job.id, now_ms).position <= len(churn.pending)
            watched.check(job.shape)
        assert sums(watched) == before
        result = watched.cycle(now_ms, trace=True)
        assert decisions(result) == decisions(plain.cycle(now_ms))
        assert sorted(trace.job.id for trace in result.traces) == sorted(churn.pending)
        assert all(bool(trace.allocation) != bool(trace.why) for trace in result.traces)
        churn.note(result)


@seeds(400)
def test_evictions_stop_and_reclaim_takes_only_from_queues_over_their_quota(seed):
    churn = Churn(seed, evicts=True, reconfigures=False)
    core = Core(churn.farm)

    def cycle():
        result = core.cycle(churn.now_ms)
        holding = [*churn.running.values(), *result.starts]
        for evict in result.evictions:
            assert_rightly_evicted(churn, core, evict, holding)
            holding = [start for start in holding if start.job is not evict.victim]
        churn.note(result)
        return result

    for _ in steps(churn, core, count=25):
        cycle()
    for _ in range(60):  # Nothing finishes any more, and victims come straight back.
        churn.now_ms += 10_000
        while churn.exiting:
            for event in churn.exit():
                core.apply(event, churn.now_ms)
        result = cycle()
        if not (result.starts or result.evictions):
            return
    pytest.fail("the evictions go on")


def assert_rightly_evicted(churn, core, evict, holding):
    victim, asker = evict.victim, evict.for_job
    config = churn.farm.queues[victim.shape.queue]
    assert churn.now_ms - core.job(victim.id).running.started_at_ms >= config.min_runtime * 1000
    if evict.action == "preempt":
        assert config.preempt and victim.shape.queue == asker.shape.queue
        assert victim.priority > asker.priority
        return
    assert churn.farm.queues[asker.shape.queue].reclaim
    staying = [start for start in holding if start.job.id not in churn.exiting]
    named = {name for queue in churn.farm.queues.values() for name in queue.quota}
    use = [use_and_quota(churn, victim.shape.queue, staying, resource) for resource in named]
    assert any(used > quota for used, quota in use)
