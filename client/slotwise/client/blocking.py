"""The client for code that has no event loop: `AsyncClient`, run on a thread of its own."""

import asyncio
import functools
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator
from concurrent.futures import wait
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, cast

import grpc

from slotwise.client.asynchronous import AsyncClient
from slotwise.client.errors import SlotwiseError
from slotwise.client.relays.blocking import Relay
from slotwise.client.specs import PathLike
from slotwise.client.stubs import RetryingChannel
from slotwise.client.tasks import Terminal

if TYPE_CHECKING:
    from slotwise.client.relays.relay import AsyncRelay
    from slotwise.v1.admin_pb2_grpc import AdminStub
    from slotwise.v1.dashboard_pb2_grpc import DashboardStub
    from slotwise.v1.pools_pb2_grpc import PoolsStub
    from slotwise.v1.tasks_pb2_grpc import TasksStub

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_READ_AHEAD_ITEMS = 64


class _LoopThread:
    def __init__(self, last_step: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._last_step = last_step
        self._loop = asyncio.new_event_loop()
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="slotwise-client", daemon=True)
        self._thread.start()
        self.is_open = True

    def _serve(self) -> None:
        # On its way out, the runner cancels whatever still waits.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            self._loop.run_forever()
            runner.run(self._last_step())

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        if not self.is_open or os.getpid() != self._pid:
            work.close()
            raise RuntimeError("this Client is closed, or was made in another process")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            # A signal that comes just before a wait does not end it, so no wait is long.
            while not wait([future], timeout=0.5).done and not future.cancelled():
                pass
            return future.result()
        finally:
            future.cancel()

    def stop_soon(self, task: asyncio.Task[None]) -> None:
        if self.is_open:
            self._loop.call_soon_threadsafe(task.cancel)

    def close(self) -> None:
        self.is_open = False
        if os.getpid() == self._pid:
            self._loop.call_soon_threadsafe(self._loop.stop)
            # The garbage collector may call this on any thread.
            if threading.current_thread() is not self._thread:
                self._thread.join()


