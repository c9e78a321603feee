"""The caller's end of a call stream, which carries many unary calls at less cost for each."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any, cast

import grpc

from slotwise.common.channels import (
    CALL_STREAM_SECONDS,
    MAX_CARRIED_CALLS,
    MAX_CARRIED_REQUEST_BYTES,
    STATUS_DETAILS_KEY,
)
from slotwise.v1.call_streams_pb2 import CarriedCall, CarriedCalls, CarriedReplies, CarriedReply
from slotwise.v1.call_streams_pb2_grpc import CallStreamsStub

Metadata = tuple[tuple[str, str], ...]

_CALLS_WORTH_A_STREAM = 3
_COUNTING_SECONDS = 10.0
"""A stream costs more than a call, so one is opened only for several calls within this time."""
_CALLS_IN_A_MESSAGE = 64
_MAX_TIMEOUT_MS = 2**32 - 1

_CODES = {code.value[0]: code for code in grpc.StatusCode}


def streamed(channel: grpc.aio.Channel) -> grpc.aio.Channel:
    """The same channel, but frequent unary calls share a stream. Closing either closes both.

    A stub's unary method then returns a plain coroutine, and takes only `metadata` and `timeout`.
    """
    return cast(grpc.aio.Channel, _StreamedChannel(channel))


class _StreamedChannel:
    """A call goes by itself whenever no stream is ready for it.

    So no call waits for a stream to open, and none is lost to a server that has no streams.
    """

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._channel = channel
        self._streams: dict[Metadata, _Stream] = {}
        self._counting_until = 0.0
        self._plain_calls = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._channel, name)

    def unary_unary(
        self,
        method: str,
        request_serializer: Callable[[Any], bytes],
        response_deserializer: Callable[[bytes], Any],
        **options: Any,
    ) -> Callable[..., Any]:
        plain: Any = self._channel.unary_unary(method, None, response_deserializer, **options)

        async def call(request: Any, *, metadata: Metadata, timeout: float | None = None) -> Any:
            data = request_serializer(request)
            if len(data) <= MAX_CARRIED_REQUEST_BYTES and (stream := self._ready_stream(metadata)):
                began = time.monotonic()
                if (response := await stream.call(method, data, timeout)) is not None:
                    return response_deserializer(response)
                if timeout is not None:
                    timeout -= time.monotonic() - began
            return await plain(data, metadata=metadata, timeout=timeout)

        return call

    def _ready_stream(self, metadata: Metadata) -> "_Stream | None":
        now, stream = time.monotonic(), self._streams.get(metadata)
        if stream and now < stream.kept_until:
            return stream if stream.has_room() else None
        if now > self._counting_until:
            self._counting_until, self._plain_calls = now + _COUNTING_SECONDS, 0
        self._plain_calls += 1
        if self._plain_calls >= _CALLS_WORTH_A_STREAM:
            self._streams[metadata] = _Stream(self._channel, metadata)
        return None


class _Stream:
    def __init__(self, channel: grpc.aio.Channel, metadata: Metadata) -> None:
        self.kept_until = time.monotonic() + CALL_STREAM_SECONDS
        """When another stream may take its place. One that the server refused is kept as long."""
        self._is_open = False
        self._last_id = 0
        self._waiting: dict[int, asyncio.Future[bytes | None]] = {}
        self._pieces: dict[int, list[bytes]] = {}
        self._unsent: dict[int, CarriedCall] = {}
        self._has_unsent = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._rpc = CallStreamsStub(channel).CarryCalls(metadata=metadata)
        self._running = asyncio.create_task(self._run())

    def has_room(self) -> bool:
        return self._is_open and len(self._waiting) < MAX_CARRIED_CALLS

    async def call(self, method: str, request: bytes, timeout: float | None) -> bytes | None:
        """Returns the response, or None if the stream ended and the server never took the call."""
        self._last_id = call_id = self._last_id + 1
        answered: asyncio.Future[bytes | None] = self._loop.create_future()
        self._waiting[call_id] = answered
        call, timer = CarriedCall(id=call_id, method=method, request=request), None
        if timeout is not None:
            call.timeout_ms = math.ceil(min(max(timeout * 1000, 1), _MAX_TIMEOUT_MS))
            timer = self._loop.call_later(timeout, _expire, answered)
        self._send(call)
        try:
            return await answered
        finally:
            if timer:
                timer.cancel()
            self._pieces.pop(call_id, None)
            was_unsent = self._unsent.pop(call_id, None) is not None
            if self._waiting.pop(call_id, None) and not was_unsent:
                self._send(CarriedCall(id=call_id, cancel=True))

    def _send(self, call: CarriedCall) -> None:
        self._unsent[call.id] = call
        self._has_unsent.set()

    async def _run(self) -> None:
        writing = asyncio.create_task(self._write())
        cause = "the server ended the stream"
        try:
            # Unlike `read`, this still gives what has arrived after a write has failed.
            await self._read(aiter(self._rpc))
        except grpc.aio.AioRpcError as error:
            cause = error.details() or error.code().name
            if error.code() is grpc.StatusCode.UNAVAILABLE:
                self.kept_until = 0
        except TimeoutError:
            pass
        except asyncio.CancelledError:
            # The channel was closed, which cancels plain calls too.
            for answered in self._waiting.values():
                answered.cancel()
            raise
        finally:
            writing.cancel()
            self._rpc.cancel()
            self._stop_taking(self._last_id)
            for call_id in list(self._waiting):
                self._settle(call_id, _error(grpc.StatusCode.UNAVAILABLE, cause))

    async def _write(self) -> None:
        # The reader learns why a write failed.
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                await self._has_unsent.wait()
                self._has_unsent.clear()
                while call_ids := list(self._unsent)[:_CALLS_IN_A_MESSAGE]:
                    await self._rpc.write(CarriedCalls(calls=map(self._unsent.pop, call_ids)))

    async def _read(self, messages: AsyncIterator[CarriedReplies]) -> None:
        async with asyncio.timeout(CALL_STREAM_SECONDS):
            self._is_open = await anext(messages, None) is not None
        async for message in messages:
            for reply in message.replies:
                if reply.id in self._waiting:
                    self._receive(reply)
            if message.closing:
                self._stop_taking(message.last_id)

    def _receive(self, reply: CarriedReply) -> None:
        if reply.code:
            code = _CODES.get(reply.code, grpc.StatusCode.UNKNOWN)
            self._settle(reply.id, _error(code, reply.message, reply.details))
        elif reply.continues:
            self._pieces.setdefault(reply.id, []).append(reply.response)
        else:
            self._settle(reply.id, b"".join([*self._pieces.get(reply.id, ()), reply.response]))

    def _stop_taking(self, last_id: int) -> None:
        """Takes no more calls, and hands back those that the server will not start."""
        if self._is_open:
            self._is_open, self.kept_until = False, 0
        for call_id in list(self._waiting):
            if call_id > last_id or call_id in self._unsent:
                self._settle(call_id, None)

    def _settle(self, call_id: int, outcome: bytes | Exception | None) -> None:
        answered = self._waiting.pop(call_id)
        if answered.done():
            return
        if isinstance(outcome, Exception):
            answered.set_exception(outcome)
        else:
            answered.set_result(outcome)


def _expire(answered: asyncio.Future[bytes | None]) -> None:
    if not answered.done():
        answered.set_exception(_error(grpc.StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded"))


def _error(code: grpc.StatusCode, message: str, details: bytes = b"") -> grpc.aio.AioRpcError:
    trailers = [(STATUS_DETAILS_KEY, details)] if details else []
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(*trailers), message)
