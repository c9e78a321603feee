"""What it costs to skip many tasks, by the shape of their dependencies."""

import time
from collections.abc import AsyncIterator

from benchmarks.farm import Farm, running_farm
from benchmarks.figures import Figure, ratio
from benchmarks.postgres import Postgres
from benchmarks.system import drain
from slotwise.v1.task_pb2 import Dependency, Task

TASKS = 10_000


async def skipped_graphs(postgres: Postgres, count: int) -> AsyncIterator[Figure]:
    deep = Figure(f"Cancel the root of a chain {TASKS:,} deep", [], "s")
    wide = Figure(f"Cancel the root of a graph {TASKS:,} wide", [], "s")
    async with running_farm(postgres) as farm:
        for _ in range(count):
            deep.runs.append(await _skipping_seconds(farm, list(range(TASKS - 1))))
            wide.runs.append(await _skipping_seconds(farm, [0] * (TASKS - 1)))
    yield deep
    yield wide
    yield ratio("Cancel a root, deep over wide", deep, wide, at_most=2)


async def _skipping_seconds(farm: Farm, parents: list[int]) -> float:
    """From the cancel of task 0 until all have ended. Task n depends on `parents[n - 1]`."""
    tasks = [Task(command=["true"], name="0", hold=True)]
    for number, parent in enumerate(parents, 1):
        tasks.append(Task(command=["true"], name=str(number), after=[Dependency(name=str(parent))]))
    root, *_ = await farm.client.submit_graph(tasks)
    began = time.monotonic()
    await farm.client.cancel(root)
    await drain(farm)
    return time.monotonic() - began
