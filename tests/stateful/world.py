"""A farm whose every move is made by the test: the real API, worker and backend, and model bots."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta
from functools import partial

from slotwise.backend.bots import sessions
from slotwise.backend.main import Backend
from slotwise.backend.settings import BackendSettings
from slotwise.common.channels import open_async_channel
from slotwise.pushqueue.outcomes import Outcome
from slotwise.pushqueue.store.leases import Settlement, exchange
from slotwise.remoteworkers.bots_pb2_grpc import BotsStub
from slotwise.v1 import pools_pb2, tasks_pb2
from slotwise.v1.task_pb2 import Dependency, Slice, Task
from tests.stateful.bots import SLOTS, Bot
from tests.stateful.network import Network, unless_refused
from tests.stateful.promises import Promises
from tests.support.pipeline import open_pipeline
from tests.support.sql import AdHocDatabase
from tests.support.waiting import eventually

FARM = """
resources:
  license: {shared: 1}
queues:
  default: {preempt: true, min_runtime: 0s}
scheduler: {backoff_base: 1ms, backoff_cap: 1ms}
"""

_SLICES = [
    [],
    [],
    *[[Slice(request="rusage[license=1]")]] * 3,
    [Slice(slots=SLOTS + 1)],
    [Slice(dimensions=["os=Plan9"]), Slice()],
    [Slice(expire=timedelta(hours=1)), Slice(expire=timedelta(hours=1))],
]


class World:
    def __init__(self, pipeline, random, log):
        self.pipeline = pipeline
        self.database = pipeline.database
        self.random = random
        self.network = Network(random, log)
        self.promises = Promises(pipeline)
        self.bots = [Bot(name, self) for name in ("ant", "bee")]
        self._backend = self._channel = None
        self._backend_life = AsyncExitStack()

    async def call_backend(self, method, request):
        return await getattr(BotsStub(self._channel), method)(
            request, metadata=self.pipeline.metadata
        )

    async def _call_pools(self, method, request):
        return await getattr(self.pipeline.pools, method)(request, metadata=self.pipeline.metadata)

    async def _send_tasks(self, method, request):
        call = partial(
            getattr(self.pipeline.tasks, method), request, metadata=self.pipeline.metadata
        )
        return await self.network.send(f"{method} {' '.join(str(request).split())}", call)

    async def stop_backend(self):
        await self._backend_life.aclose()

    async def restart_backend(self):
        """It then knows only what it had committed."""
        await self.stop_backend()
        settings = BackendSettings(
            database_url=self.database.url,
            listen="127.0.0.1:0",
            poll_timeout=0.002,
            claim_within=600,
            **dict.fromkeys(("poll_gap", "session_timeout", "ack_timeout", "leader_timeout"), 600),
        )
        self._backend, stop = Backend(settings, self.database), asyncio.Event()
        running = asyncio.create_task(self._backend.run(stop))
        self._backend_life.push_async_callback(lambda: running)
        self._backend_life.callback(stop.set)
        await eventually(lambda: self._backend.current.active)
        ((address,),) = await self.database.rows("SELECT address FROM leader")
        self._channel = await self._backend_life.enter_async_context(open_async_channel(address))

    async def begin(self):
        await self.restart_backend()
        await self._call_pools("ApplyFarm", pools_pb2.ApplyFarmRequest(text=FARM))
        for bot in self.bots:
            await bot.restart()

    def _some_task(self):
        task = self.random.choice(list(self.promises.acknowledged.values())[-4:])
        element = task.array and self.random.random() < 0.5
        return f"{task.id}[{self.random.randint(1, 3)}]" if element else task.id

    async def submit(self):
        """A backlog would only be run after the faults are over, so none is let build up."""
        ((pending,),) = await self.database.rows(
            "SELECT count(*) FROM task_to_run WHERE state = 'PENDING'"
        )
        if pending > 5:
            return
        random = self.random
        task = Task(
            command=["true"],
            slices=random.choice(_SLICES),
            array=random.choice(["", "", "", "1-3", "1-3%1", "1-8"]),
            retries=random.choice([0, 0, 1]),
            priority=random.choice([100, 100, 50]),
            hold=random.random() < 0.1,
        )
        while self.promises.acknowledged and random.random() < 0.3:
            task.after.add(
                id=self._some_task(), condition=random.choice(Dependency.Condition.values())
            )
        request = tasks_pb2.EnqueueTaskRequest(task=task, request_id=str(random.random()))
        while not (stored := await self._send_tasks("EnqueueTask", request)):
            pass
        self.promises.acknowledged[stored.id] = stored

    async def steer(self):
        method = self.random.choice(["CancelTask", "HoldTask", "ReleaseTask", "MoveTask"])
        request = getattr(tasks_pb2, f"{method}Request")(id=self._some_task())
        if method == "MoveTask":
            request.priority = self.random.choice([10, 200])
        with unless_refused():
            if (task := await self._send_tasks(method, request)) and method == "CancelTask":
                await self.promises.note_cancel(task.id)

    async def work(self):
        """A worker takes some items. What it does with them, it may do much later, or again."""
        items = await exchange(self.database, Settlement(), batch_size=self.random.randint(2, 12))

        async def handle(batch):
            settlement = Settlement()
            for item, verdict in zip(batch, await self.pipeline.worker.handle(batch), strict=True):
                assert verdict.code != "UNKNOWN" and verdict.outcome != Outcome.FATAL, verdict
                if verdict.outcome in (Outcome.OK, Outcome.IGNORE):
                    settlement.delete(item)
            return settlement

        for lane in sorted({item.lane for item in items}):
            batch = [item for item in items if item.lane == lane]
            name = f"a worker handles {[(i.kind, i.reservation_id or i.task_key) for i in batch]}"
            if settlement := await self.network.send(name, partial(handle, batch)):
                await exchange(self.database, settlement, batch_size=0)

    async def lose_items(self):
        kind = self.random.choice(["enqueue", "cancel", "reconcile"])
        await self.database.run("DELETE FROM push_queue WHERE kind = %s", kind)

    async def sweep(self):
        await self.pipeline.sweep()

    async def pass_the_expiries(self):
        await self.database.run("UPDATE task_to_run SET expires_at = expires_at - interval '2h'")
        await self.pipeline.worker.sweeper.expire_overdue()

    async def deliver_late(self):
        await self.network.deliver_late()

    async def poll(self):
        await self.random.choice(self.bots).poll()

    async def advance(self):
        for bot in self.random.sample(self.bots, len(self.bots)):
            for run in list(bot.runs.values()):
                if self.random.random() < 0.6:
                    await bot.advance(run)
                    self.promises.check_room(self.bots)

    async def crash_bot(self):
        await self._busy_bot().restart()

    async def lose_bot(self):
        """Its session times out. It runs on, and finds that out when it is back."""
        bot = self._busy_bot()
        name, bot.polls_to_miss = bot.name, self.random.randint(0, 8)

        def time_out(state):
            if state.bots[name].session:
                sessions.close_session(state, state.bots[name], "silent", may_still_run=True)

        await self._backend.current.leader.change(time_out)

    def _busy_bot(self):
        return self.random.choices(
            self.bots, [0.1 + sum(run.executing for run in bot.runs.values()) for bot in self.bots]
        )[0]

    async def evict(self):
        name = self._busy_bot().name
        await self._call_pools("DrainBot", pools_pb2.DrainBotRequest(bot=name, deadline={}))
        await self._call_pools("UndrainBot", pools_pb2.UndrainBotRequest(bot=name))

    async def heal(self):
        """With the faults over, everything must come to an end."""
        self.network.healed = True
        while await self.network.deliver_late():
            pass
        for task_id in self.promises.acknowledged:
            await self.pipeline.call("ReleaseTask", task_id)
        await eventually(self._calm_round, timeout=40)

    async def _calm_round(self):
        await self.pipeline.step()
        await self.sweep()
        for bot in self.bots:
            await bot.poll()
            for run in list(bot.runs.values()) * 2:
                await bot.advance(run)
                self.promises.check_room(self.bots)
        tables = ("task_to_run", "push_queue", "reservation")
        left = await self.database.rows(" UNION ALL ".join(f"SELECT FROM {one}" for one in tables))
        return not left

    async def usage(self):
        return await self._call_pools("GetPoolUsage", pools_pb2.GetPoolUsageRequest())


@asynccontextmanager
async def open_world(database_url, random, log):
    async with AsyncExitStack() as stack:
        database = AdHocDatabase(database_url)
        stack.push_async_callback(database.close)
        world = World(await stack.enter_async_context(open_pipeline(database)), random, log)
        stack.push_async_callback(world.stop_backend)
        await world.begin()
        yield world
