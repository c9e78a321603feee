"""A `concurrent.futures.Executor` whose calls are tasks."""

import asyncio
import concurrent.futures
import tempfile
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from slotwise.client.asynchronous import AsyncClient
from slotwise.client.errors import BatchError, FunctionError, SlotwiseError
from slotwise.client.functions import packing
from slotwise.client.specs import PathLike, TaskSpec, to_message
from slotwise.common.batching import Batcher
from slotwise.common.errors import InputError
from slotwise.common.suspension import shown_state
from slotwise.v1.task_pb2 import Attempt, Task

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_CALLS_AT_ONCE = 1000
_FETCHES_AT_ONCE = 8
_STDERR_SHOWN = 2000


@dataclass(slots=True, eq=False)
class _Call:
    future: Future[Any]
    pickled: bytes
    name: str
    ended: asyncio.Future[Task] = field(init=False)


class Executor(concurrent.futures.Executor):
    """Runs each call as a task with the options of `spec`, whose command is not used.

    `python` is the interpreter on the bots. A future stays pending until its task has ended, so it
    can be cancelled even while it runs.
    """

    def __init__(
        self,
        spec: TaskSpec | None = None,
        *,
        python: str = "",
        server: str | None = None,
        token: str | None = None,
        tls_ca: PathLike | None = None,
    ) -> None:
        self._spec = spec = replace(spec or TaskSpec(), command=packing.command(python))
        if spec.array or spec.cwd or spec.interactive or spec.tty or spec.launch.lower() == "all":
            raise InputError("a function's task can have no array, cwd, stdin or launch on all")
        to_message(spec)
        self._client = AsyncClient(server, token, tls_ca=tls_ca)
        self._template: Task | None = None
        self._batcher: Batcher[_Call, str] = Batcher(self._store, _CALLS_AT_ONCE)
        self._fetches = asyncio.Semaphore(_FETCHES_AT_ONCE)
        self._lock = threading.RLock()
        self._is_open = True
        self._futures: set[Future[Any]] = set()
        self._working: set[asyncio.Task[None]] = set()
        self._closing = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="slotwise-executor", daemon=True)
        self._thread.start()

    def submit(
        self,
        fn: Callable[Arguments, Result],
        /,
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Future[Result]:
        """Raises at once if the call can't be pickled."""
        # The caller's folders are no part of the task, so a task that is reused must not use them.
        shares_modules = not (self._spec.inputs or self._spec.reuse)
        pickled = packing.pack(fn, args, kwargs, shares_modules=shares_modules)
        call = _Call(Future(), pickled, str(getattr(fn, "__name__", ""))[:100])
        with self._lock:
            if not self._is_open:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._futures.add(call.future)
            call.future.add_done_callback(self._forget)
            self._loop.call_soon_threadsafe(self._start, self._see_through(call))
        return call.future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            if self._is_open:
                self._loop.call_soon_threadsafe(self._closing.set)
            self._is_open = False
            unfinished = list(self._futures)
        for future in unfinished if cancel_futures else ():
            future.cancel()
        if wait:
            self._thread.join()

    def _forget(self, future: Future[Any]) -> None:
        if future.cancelled():
            # Only this tells `wait` and `as_completed`.
            future.set_running_or_notify_cancel()
        with self._lock:
            self._futures.discard(future)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._work_until_closed())

    async def _work_until_closed(self) -> None:
        async with self._client:
            await self._closing.wait()
            while self._working:
                await asyncio.wait(self._working)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._working.add(task)
        task.add_done_callback(self._working.discard)

    async def _see_through(self, call: _Call) -> None:
        call.ended = self._loop.create_future()
        given_up = self._loop.create_future()

        def give_up(future: Future[Any]) -> None:
            if future.cancelled():
                with suppress(RuntimeError):  # The executor has closed.
                    self._loop.call_soon_threadsafe(given_up.set_result, None)

        call.future.add_done_callback(give_up)
        try:
            if call.future.cancelled():
                return
            task_id = await self._batcher.submit(call, 1)
            await asyncio.wait([call.ended, given_up], return_when=asyncio.FIRST_COMPLETED)
            if call.future.cancelled():
                await self._client.cancel(task_id)
            elif (task := call.ended.result()).state == Task.CANCELLED:
                await asyncio.to_thread(call.future.cancel)
            else:
                async with self._fetches:
                    outcome = await self._outcome_of(task)
                await asyncio.to_thread(_settle, call.future, outcome, task_id)
        except Exception as error:
            with suppress(InvalidStateError):
                await asyncio.to_thread(call.future.set_exception, error)

    async def _store(self, calls: list[_Call]) -> Sequence[str | SlotwiseError]:
        """Uploads and submits calls that came together, and follows them on one stream."""
        if not self._template:
            [template] = await self._client.prepare([self._spec])
            template.collect.append(packing.OUTCOME)
            self._template = template
        # Sending the program each time keeps it stored, and costs only its hashes.
        program = list(packing.program_files().items())
        files = await self._client.upload([*program, *((packing.CALL, c.pickled) for c in calls)])
        tasks = []
        for call, file in zip(calls, files[len(program) :], strict=True):
            task = Task(name=call.name)
            task.MergeFrom(self._template)
            task.inputs.extend([*files[: len(program)], file])
            tasks.append(task)
            call.pickled = b""
        results: Sequence[str | SlotwiseError]
        try:
            results = await self._client.submit_many(tasks)
        except BatchError as error:
            results = error.results
        stored = zip(results, calls, strict=True)
        self._start(self._follow({one: call for one, call in stored if isinstance(one, str)}))
        return results

    async def _follow(self, calls: dict[str, _Call]) -> None:
        try:
            async for task in self._client.as_completed(list(calls)):
                calls.pop(task.id).ended.set_result(task)
        except Exception as error:
            for call in calls.values():
                call.ended.set_exception(error)

    async def _outcome_of(self, task: Task) -> bytes:
        last = task.attempts[-1] if task.attempts else Attempt()
        if files := [file for file in last.collected if file.path == packing.OUTCOME]:
            with tempfile.TemporaryDirectory() as folder:
                only = Task(id=task.id, user=task.user, attempts=[Attempt(collected=files)])
                await self._client.fetch(only, folder)
                return await asyncio.to_thread(Path(folder, packing.OUTCOME).read_bytes)
        stderr = b""
        async for piece in self._client.stream_output(task.id, follow=False):
            stderr = (stderr + piece.data)[-_STDERR_SHOWN:] if piece.stream == "stderr" else stderr
        code = f"exit code {task.exit_code}" if task.exit_code else ""
        details = (
            f"it ended {shown_state(task)}",
            code,
            task.message,
            stderr.decode(errors="replace"),
        )
        raise FunctionError(task.id, "; ".join(filter(None, details)).strip())


def _settle(future: Future[Any], outcome: bytes, task_id: str) -> None:
    """Runs on a thread of its own, since unpickling and the future's callbacks may be slow."""
    with suppress(InvalidStateError):
        try:
            value = packing.unpack(outcome, task_id)
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(value)