class _Reader(Generic[Result]):
    """Reads ahead, so that one crossing between threads carries many items."""

    def __init__(self, items: AsyncGenerator[Result, None]) -> None:
        self._ready: asyncio.Queue[Result] = asyncio.Queue(_READ_AHEAD_ITEMS)
        self._changed = asyncio.Event()
        self.task = asyncio.create_task(self._read(items))
        self.task.add_done_callback(self._finished)

    async def _read(self, items: AsyncGenerator[Result, None]) -> None:
        async with aclosing(items):
            async for item in items:
                await self._ready.put(item)
                self._changed.set()

    def _finished(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            task.exception()  # Keeps asyncio from logging it if the caller has stopped reading.
        self._changed.set()

    async def take(self) -> list[Result]:
        """The items that have been read. The list is empty once there are no more."""
        while self._ready.empty() and not self.task.done():
            self._changed.clear()
            await self._changed.wait()
        if self._ready.empty():
            self.task.result()
        return [self._ready.get_nowait() for _ in range(self._ready.qsize())]


async def _start_reading(items: AsyncGenerator[Result, None]) -> _Reader[Result]:
    return _Reader(items)


def _bound(
    method: Callable[..., Result], client: AsyncClient, args: Any, kwargs: dict[str, Any]
) -> Result:
    """Drains iterators in the caller's thread, since they may use the client themselves."""

    def settled(value: object) -> object:
        return list(value) if isinstance(value, Iterator) else value

    keywords = {name: settled(value) for name, value in kwargs.items()}
    return method(client, *map(settled, args), **keywords)


def _blocking(
    method: Callable[Concatenate[AsyncClient, Arguments], Coroutine[Any, Any, Result]],
) -> Callable[Concatenate["Client", Arguments], Result]:
    @functools.wraps(method)
    def call(self: "Client", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self._loop.run(_bound(method, self._client, args, kwargs))

    return call


def _iterating(
    method: Callable[Concatenate[AsyncClient, Arguments], AsyncGenerator[Result, None]],
) -> Callable[Concatenate["Client", Arguments], Generator[Result, None, None]]:
    @functools.wraps(method)
    def iterate(
        self: "Client", /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Generator[Result, None, None]:
        reader = self._loop.run(_start_reading(_bound(method, self._client, args, kwargs)))
        try:
            while items := self._loop.run(reader.take()):
                yield from items
        finally:
            self._loop.stop_soon(reader.task)

    return iterate


def _relaying(
    method: Callable[Concatenate[AsyncClient, Arguments], Coroutine[Any, Any, "AsyncRelay"]],
) -> Callable[Concatenate["Client", Arguments], Relay]:
    @functools.wraps(method)
    def call(self: "Client", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Relay:
        return Relay(self._loop.run(_bound(method, self._client, args, kwargs)), self._loop.run)

    return call


class Client:
    """The blocking client, with the methods of `AsyncClient`. Threads may share one."""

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
        self._client = AsyncClient(
            server,
            token,
            tls_ca=tls_ca,
            retry_seconds=retry_seconds,
            on_outage=on_outage,
            on_notice=on_notice,
        )
        self.connection = self._client.connection
        self._loop = _LoopThread(self._client.close)
        self._stop_loop = weakref.finalize(self, self._loop.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stop_loop()
        if "_channel" in self.__dict__:
            self._channel.close()

    prepare = _blocking(AsyncClient.prepare)
    upload = _blocking(AsyncClient.upload)
    submit = _blocking(AsyncClient.submit)
    enqueue = _blocking(AsyncClient.enqueue)
    submit_many = _blocking(AsyncClient.submit_many)
    map = _blocking(AsyncClient.map)
    submit_graph = _blocking(AsyncClient.submit_graph)
    user_name = _blocking(AsyncClient.user_name)
    get = _blocking(AsyncClient.get)
    list_tasks = _iterating(AsyncClient.list_tasks)
    wait = _blocking(AsyncClient.wait)
    wait_all = _blocking(AsyncClient.wait_all)
    watch = _iterating(AsyncClient.watch)
    as_completed = _iterating(AsyncClient.as_completed)
    stream_output = _iterating(AsyncClient.stream_output)
    read_output = _blocking(AsyncClient.read_output)
    cancel = _blocking(AsyncClient.cancel)
    cancel_matching = _blocking(AsyncClient.cancel_matching)
    hold = _blocking(AsyncClient.hold)
    release = _blocking(AsyncClient.release)
    move = _blocking(AsyncClient.move)
    signal = _blocking(AsyncClient.signal)
    suspend = _blocking(AsyncClient.suspend)
    resume = _blocking(AsyncClient.resume)
    requeue = _blocking(AsyncClient.requeue)
    measure = _blocking(AsyncClient.measure)
    retry = _blocking(AsyncClient.retry)
    delete = _blocking(AsyncClient.delete)
    fetch = _blocking(AsyncClient.fetch)
    exec = _relaying(AsyncClient.exec)
    open_port = _relaying(AsyncClient.open_port)

    def attach(self, task_id: str, *, terminal: Terminal | None = None) -> Relay | None:
        """See `AsyncClient.attach`."""
        relay = self._loop.run(self._client.attach(task_id, terminal=terminal))
        return Relay(relay, self._loop.run) if relay else None

    @functools.cached_property
    def _channel(self) -> grpc.Channel:
        return cast(grpc.Channel, RetryingChannel(self.connection, self._client.policy))

    @functools.cached_property
    def pools(self) -> "PoolsStub":
        """The whole Pools service, with retries, as in `client.pools.ListBots(request)`."""
        from slotwise.v1.pools_pb2_grpc import PoolsStub

        return PoolsStub(self._channel)

    @functools.cached_property
    def admin(self) -> "AdminStub":
        from slotwise.v1.admin_pb2_grpc import AdminStub

        return AdminStub(self._channel)

    @functools.cached_property
    def dashboard(self) -> "DashboardStub":
        from slotwise.v1.dashboard_pb2_grpc import DashboardStub

        return DashboardStub(self._channel)

    @functools.cached_property
    def tasks(self) -> "TasksStub":
        from slotwise.v1.tasks_pb2_grpc import TasksStub

        return TasksStub(self._channel)
