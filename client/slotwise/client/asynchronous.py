"""The client itself. `Client` is this class, run on a thread of its own."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

import grpc

from slotwise.client import following
from slotwise.client.calls import Calls
from slotwise.client.connection import find_connection
from slotwise.client.errors import BatchError, SlotwiseError
from slotwise.client.following import checked_id
from slotwise.client.options import store_duration, whole_number
from slotwise.client.retries import RetryPolicy
from slotwise.client.specs import PathLike, Seconds, Strings, TaskSpec, strings, to_message
from slotwise.client.submitting import (
    MAX_BATCH_BYTES,
    MAX_BATCH_TASKS,
    in_batches,
    new_request_id,
    send_batch,
    weight,
)
from slotwise.client.tasks import Output, Terminal, has_ended, parse_state
from slotwise.common.batching import Batcher
from slotwise.common.errors import InputError
from slotwise.common.signals import signal_name
from slotwise.common.suspension import SUSPENDED
from slotwise.v1 import tasks_pb2 as pb
from slotwise.v1.task_pb2 import File, LiveUse, Task

if TYPE_CHECKING:
    from slotwise.client.relays.relay import AsyncRelay

Submittable = TaskSpec | Task | Sequence[str]
"""A description, the message itself, or just a command."""
Ids = str | Iterable[str]

_PAGE_SIZE = 1000


def task_filter(
    *,
    states: Strings = (),
    user: str = "",
    pool: str = "",
    namespace: str = "",
    queue: str = "",
    name: str = "",
    tags: Strings = (),
    array: str = "",
    bot: str = "",
) -> pb.TaskFilter:
    """Matches tasks in any of `states`, with all of `tags`; with `array`, that one's elements."""
    others = [name for name in strings(states) if name.strip().upper() != SUSPENDED]
    return pb.TaskFilter(
        states=map(parse_state, others),
        suspended=len(others) < len(strings(states)),
        user=user,
        pool=pool,
        namespace=namespace,
        queue=queue,
        name=name,
        tags=strings(tags),
        parent=checked_id(array),
        bot=bot,
    )


