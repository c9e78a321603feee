"""Measures the error of start estimates: `python -m benchmarks.estimates LOG.swf`.

It runs the log under EASY backfilling. Every tenth job that has to wait gets two estimates on its
arrival: the one that `slotwise why` gives, and one from time limits alone.
"""

import argparse
import heapq
import itertools
import statistics
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure, ratio
from slotwise.scheduler.core import Core
from slotwise.scheduler.estimate.forward import estimate_start
from slotwise.scheduler.estimate.run_times import RunTimes
from slotwise.scheduler.events import NEVER, JobAdded, JobEnded
from slotwise.sim.swf import load_swf
from slotwise.sim.workload import Workload


def errors_ms(workload: Workload, every: int) -> Iterator[tuple[int, ...]]:
    """For each sampled job, the error with learned run times and with none."""
    core, learned, waiters = Core.restore(workload.start), RunTimes(), itertools.count()
    tasks, arrivals = {task.job.id: task for task in workload.arrivals}, deque(workload.arrivals)
    ends: list[tuple[int, str]] = []
    estimates: dict[str, list[int | None]] = {}
    while arrivals or ends:
        now_ms = min(arrivals[0].at_ms if arrivals else NEVER, ends[0][0] if ends else NEVER)
        while ends and ends[0][0] <= now_ms:
            task = tasks[heapq.heappop(ends)[1]]
            core.apply(JobEnded(task.job.id), now_ms)
            learned.add(task.job.shape, task.runs_ms)
        new = []
        while arrivals and arrivals[0].at_ms <= now_ms:
            new.append(arrivals.popleft().job)
            core.apply(JobAdded(new[-1]), now_ms)
        for start in core.cycle(now_ms).starts:
            heapq.heappush(ends, (now_ms + tasks[start.job.id].runs_ms, start.job.id))
            if made := estimates.pop(start.job.id, None):
                yield tuple(NEVER if at_ms is None else abs(at_ms - now_ms) for at_ms in made)
        for job in new:
            if core.group_of(job.id) and next(waiters) % every == 0:
                estimates[job.id] = [
                    estimate_start(core.snapshot(), run_times, job.id, now_ms).start_ms
                    for run_times in (learned, RunTimes())
                ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="in the Standard Workload Format, with time limits")
    parser.add_argument("--every", type=int, default=10, metavar="N", help="sample one job in N")
    options = parser.parse_args()
    errors = list(errors_ms(load_swf(options.log), options.every))
    if not errors:
        parser.error("no job of that log has to wait")
    ours, by_limits = (
        Figure(f"Median error, {name}", [statistics.median(each) / 60_000], "minutes")
        for name, each in zip(
            ("learned run times", "time limits"), zip(*errors, strict=True), strict=True
        )
    )
    print(f"{len(errors):,} waiting jobs", ours, by_limits, sep="\n")
    print(ratio("The first against the second", ours, by_limits, at_most=0.5))


if __name__ == "__main__":
    main()
