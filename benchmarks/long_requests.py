"""What the longest resource requests cost the leader and the database."""

import asyncio
import time
from collections.abc import AsyncIterator

import psutil

from benchmarks.farm import Farm, farm_with_empty_bot
from benchmarks.figures import Figure
from benchmarks.postgres import Postgres
from slotwise.v1.task_pb2 import Slice, Task

_TASKS = 40
_ELEMENTS = 10_000
_TABLES_BYTES = """
SELECT sum(pg_total_relation_size(oid))::bigint FROM pg_class
WHERE relnamespace = 'public'::regnamespace AND relkind = 'r'
"""


def _never_starts(number: int, length: int, array: str = "") -> Task:
    """Every search for it must work through the whole `select`."""
    terms = "".join(f"slots>{n}.{number}||" for n in range(100_000, 100_000 + length // 17))
    request = f"select[{terms}slots<0]"
    return Task(command=["true"], slices=[Slice(request=request)], array=array)


async def _start_seconds(farm: Farm) -> float:
    began = time.monotonic()
    await farm.submit(marked=True)
    return await farm.starts.get() - began


async def long_requests(postgres: Postgres, count: int) -> AsyncIterator[Figure]:
    beside = Figure(f"Slowest start beside {_TASKS} selects of 32 KB", [], "s", at_most=2)
    terms = Figure("Leaders deposed by them", [], at_most=0)
    takeover = Figure("From kill -9 of the leader to a start, beside them", [], "s")
    stored = Figure(f"Tables, for {_ELEMENTS:,} elements with a request of 30 KB", [], "MB")
    for _ in range(count):
        async with farm_with_empty_bot(postgres) as farm:
            epoch = await farm.value("SELECT epoch FROM leader")
            await farm.client.submit_many([_never_starts(n, 32_000) for n in range(_TASKS)])
            beside.runs.append(max([await _start_seconds(farm) for _ in range(50)]))
            terms.runs.append(await farm.value("SELECT epoch FROM leader") - epoch)
            psutil.Process(farm.pids()["backend"]).kill()
            takeover.runs.append(await _start_seconds(farm))

            before = await farm.value(_TABLES_BYTES)
            await farm.client.enqueue(_never_starts(_TASKS, 30_000, array=f"1-{_ELEMENTS}"))
            while await farm.value("SELECT count(*) FROM reservation") < _TASKS + _ELEMENTS:
                await asyncio.sleep(0.2)
            stored.runs.append((await farm.value(_TABLES_BYTES) - before) / 1e6)
    for figure in (beside, terms, takeover, stored):
        yield figure