class AsyncClient:
    """The client for asyncio. It uses SLOTWISE_SERVER and SLOTWISE_TOKEN, or else the local farm.

    A call that fails for a passing reason is repeated for `retry_seconds`. Waits and streams go on
    through an outage of any length, and tell `on_outage` of it. `on_notice` is told what was
    left out of inputs.
    """

    def __init__(
        self,
        server: str | None = None,
        token: str | None = None,
        *,
        tls_ca: PathLike | None = None,
        retry_seconds: float = 60,
        on_outage: Callable[[SlotwiseError], None] | None = None,
        on_notice: Callable[[str], None] | None = None,
    ) -> None:
        self.connection = find_connection(server, token, tls_ca)
        self.policy = RetryPolicy(self.connection.server, retry_seconds, on_outage)
        self._on_notice = on_notice

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        if "_calls" in self.__dict__:
            await self._calls.channel.close(None)

    @cached_property
    def _calls(self) -> Calls:
        # A channel belongs to the event loop that makes it.
        return Calls(self.connection, self.policy)

    @cached_property
    def _batcher(self) -> Batcher[pb.EnqueueTaskRequest, str]:
        return Batcher(partial(send_batch, self._calls), MAX_BATCH_BYTES)

    async def submit(self, task: Submittable, *, request_id: str = "") -> str:
        """Returns the id once the task is stored. Concurrent submits share one call."""
        [message] = await self.prepare([task])
        request = pb.EnqueueTaskRequest(task=message, request_id=request_id or new_request_id())
        return await self._batcher.submit(request, weight(request))

    async def enqueue(self, task: Submittable, *, request_id: str = "") -> Task:
        """Submits in a call of its own, and returns the stored task with the server's `notes`."""
        [message] = await self.prepare([task])
        request = pb.EnqueueTaskRequest(task=message, request_id=request_id or new_request_id())
        return await self._calls.unary(self._calls.for_submit().EnqueueTask, request)

    async def submit_many(self, tasks: Iterable[Submittable], *, request_id: str = "") -> list[str]:
        """The ids, in order. If any task is refused the rest still run: see `BatchError`."""
        results: list[str | SlotwiseError] = []
        for batch in in_batches(await self._requests(tasks, request_id)):
            results += await send_batch(self._calls, batch)
        ids = [result for result in results if isinstance(result, str)]
        if len(ids) < len(results):
            raise BatchError(results)
        return ids

    async def map(
        self, template: TaskSpec | Sequence[str], items: Iterable[object], *, request_id: str = ""
    ) -> list[str]:
        """Submits a task for each item, which replaces `{}` or else is the last argument."""
        from slotwise.client.items import for_item

        spec = template if isinstance(template, TaskSpec) else TaskSpec(template)
        to_message(spec)
        tasks = (for_item(spec, str(item)) for item in items)
        return await self.submit_many(tasks, request_id=request_id)

    async def submit_graph(
        self, tasks: Iterable[Submittable], *, request_id: str = ""
    ) -> list[str]:
        """Stores all of the tasks or none. They may depend on each other by name."""
        requests = await self._requests(tasks, request_id)
        if len(requests) > MAX_BATCH_TASKS:
            raise InputError(f"a graph may have {MAX_BATCH_TASKS:,} tasks, not {len(requests):,}")
        ids = []
        for result in await send_batch(self._calls, requests, atomic=True):
            if isinstance(result, SlotwiseError):
                raise result
            ids.append(result)
        return ids

    async def _requests(
        self, tasks: Iterable[Submittable], request_id: str
    ) -> list[pb.EnqueueTaskRequest]:
        prefix = request_id or new_request_id()
        return [
            pb.EnqueueTaskRequest(task=message, request_id=f"{prefix}/{position}")
            for position, message in enumerate(await self.prepare(tasks))
        ]

    async def prepare(self, tasks: Iterable[Submittable]) -> list[Task]:
        """Checks every task, then uploads their inputs. Returns messages that are ready to send."""
        messages, with_inputs = [], []
        for task in tasks:
            if isinstance(task, Task):
                messages.append(task)
                continue
            spec = task if isinstance(task, TaskSpec) else TaskSpec(task)
            messages.append(to_message(spec, self.connection.token))
            if spec.inputs:
                with_inputs.append((messages[-1], spec.inputs))
        if with_inputs:
            from slotwise.client.shipping import attach_inputs

            await attach_inputs(self._calls, with_inputs, self._on_notice)
        return messages

    async def upload(self, contents: Iterable[tuple[str, bytes]]) -> list[File]:
        """Stores each pair of a path and its content. Returns entries for a message's `inputs`."""
        from slotwise.client.shipping import Shipment

        shipment = Shipment(self._calls)
        files = await asyncio.to_thread(
            lambda: [shipment.describe_content(*one) for one in contents]
        )
        await shipment.upload(files)
        return files

    async def user_name(self) -> str:
        """The name on this client's token, which owns the tasks that it submits."""
        from google.protobuf.empty_pb2 import Empty

        from slotwise.v1.admin_pb2_grpc import AdminStub

        return (await self._calls.unary(AdminStub(self._calls.channel).GetCaller, Empty())).name

    async def get(self, task_id: str, *, outlast_outages: bool = False) -> Task:
        calls, request = self._calls, pb.GetTaskRequest(id=checked_id(task_id))
        return await calls.unary(calls.tasks.GetTask, request, outlast_outages=outlast_outages)

    async def list_tasks(
        self, where: pb.TaskFilter | None = None, *, outlast_outages: bool = False
    ) -> AsyncGenerator[Task, None]:
        """Every task that matches a `task_filter`, newest first; an array's elements in order."""
        request = pb.ListTasksRequest(filter=where, page_size=_PAGE_SIZE)
        while True:
            page = await self._calls.unary(
                self._calls.tasks.ListTasks, request, outlast_outages=outlast_outages
            )
            for task in page.tasks:
                yield task
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def wait(self, task_id: str, *, timeout: float | None = None) -> Task:
        """The task once it has ended. After `timeout` seconds, raises `TimeoutError`."""
        calls, request = self._calls, pb.WaitTaskRequest(id=checked_id(task_id))
        async with asyncio.timeout(timeout):
            await calls.confirm_server(task_id)
            return await calls.unary(calls.tasks.WaitTask, request, outlast_outages=True)

    async def wait_all(self, task_ids: Ids, *, timeout: float | None = None) -> list[Task]:
        """The tasks, in the order given, once all have ended."""
        ids = [following.canonical_id(task_id) for task_id in _each(task_ids)]
        ended = {task.id: task async for task in self.watch(ids, timeout=timeout)}
        return [ended[task_id] for task_id in ids]

    async def watch(
        self, task_ids: Ids, *, timeout: float | None = None
    ) -> AsyncGenerator[Task, None]:
        """Each task when it ends, and an array also whenever its counts change."""
        async with aclosing(following.watch(self._calls, _each(task_ids), timeout)) as tasks:
            async for task in tasks:
                yield task

    async def as_completed(
        self, task_ids: Ids, *, timeout: float | None = None
    ) -> AsyncGenerator[Task, None]:
        """Each task, once, as it ends."""
        async with aclosing(self.watch(task_ids, timeout=timeout)) as tasks:
            async for task in tasks:
                if has_ended(task):
                    yield task

    async def stream_output(
        self, task_id: str, *, attempt: int = 0, follow: bool = True
    ) -> AsyncGenerator[Output, None]:
        """The output of one attempt; by default of the latest, and of any that follow it."""
        request = pb.StreamOutputRequest(
            id=checked_id(task_id), attempt=whole_number(attempt), follow=follow
        )
        async with aclosing(following.output(self._calls, request)) as pieces:
            async for piece in pieces:
                yield piece

    async def read_output(self, task_id: str, *, attempt: int = 0) -> tuple[bytes, bytes]:
        """The stdout and stderr so far of one attempt, by default the latest."""
        pieces: dict[str, list[bytes]] = {"stdout": [], "stderr": []}
        async for piece in self.stream_output(task_id, attempt=attempt, follow=False):
            pieces[piece.stream].append(piece.data)
        return b"".join(pieces["stdout"]), b"".join(pieces["stderr"])

    async def cancel(self, task_id: str, *, force: bool = False) -> Task:
        """Cancels a task. With `force` a running command gets no grace, or no more of it."""
        request = pb.CancelTaskRequest(id=checked_id(task_id), force=force)
        return await self._calls.unary(self._calls.tasks.CancelTask, request)

    async def cancel_matching(self, where: pb.TaskFilter, *, force: bool = False) -> int:
        """Cancels all that match a `task_filter` and that the caller may. Returns how many."""
        request = pb.BatchCancelTasksRequest(filter=where, force=force)
        return (await self._calls.unary(self._calls.tasks.BatchCancelTasks, request)).cancelled

    async def hold(self, task_id: str) -> Task:
        return await self._calls.unary(
            self._calls.tasks.HoldTask, pb.HoldTaskRequest(id=checked_id(task_id))
        )

    async def release(self, task_id: str) -> Task:
        request = pb.ReleaseTaskRequest(id=checked_id(task_id))
        return await self._calls.unary(self._calls.tasks.ReleaseTask, request)

    async def move(
        self,
        task_id: str,
        *,
        queue: str = "",
        priority: int | None = None,
        time_limit: Seconds | None = None,
    ) -> Task:
        """Changes a task that has not started. A running one can take a new `time_limit`."""
        request = pb.MoveTaskRequest(id=checked_id(task_id), queue=queue)
        if time_limit is not None:
            store_duration(request.time_limit, time_limit)
        if priority is not None:
            request.priority = whole_number(priority)
        return await self._calls.unary(self._calls.tasks.MoveTask, request)

    async def signal(
        self, task_id: str, name: str | int, *, first_process_only: bool = False
    ) -> Task:
        """Sends a signal, such as `"USR1"`, to a running task's processes on every host."""
        request = pb.SignalTaskRequest(
            id=checked_id(task_id),
            name=signal_name(str(getattr(name, "name", name))),
            first_process_only=first_process_only,
            request_id=os.urandom(8).hex(),
        )
        return await self._calls.unary(self._calls.tasks.SignalTask, request)

    async def suspend(self, task_id: str) -> Task:
        """Stops a running task's processes and its time limit. It keeps all that it holds."""
        request = pb.SuspendTaskRequest(id=checked_id(task_id))
        return await self._calls.unary(self._calls.tasks.SuspendTask, request)

    async def resume(self, task_id: str) -> Task:
        request = pb.ResumeTaskRequest(id=checked_id(task_id))
        return await self._calls.unary(self._calls.tasks.ResumeTask, request)

    async def requeue(self, task_id: str, *, hold: bool = False) -> Task:
        """Evicts a running task, so that it is queued again. That spends no retry."""
        request = pb.RequeueTaskRequest(id=checked_id(task_id), hold=hold)
        return await self._calls.unary(self._calls.tasks.RequeueTask, request)

    async def measure(self, task_id: str) -> LiveUse:
        """Asks a running task's bots for its memory and CPU time."""
        request = pb.MeasureTaskRequest(id=checked_id(task_id))
        return await self._calls.unary(self._calls.tasks.MeasureTask, request)

    async def retry(
        self, task_id: str, *, with_dependants: bool = False, request_id: str = ""
    ) -> pb.RetryTaskResponse:
        """Submits an ended task again; of an array, the elements that did not succeed."""
        request = pb.RetryTaskRequest(
            id=checked_id(task_id),
            with_dependants=with_dependants,
            request_id=request_id or new_request_id(),
        )
        return await self._calls.unary(self._calls.tasks.RetryTask, request)

    async def exec(
        self,
        task_id: str,
        command: Sequence[str],
        *,
        rank: int = 0,
        env: Mapping[str, str] | None = None,
        terminal: Terminal | None = None,
        resumable: bool = False,
    ) -> "AsyncRelay":
        """Starts a further process in a running task. `env` goes on top of the task's variables.

        A `resumable` relay outlasts the APIs that it passes through, and takes no input.
        """
        from slotwise.client.relays.opening import to_process

        return await to_process(
            self._calls, task_id, command, rank, env or {}, terminal, resumable=resumable
        )

    async def attach(
        self, task_id: str, *, terminal: Terminal | None = None
    ) -> "AsyncRelay | None":
        """Waits for a task with `interactive` or `tty` to start, and connects to its command.

        Returns None if the task ends without starting it.
        """
        from slotwise.client.relays.opening import to_command

        return await to_command(self._calls, task_id, terminal)

    async def open_port(
        self, task_id: str, port: int, *, rank: int = 0, validate_only: bool = False
    ) -> "AsyncRelay":
        """Connects to a loopback port of a running task, or only checks that the caller may."""
        from slotwise.client.relays.opening import to_port

        return await to_port(self._calls, task_id, port, rank, validate_only=validate_only)

    async def delete(self, task_id: str) -> None:
        """Erases an ended task or array, with its output, files and variables."""
        request = pb.DeleteTaskRequest(id=checked_id(task_id))
        await self._calls.unary(self._calls.tasks.DeleteTask, request)

    async def fetch(
        self,
        task: str | Task,
        directory: PathLike = ".",
        *,
        attempt: int = 0,
        overwrite: bool = False,
    ) -> list[Path]:
        """Downloads what an attempt collected, by default the latest. Returns the files."""
        from slotwise.client.transfers import download_files

        task = task if isinstance(task, Task) else await self.get(task)
        files = _collected(task, attempt)
        if not all(file.sha256 for file in files):
            raise SlotwiseError(
                grpc.StatusCode.PERMISSION_DENIED,
                f"only {task.user} or an admin may fetch the files of task {task.id}",
            )
        return await download_files(self._calls, task.id, files, Path(directory), overwrite)


def _each(task_ids: Ids) -> Iterable[str]:
    return [task_ids] if isinstance(task_ids, str | int) else task_ids


def _collected(task: Task, attempt: int) -> Sequence[File]:
    if not attempt:
        return task.attempts[-1].collected if task.attempts else []
    for candidate in task.attempts:
        if candidate.number == attempt:
            return candidate.collected
    raise InputError(f"task {task.id} has no attempt {attempt}")
