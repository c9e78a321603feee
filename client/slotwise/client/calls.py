"""Calls to the API that carry the token and are made again until they get an answer."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any, TypeVar

import grpc

from slotwise.client.connection import Connection
from slotwise.client.retries import CALL_TIMEOUT_SECONDS, CallBackoff, RetryPolicy
from slotwise.common.channels import bearer, open_async_channel
from slotwise.v1.tasks_pb2 import GetTaskRequest
from slotwise.v1.tasks_pb2_grpc import TasksStub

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
