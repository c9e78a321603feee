"""Compares `order: adaptive` with EASY backfilling: `python -m benchmarks.orders [LOG.swf ...]`.

One log's figure moves a long way with any small change, so each is also run in variants, beside
synthetic workloads that owe nothing to any log.
"""

import argparse
import math
import random
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from slotwise.farmfile.load import load_farm
from slotwise.farmfile.model import SLOTS
from slotwise.scheduler.events import Host, Job, Shape, Snapshot
from slotwise.sim.engine import simulate
from slotwise.sim.swf import load_swf
from slotwise.sim.tally import Figures
from slotwise.sim.workload import Task, Workload

MINUTE_MS, HOUR_MS, DAY_MS, WEEK_MS = 60_000, 3_600_000, 86_400_000, 604_800_000
ROUND_LIMITS_MS = [minutes * MINUTE_MS for minutes in (5, 15, 30, 60, 120, 240, 480, 1080, 2160)]
SYNTHETIC_JOBS = 8000


class Entry(NamedTuple):
    at_ms: int
    runs_ms: int
    width: int
    limit_ms: int
    user: str


class Log(NamedTuple):
    name: str
    slots: int
    entries: list[Entry]

    @property
    def load(self) -> float:
        span_ms = self.entries[-1].at_ms - self.entries[0].at_ms
        return sum(entry.runs_ms * entry.width for entry in self.entries) / span_ms / self.slots

    def variant(self, name: str, entries: list[Entry]) -> "Log":
        return Log(f"{self.name}, {name}", self.slots, sorted(entries, key=lambda e: e.at_ms))

    def at_load(self, load: float) -> "Log":
        scale = self.load / load
        entries = [entry._replace(at_ms=round(entry.at_ms * scale)) for entry in self.entries]
        return self.variant(f"load {load}", entries)


def read(path: Path) -> Log:
    workload = load_swf(path)
    entries = [
        Entry(task.at_ms, task.runs_ms, shape.min_slots, shape.time_limit_ms, shape.user)
        for task in workload.arrivals
        for shape in [task.job.shape]
    ]
    return Log(path.name.partition(".")[0], workload.start.hosts[0].resources[SLOTS], entries)


def invented_limit_ms(runs_ms: int, rng: random.Random) -> int:
    """People ask for a round figure, often several times what they need."""
    guess_ms = runs_ms * 10 ** rng.random()
    return next((ms for ms in ROUND_LIMITS_MS if ms >= guess_ms), max(runs_ms, ROUND_LIMITS_MS[-1]))


def shuffled(log: Log, rng: random.Random) -> list[Entry]:
    """Each user's weeks are rotated on their own, so other bursts meet."""
    span_ms = (log.entries[-1].at_ms // WEEK_MS + 1) * WEEK_MS
    users = sorted({entry.user for entry in log.entries})
    shift_ms = {user: rng.randrange(0, span_ms, WEEK_MS) for user in users}
    return [e._replace(at_ms=(e.at_ms + shift_ms[e.user]) % span_ms) for e in log.entries]


def variants(log: Log, rng: random.Random) -> Iterator[Log]:
    if not any(entry.limit_ms for entry in log.entries):
        entries = [e._replace(limit_ms=invented_limit_ms(e.runs_ms, rng)) for e in log.entries]
        log = log.variant("invented limits", entries).at_load(0.7)
    yield log
    third = len(log.entries) // 3
    parts = [log.variant(f"third {n + 1}", log.entries[n * third :][:third]) for n in range(3)]
    yield from parts
    yield rng.choice(parts).at_load(0.6)
    yield rng.choice(parts).at_load(0.8)
    yield log.variant("weeks shuffled", shuffled(log, rng))


def synthetic(slots: int, typical_ms: int, habits: bool, rng: random.Random) -> Log:
    """Users submit bursts by day. With `habits`, the jobs of a burst are alike."""

    def kind() -> tuple[int, float]:
        width = 1 if rng.random() < 0.25 else 2 ** round(rng.triangular(0, math.log2(slots), 2))
        return width, rng.lognormvariate(math.log(typical_ms * width**0.2), 1.8)

    kinds = [[kind() for _ in range(4)] for _ in range(60)]
    weights = [1 / (rank + 3) for rank in range(len(kinds))]
    entries: list[Entry] = []
    while len(entries) < SYNTHETIC_JOBS:
        (user,) = rng.choices(range(len(kinds)), weights)
        at_ms = rng.randrange(120) * DAY_MS + max(0, rng.gauss(14, 4)) * HOUR_MS
        usual = rng.choice(kinds[user])
        for _ in range(math.ceil(rng.expovariate(1 / 4))):
            width, usual_ms = usual if habits else kind()
            limit_ms = invented_limit_ms(min(round(2 * usual_ms), ROUND_LIMITS_MS[-1]), rng)
            crashes = rng.random() < 0.1
            runs_ms = (
                rng.uniform(1000, MINUTE_MS) if crashes else usual_ms * rng.lognormvariate(0, 0.7)
            )
            at_ms += rng.expovariate(1 / (10 * MINUTE_MS))
            entries.append(
                Entry(round(at_ms), min(math.ceil(runs_ms), limit_ms), width, limit_ms, str(user))
            )
    name = f"{slots} slots, {typical_ms // MINUTE_MS} min, {'habits' if habits else 'no habits'}"
    return Log("synthetic", slots, []).variant(name, entries).at_load(0.75)


def workloads(paths: list[Path], seed: int) -> Iterator[Log]:
    rng = random.Random(seed)
    for path in paths:
        yield from variants(read(path), rng)
    for slots, minutes in [(64, 2), (128, 10), (512, 30)]:
        for habits in (True, False):
            yield synthetic(slots, minutes * MINUTE_MS, habits, rng)


def run(log: Log, order: str) -> Figures:
    farm = load_farm(f"queues: {{default: {{order: {order}}}}}")
    tasks = []
    for number, (at_ms, runs_ms, width, limit_ms, user) in enumerate(log.entries):
        shape = Shape(min_slots=width, max_slots=width, user=user, time_limit_ms=limit_ms)
        job = Job(str(number), shape, queued_at_ms=at_ms, sequence=number)
        tasks.append(Task(job, at_ms, runs_ms))
    start = Snapshot(farm, (Host("machine", {SLOTS: log.slots}),))
    return simulate(Workload(start, tasks)).figures()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="*", type=Path, help="in the Standard Workload Format")
    parser.add_argument("--seed", type=int, default=0, help="for the variants")
    options = parser.parse_args()
    print(f"{'':<58}{'slowdown':^24}{'longest wait, hours':^24}")
    print(f"{'workload':<58}" + f"{'EASY':>8}{'adaptive':>9}{'ratio':>7}" * 2)
    ratios = []
    for log in workloads(options.logs, options.seed):
        easy, adaptive = run(log, "fifo"), run(log, "adaptive")
        pairs = [
            (easy.mean_bounded_slowdown, adaptive.mean_bounded_slowdown),
            (easy.max_wait / 3600, adaptive.max_wait / 3600),
        ]
        ratios.append([ours / (theirs or 1) for theirs, ours in pairs])
        cells = (f"{theirs:8.2f}{ours:9.2f}{ours / (theirs or 1):7.2f}" for theirs, ours in pairs)
        print(f"{log.name:<58}{''.join(cells)}", flush=True)
    for name, pick in [("median", statistics.median), ("worst", max)]:
        print(f"{name:<58}" + "".join(f"{pick(each):24.2f}" for each in zip(*ratios, strict=True)))


if __name__ == "__main__":
    main()
