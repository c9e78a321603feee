"""How long one user's task takes, from submit to result, while another sends the heaviest input.

Each load runs in a process of its own, so that building its messages delays no measured call. Run
as a program, this module sends the load that it is given by name.
"""

import asyncio
import os
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import aclosing
from pathlib import Path
from tempfile import TemporaryDirectory

import grpc

from benchmarks.farm import SLOTWISE, Farm, running_farm
from benchmarks.figures import Figure
from benchmarks.postgres import Postgres
from slotwise.client import AsyncClient, TaskSpec, task_filter
from slotwise.common.arrays import MAX_ARRAY_RANGES, MAX_ARRAY_SIZE
from slotwise.common.channels import bearer, open_async_channel
from slotwise.request.grammar import MAX_REQUEST_LENGTH
from slotwise.server.checks import MAX_BATCH
from slotwise.tasks.submit.validation import MAX_DEPENDENCIES, MAX_DIMENSIONS_BYTES, MAX_TASK_BYTES
from slotwise.v1.task_pb2 import Dependency, Slice, Task
from slotwise.v1.tasks_pb2 import BatchEnqueueTasksRequest, EnqueueTaskRequest
from slotwise.v1.tasks_pb2_grpc import TasksStub

GOAL_SECONDS = 2
_LOAD_SECONDS = 5
"""A load that has not ended by then is cut off."""
_AFTERMATH_SECONDS = 1
"""The workers and the backend meet a load after the API has answered."""
_PAUSE_SECONDS = 0.05
_GIVE_UP_SECONDS = 30

# No bot has this, so the heavy user's tasks load the scheduler and take no slot.
_NOWHERE = Slice(dimensions=["os=none"], wait_for_capacity=True)


