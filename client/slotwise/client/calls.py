"""Calls to the API that carry the token and are made again until they get an answer."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import grpc

from slotwise.client.connection import Connection
from slotwise.client.retries import CALL_TIMEOUT_SECONDS, CallBackoff, RetryPolicy
from slotwise.common.channels import bearer, open_async_channel
from slotwise.v1.tasks_pb2 import GetTaskRequest
from slotwise.v1.tasks_pb2_grpc import TasksStub

if TYPE_CHECKING:
    from slotwise.v1.tasks_pb2_grpc import TasksAsyncStub

Request = TypeVar("Request")
Reply = TypeVar("Reply")

_HEALTHY_SECONDS = 30
"""A stream that lasted this long starts a new run of failures when it breaks."""


class Calls:
    def __init__(self, connection: Connection, policy: RetryPolicy) -> None:
        self.channel = open_async_channel(connection.server, connection.tls_ca)
        self.metadata = bearer(connection.token)
        self.policy = policy
        self.tasks = TasksStub(self.channel)
        self._has_answered = False
        self._has_submitted = False

    def for_submit(self) -> "TasksAsyncStub":
        """The stub for one submit. Those after the first may share a call stream."""
        if self._has_submitted:
            return self._streamed_tasks
        self._has_submitted = True
        return self.tasks

    @cached_property
    def _streamed_tasks(self) -> "TasksAsyncStub":
        # `slotwise submit` makes one call, and would only pay for this import.
        from slotwise.common.call_streams import streamed

        return TasksStub(streamed(self.channel))

    async def unary(
        self,
        method: "grpc.aio.UnaryUnaryMultiCallable[Request, Reply]",
        request: Request,
        *,
        outlast_outages: bool = False,
    ) -> Reply:
        backoff = CallBackoff(self.policy, outlast_outages=outlast_outages)
        timeout = None if outlast_outages else CALL_TIMEOUT_SECONDS
        while True:
            try:
                reply = await method(request, metadata=self.metadata, timeout=timeout)
            except grpc.RpcError as error:
                await asyncio.sleep(backoff.delay_after(error))
            else:
                self._has_answered = True
                return reply

    async def confirm_server(self, task_id: str) -> None:
        """Goes before a call that outlasts outages, so that a wrong address is not waited on."""
        if not self._has_answered:
            await self.unary(self.tasks.GetTask, GetTaskRequest(id=task_id))

    async def stream(
        self,
        method: "grpc.aio.UnaryStreamMultiCallable[Request, Reply]",
        what_is_left: Callable[[], Request | None],
    ) -> AsyncGenerator[Reply, None]:
        """The replies to a call, which after each break is made again for what is left."""
        backoff = CallBackoff(self.policy, outlast_outages=True)
        while (request := what_is_left()) is not None:
            call: Any = method(request, metadata=self.metadata)
            opened = time.monotonic()
            try:
                while (reply := await call.read()) is not grpc.aio.EOF:
                    backoff.reset()
                    yield reply
                return
            except grpc.RpcError as error:
                if time.monotonic() - opened > _HEALTHY_SECONDS:
                    backoff.reset()
                await asyncio.sleep(backoff.delay_after(error))
            finally:
                call.cancel()
