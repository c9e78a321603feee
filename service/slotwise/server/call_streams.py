"""The server's end of a call stream, which carries many unary calls."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable

import grpc
from google.protobuf.message import Message

from slotwise.common.channels import (
    CALL_STREAM_SECONDS,
    MAX_CARRIED_CALLS,
    MAX_CARRIED_REQUEST_BYTES,
    MAX_MESSAGE_BYTES,
)
from slotwise.server.errors import RefusedError, invalid, overloaded
from slotwise.v1.call_streams_pb2 import CarriedCall, CarriedCalls, CarriedReplies, CarriedReply

Answer = Callable[[str, bytes, float | None], Awaitable[Message]]
"""Serves one call, given its method, its request and the seconds until its deadline."""

_PIECE_BYTES = 2**18
"""A larger response is sent in pieces, so that other replies can pass it."""


class ServedStream:
    """A served stream runs each call as a task, and sends the replies that are ready together."""

    def __init__(self, answer: Answer, as_refusal: Callable[[Exception], RefusedError]) -> None:
        self._answer = answer
        self._as_refusal = as_refusal
        self._loop = asyncio.get_running_loop()
        self._open: dict[int, tuple[asyncio.Task[None], asyncio.TimerHandle | None]] = {}
        """Each call under way, and the timer for its deadline."""
        self._last_id = 0
        self._is_closing = False
        self._replies: deque[CarriedReply] = deque()
        self._pieces: deque[CarriedReply] = deque()
        self._unsent_bytes = 0
        self._changed = asyncio.Event()
        self._sent = asyncio.Event()

    def close(self) -> None:
        """Takes no more calls. The stream ends once those under way are answered."""
        self._is_closing = True
        self._changed.set()

    async def serve(
        self,
        messages: AsyncIterator[CarriedCalls],
        write: Callable[[CarriedReplies], Awaitable[None]],
    ) -> None:
        reading = asyncio.create_task(self._read(messages))
        lifetime = self._loop.call_later(CALL_STREAM_SECONDS, self.close)
        said_closing = False
        try:
            await write(CarriedReplies())
            while True:
                if reading.done():
                    reading.result()
                if self._is_closing and not said_closing:
                    said_closing = True
                    await write(CarriedReplies(closing=True, last_id=self._last_id))
                elif self._replies or self._pieces:
                    await write(self._next_message())
                    self._sent.set()
                elif self._is_closing and not self._open:
                    return
                else:
                    self._changed.clear()
                    await self._changed.wait()
        finally:
            lifetime.cancel()
            reading.cancel()
            for call_id in list(self._open):
                self._cancel(call_id)

    def _next_message(self) -> CarriedReplies:
        replies, size = [], 0
        while self._replies and size < _PIECE_BYTES:
            replies.append(self._replies.popleft())
            size += len(replies[-1].response)
        if self._pieces:
            replies.append(self._pieces.popleft())
            size += len(replies[-1].response)
        self._unsent_bytes -= size
        return CarriedReplies(replies=replies)

    async def _read(self, messages: AsyncIterator[CarriedCalls]) -> None:
        try:
            async for message in messages:
                if len(message.calls) > MAX_CARRIED_CALLS:
                    raise invalid("calls", f"at most {MAX_CARRIED_CALLS} are allowed")
                # A caller that does not read its replies gets no more calls started.
                while (
                    len(self._replies) > MAX_CARRIED_CALLS or self._unsent_bytes > MAX_MESSAGE_BYTES
                ):
                    self._sent.clear()
                    await self._sent.wait()
                for call in message.calls:
                    if call.cancel:
                        self._cancel(call.id)
                    elif not self._is_closing:
                        self._start(call)
        finally:
            self.close()

    def _start(self, call: CarriedCall) -> None:
        call_id, request = call.id, call.request
        if call_id <= self._last_id:
            raise invalid("calls.id", "each must be greater than the one before")
        self._last_id = call_id
        if len(request) > MAX_CARRIED_REQUEST_BYTES:
            problem = f"a stream carries at most {MAX_CARRIED_REQUEST_BYTES} bytes; call by itself"
            self._send(self._refusal(call_id, invalid("request", problem)))
        elif len(self._open) >= MAX_CARRIED_CALLS:
            busy = overloaded(f"the stream has {MAX_CARRIED_CALLS} calls open; try again shortly")
            self._send(self._refusal(call_id, busy))
        else:
            seconds = call.timeout_ms / 1000 or None
            self._open[call_id] = (
                self._loop.create_task(self._run(call_id, call.method, request, seconds)),
                self._loop.call_later(seconds, self._expire, call_id) if seconds else None,
            )

    async def _run(self, call_id: int, method: str, request: bytes, seconds: float | None) -> None:
        try:
            response = (await self._answer(method, request, seconds)).SerializeToString()
            if len(response) > MAX_MESSAGE_BYTES:
                problem = f"the response is larger than {MAX_MESSAGE_BYTES} bytes"
                raise RefusedError(grpc.StatusCode.RESOURCE_EXHAUSTED, problem)
        except Exception as error:
            if self._forget(call_id):
                self._send(self._refusal(call_id, error))
        else:
            if self._forget(call_id):
                self._respond(call_id, response)

    def _forget(self, call_id: int) -> asyncio.Task[None] | None:
        """Returns the call's task, unless the call has already ended."""
        task, timer = self._open.pop(call_id, (None, None))
        if timer:
            timer.cancel()
        self._changed.set()
        return task

    def _cancel(self, call_id: int) -> None:
        if task := self._forget(call_id):
            task.cancel()

    def _expire(self, call_id: int) -> None:
        self._cancel(call_id)
        self._send(_failure(call_id, grpc.StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded"))

    def _respond(self, call_id: int, response: bytes) -> None:
        self._unsent_bytes += len(response)
        if len(response) <= _PIECE_BYTES:
            self._send(CarriedReply(id=call_id, response=response))
            return
        for start in range(0, len(response), _PIECE_BYTES):
            piece = response[start : start + _PIECE_BYTES]
            continues = start + _PIECE_BYTES < len(response)
            self._pieces.append(CarriedReply(id=call_id, response=piece, continues=continues))

    def _send(self, reply: CarriedReply) -> None:
        self._replies.append(reply)
        self._changed.set()

    def _refusal(self, call_id: int, error: Exception) -> CarriedReply:
        refusal = self._as_refusal(error)
        return _failure(call_id, refusal.code, str(refusal), refusal.status().SerializeToString())


def _failure(
    call_id: int, code: grpc.StatusCode, message: str, details: bytes = b""
) -> CarriedReply:
    return CarriedReply(id=call_id, code=code.value[0], message=message, details=details)