class Hog:
    """The heavy user. Each load builds its input, and returns the sending of it."""

    def __init__(self, client: AsyncClient, channel: grpc.aio.Channel) -> None:
        self._client = client
        self._tasks = TasksStub(channel)

    def _batch(self, tasks: Iterable[Task], copies: int = 1) -> Callable[[], Awaitable[object]]:
        """In one message, where the client would cut it up."""
        request = BatchEnqueueTasksRequest(requests=[EnqueueTaskRequest(task=t) for t in tasks])

        async def send() -> None:
            metadata = bearer(self._client.connection.token)
            reply = await self._tasks.BatchEnqueueTasks(request, metadata=metadata)
            if refusals := [one.status.message for one in reply.results if not one.id]:
                raise RuntimeError(refusals[0])

        return lambda: asyncio.gather(*(send() for _ in range(copies)))

    async def requests(self) -> Callable[[], Awaitable[object]]:
        def select(number: int) -> str:
            terms = " || ".join(f"mem < -{number * 10_000 + n}" for n in range(3000))
            return f"select[{terms[: MAX_REQUEST_LENGTH - 8].rpartition(' ||')[0]}]"

        tasks = [Task(command=["true"], slices=[Slice(request=select(n))]) for n in range(40)]
        return lambda: asyncio.gather(*map(self._client.enqueue, tasks))

    async def specs(self) -> Callable[[], Awaitable[object]]:
        text = os.urandom(MAX_TASK_BYTES // 2 - 100).hex()
        return self._batch([Task(command=["echo", text], slices=[_NOWHERE])] * 15, copies=3)

    async def dimensions(self) -> Callable[[], Awaitable[object]]:
        def task() -> Task:
            dimension = f"os={os.urandom(MAX_DIMENSIONS_BYTES // 2 - 2).hex()}"
            return Task(
                command=["true"], slices=[Slice(dimensions=[dimension], wait_for_capacity=True)]
            )

        return self._batch(task() for _ in range(1000))

    async def batches(self) -> Callable[[], Awaitable[object]]:
        return self._batch([Task(command=["true"], slices=[_NOWHERE])] * MAX_BATCH, copies=4)

    async def array(self) -> Callable[[], Awaitable[object]]:
        step = MAX_ARRAY_SIZE // MAX_ARRAY_RANGES
        ranges = ",".join(f"{n}-{n + step - 1}" for n in range(0, MAX_ARRAY_SIZE, step))
        return self._batch([Task(command=["true"], array=ranges, slices=[_NOWHERE])])

    async def _held(self) -> list[str]:
        return await self._client.submit_many([Task(command=["true"], hold=True)] * MAX_BATCH)

    async def dependencies(self) -> Callable[[], Awaitable[object]]:
        after = [Dependency(id=one) for one in (await self._held())[:MAX_DEPENDENCIES]]
        return self._batch([Task(command=["true"], after=after)] * 20, copies=2)

    async def listings(self) -> Callable[[], Awaitable[object]]:
        ids = await self._held()

        async def read_all() -> None:
            async with aclosing(self._client.list_tasks(task_filter())) as tasks:
                async for _ in tasks:
                    pass

        return lambda: asyncio.gather(
            *(read_all() for _ in range(50)), *(self._client.wait_all(ids) for _ in range(10))
        )

    async def calls(self) -> Callable[[], Awaitable[object]]:
        async def call_on() -> None:
            while True:
                await self._client.enqueue(Task(command=["true"], hold=True))

        return lambda: asyncio.gather(*(call_on() for _ in range(500)))

    async def uploads(self) -> Callable[[], Awaitable[object]]:
        folder = Path("inputs")
        folder.mkdir()
        for number in range(32):
            (folder / str(number)).write_bytes(os.urandom(4 * 2**20))
        return lambda: self._client.submit(TaskSpec(["true"], inputs=["inputs"], hold=True))

    async def cancel(self) -> Callable[[], Awaitable[object]]:
        return lambda: self._client.cancel_matching(task_filter())


# What each load leaves behind stays for the next, until the last cancels it all.
LOADS = {
    "requests": "40 tasks, each with its own select of 32 KB",
    "specs": "3 batches of 15 tasks of 4 MiB",
    "uploads": "32 uploads of 4 MiB",
    "calls": "500 callers of single submits",
    "listings": "50 listings and 10 watches of 10,000 tasks",
    "dependencies": "40 tasks with 10,000 dependencies each",
    "dimensions": "1,000 tasks with 64 KiB of dimensions each",
    "batches": "4 batches of 10,000 tasks",
    "array": "an array of 1,000,000 in 100,000 ranges",
    "cancel": "a cancel of all of those",
}


async def _send(load: str) -> None:
    async with AsyncClient() as client, open_async_channel(client.connection.server) as channel:
        send = await getattr(Hog(client, channel), load)()
        print(flush=True)
        sending = asyncio.ensure_future(send())
        await asyncio.wait([sending], timeout=_LOAD_SECONDS)
        if sending.done():
            sending.result()
        # Closing in good order would wait for the calls that are cut off.
        os._exit(0)


async def _round_trip_seconds(farm: Farm) -> float:
    began = time.monotonic()
    try:
        async with asyncio.timeout(_GIVE_UP_SECONDS):
            task = await farm.client.wait(await farm.client.submit(["true"]))
    except TimeoutError:
        return _GIVE_UP_SECONDS
    if task.state != Task.SUCCEEDED:
        raise RuntimeError(f"the measured task ended {Task.State.Name(task.state)}")
    return time.monotonic() - began


async def _under_load(farm: Farm, load: str, env: dict[str, str]) -> list[float]:
    with TemporaryDirectory() as folder:
        hog = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", __name__, load),
            env=env | {"PYTHONPATH": str(Path(__file__).parents[1])},
            cwd=folder,
            stdout=asyncio.subprocess.PIPE,
        )
        assert hog.stdout
        await hog.stdout.readline()
        seconds: list[float] = []
        until = float("inf")
        while time.monotonic() < until:
            seconds.append(await _round_trip_seconds(farm))
            await asyncio.sleep(_PAUSE_SECONDS)
            if hog.returncode is not None:
                until = min(until, time.monotonic() + _AFTERMATH_SECONDS)
    if hog.returncode:
        raise RuntimeError(f"the load {load} failed")
    return seconds


async def heavy_neighbour(postgres: Postgres, _runs: int) -> AsyncIterator[Figure]:
    """One run, since each line is already the worst of many tasks."""
    async with running_farm(postgres, real_slots=2) as farm:
        create = [SLOTWISE, "token", "create", "hog", "--role", "user"]
        token = subprocess.run(create, env=farm.env, check=True, capture_output=True, text=True)
        env = farm.env | {
            "SLOTWISE_SERVER": farm.client.connection.server,
            "SLOTWISE_TOKEN": token.stdout.strip(),
        }
        await _round_trip_seconds(farm)
        first_epoch = await farm.value("SELECT epoch FROM leader")
        for load, description in LOADS.items():
            seconds = await _under_load(farm, load, env)
            note = f"the slowest of {len(seconds)} tasks"
            yield Figure(f"Beside {description}", [max(seconds)], "s", note, at_most=GOAL_SECONDS)
        changes = await farm.value("SELECT epoch FROM leader") - first_epoch
        yield Figure("Changes of leader meanwhile", [changes], at_most=0)


if __name__ == "__main__":
    asyncio.run(_send(sys.argv[1]))
