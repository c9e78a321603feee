"""Times the simulator on backlogs in which every task differs: `python -m benchmarks.backlogs`.

The farm is 20 hosts of 8 slots and 64G. The tasks arrive together, and run for 50 to 150 s.
"""

import argparse
import random
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.core import Row, print_rows
from slotwise.farmfile.model import Farm
from slotwise.scheduler.events import Host, Job, Shape, Snapshot
from slotwise.sim.engine import simulate
from slotwise.sim.workload import Task, Workload

HOSTS = tuple(Host(f"h{n:02}", {"slots": 8, "mem": 65_536}) for n in range(20))


def backlog(
    count: int,
    *,
    widths: bool = True,
    memory: bool = True,
    limits: bool = True,
    request: str = "",
    queues: int = 1,
    users: int = 1,
    never_start: int = 0,
    **settings: Any,
) -> Workload:
    """`settings` are those of each queue. The queues share a parent if they reclaim."""
    rng, tasks = random.Random(0), []
    config = {f"q{n}": settings for n in range(queues)}
    if settings.get("reclaim"):
        config = {"site": {}} | {name: {"parent": "site", **settings} for name in config}
    for n in range(never_start):
        job = Job(f"never{n}", Shape(f"select[mem<{n + 1}]", queue="q0"), sequence=n - never_start)
        tasks.append(Task(job, 0, 1000))
    for n in range(count):
        runs_ms, slots = rng.randint(50_000, 150_000), rng.randint(1, 8) if widths else 1
        usage = f"rusage[mem={rng.randint(256, 65_536 // max(slots, 4))}]" if memory else ""
        limit_ms = runs_ms + rng.randint(0, 300_000) if limits else 0
        # Where queues reclaim, the first has the farm to itself before the others come.
        at_ms = 10_000 if settings.get("reclaim") and n % queues else 0
        queue, user = f"q{n % queues}", f"u{n % users}"
        shape = Shape(f"{request} {usage}", slots, queue=queue, user=user, time_limit_ms=limit_ms)
        tasks.append(Task(Job(f"t{n}", shape, queued_at_ms=at_ms, sequence=n), at_ms, runs_ms))
    tasks.sort(key=lambda task: task.at_ms)
    return Workload(Snapshot(Farm.model_validate({"queues": config}), HOSTS), tasks)


KINDS: dict[str, dict[str, Any]] = {
    "own width, memory and limit": {},
    "own width and limit": {"memory": False},
    "own memory": {"widths": False, "limits": False},
    "own memory, with reclaim": {
        "widths": False, "limits": False, "queues": 2, "quota": {"slots": 80}, "reclaim": True,
    },
    "all three, each on one host": {"request": "span[hosts=1]"},
    "all three, of 10 users under fair": {"users": 10, "order": "fair"},
}  # fmt: skip
ONE_SLOT_EACH: dict[str, Any] = {
    "widths": False, "memory": False, "limits": False, "quota": {"slots": 1},
}  # fmt: skip


def seconds(workload: Workload) -> float:
    began = time.process_time()
    simulate(workload)
    return time.process_time() - began


def rows(count: int, *, tenfold: bool) -> Iterator[Row]:
    seconds(backlog(10))
    costs = {}
    for name, kind in KINDS.items():
        small, costs[name] = seconds(backlog(count // 10, **kind)), seconds(backlog(count, **kind))
        yield Row(f"{count:,} tasks with {name}", costs[name], "s")
        yield Row(f"  over {count // 10:,} of them", costs[name] / small, "times", "15 or less")
    plain = costs["own width, memory and limit"]
    if tenfold:
        large = seconds(backlog(10 * count))
        yield Row(
            f"{10 * count:,} with all three over {count:,}", large / plain, "times", "15 or less"
        )
    spread = seconds(backlog(count, queues=200))
    yield Row(f"{count:,} with all three in 200 queues", spread, "s", "2 s for 2,000")
    yield Row("  over the same in one queue", spread / plain, "times", "2 or less")
    few, many = (seconds(backlog(count, queues=n, **ONE_SLOT_EACH)) for n in (20, 200))
    yield Row("200 queues with a quota of one slot, over 20", many / few, "times", "about 1")
    light: dict[str, Any] = {"memory": False, "limits": False, "widths": False}
    first_tries = seconds(backlog(0, never_start=count))
    behind_one, behind_all = (seconds(backlog(count, never_start=n, **light)) for n in (1, count))
    ratio = (behind_all - first_tries) / behind_one
    yield Row(f"tasks behind {count:,} that never start, over one", ratio, "times", "about 1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one object a line")
    parser.add_argument("--tasks", type=int, default=2000)
    parser.add_argument("--quick", action="store_true", help="leave out ten times as many")
    options = parser.parse_args()
    print_rows(rows(options.tasks, tenfold=not options.quick), as_json=options.json)


if __name__ == "__main__":
    main()
