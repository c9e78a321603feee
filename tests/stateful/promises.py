"""What must hold whatever happens, judged by what the bots did and what callers were told."""

from google.protobuf.empty_pb2 import Empty

from slotwise.v1.task_pb2 import Attempt, Dependency, Task
from slotwise.v1.tasks_pb2 import ListTasksRequest, StreamOutputRequest
from tests.stateful.bots import SLOTS


def _ended(task):
    return task.state >= Task.SUCCEEDED


def _history(task):
    return task.state, list(task.attempts)


class Promises:
    def __init__(self, pipeline):
        self.acknowledged = {}
        self.accepted = []
        """Runs whose result the service took."""
        self._pipeline = pipeline
        self._started = set()
        self._attempts_at_cancel = {}
        self._final = {}

    async def _list(self, parent=""):
        request = ListTasksRequest(filter={"parent": parent}, page_size=1000)
        reply = await self._pipeline.tasks.ListTasks(request, metadata=self._pipeline.metadata)
        return list(reply.tasks)

    async def _everything(self):
        tasks = await self._list()
        assert {task.id for task in tasks} == self.acknowledged.keys()
        return tasks + [one for task in tasks if task.array for one in await self._list(task.id)]

    async def note_cancel(self, task_id):
        task = await self._pipeline.get(task_id)
        for one in await self._list(task_id) if task.array else [task]:
            self._attempts_at_cancel.setdefault(one.id, len(one.attempts))

    async def note_start(self, run):
        task_id = run.payload.task_id
        assert (task_id, run.attempt) not in self._started, "started twice"
        self._started.add((task_id, run.attempt))
        allowed = self._attempts_at_cancel.get(task_id, run.attempt)
        assert run.attempt <= allowed, "started after its cancel"
        for dependency in self.acknowledged[task_id.partition("[")[0]].after:
            awaited = await self._pipeline.get(dependency.id)
            assert await self._meets(awaited, dependency.condition), "started before its dependency"

    async def _meets(self, awaited, condition):
        if condition == Dependency.STARTED:
            parts = await self._list(awaited.id) if awaited.array else [awaited]
            return all(one.attempts or _ended(one) for one in parts)
        if condition == Dependency.ANY or not _ended(awaited):
            return _ended(awaited)
        return (awaited.state == Task.SUCCEEDED) == (condition != Dependency.FAILURE)

    def check_room(self, bots):
        executing = [run for bot in bots for run in bot.runs.values() if run.executing]
        for bot in bots:
            slots = sum(
                run.host.resources["slots"] for run in executing if run.host.host == bot.name
            )
            assert slots <= SLOTS, f"{bot.name} is over-committed"
        allocations = [run.lease.placement.allocation for run in executing]
        assert sum(one.shared.get("license", 0) for one in allocations) <= 1, "licence used twice"

    async def check_state(self):
        """Returns every task and element."""
        report = await self._pipeline.admin.CheckState(Empty(), metadata=self._pipeline.metadata)
        assert not [one for one in report.invariants if one.violations]
        tasks = await self._everything()
        for task in tasks:
            if task.id in self._final or _ended(task):
                assert self._final.setdefault(task.id, _history(task)) == _history(task)
            free = (Attempt.EVICTED, Attempt.SETUP_FAILED)
            spent = [one for one in task.attempts if one.state not in free]
            assert len(spent) <= task.retries + 1, "run again with no retry left"
            assert Attempt.SUCCEEDED not in [one.state for one in task.attempts[:-1]]
        return tasks

    async def check_the_end(self, usage):
        tasks = {task.id: task for task in await self.check_state()}
        assert all(map(_ended, tasks.values()))
        assert [one.used for one in usage.shared] == [0]
        assert not any(amount for queue in usage.queues for amount in queue.used.values())
        for task_id, attempt in self._started:
            assert attempt <= len(tasks[task_id].attempts), "a start is not on record"
        for run in self.accepted:
            task_id = run.payload.task_id
            assert tasks[task_id].attempts[run.attempt - 1].state == run.result.state
            request = StreamOutputRequest(id=task_id, attempt=run.attempt)
            pages = self._pipeline.tasks.StreamOutput(request, metadata=self._pipeline.metadata)
            output = [chunk.data async for page in pages for chunk in page.chunks]
            assert output == [run.token.encode()]
