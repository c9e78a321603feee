"""An open relay."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Self

import grpc

from slotwise.client.calls import Calls
from slotwise.client.errors import SlotwiseError, from_rpc_error
from slotwise.client.tasks import Output
from slotwise.common.relays import CHUNK_BYTES, INPUT_WINDOW_BYTES
from slotwise.v1.relays_pb2 import BotFrame, ClientFrame, RelayTarget, WindowSize
from slotwise.v1.relays_pb2_grpc import RelaysStub
from slotwise.v1.task_pb2 import OutputChunk

_PIECES_HELD = 4
BREAKS = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL)


class AsyncRelay:
    """A live connection to a process or a port in a running task. Iterate over it for the output.

    Output that is not read holds the process back. If the relay breaks, reading raises
    `SlotwiseError`. Closing it hangs up on the process, which gets SIGHUP.
    """

    def __init__(self, calls: Calls, target: RelayTarget) -> None:
        self._new_call = partial(RelaysStub(calls.channel).OpenRelay, metadata=calls.metadata)
        self._call = self._new_call()
        self._server = calls.policy.server
        self._target = target
        self._attempt = 0
        self._sending = asyncio.Lock()
        self._changed = asyncio.Condition()
        self._pieces: list[Output] = []
        self._room_bytes = INPUT_WINDOW_BYTES
        self._has_output_ended = self._is_over = False
        self._error: SlotwiseError | None = None
        self._exit_code: int | None = None
        self._receiving = asyncio.create_task(self._receive())

    @classmethod
    async def open(cls, calls: Calls, target: RelayTarget) -> Self:
        """Returns once the process has started or the port has answered."""
        relay = cls(calls, target)
        try:
            await relay._send(ClientFrame(open=target))
            async with relay._changed:
                await relay._changed.wait_for(lambda: relay._attempt or relay._is_over)
        except BaseException:
            await relay.close()
            raise
        if relay._error and not relay._attempt:
            raise relay._error
        return relay

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def __aiter__(self) -> AsyncIterator[Output]:
        while piece := await self.read():
            yield piece

    async def read(self) -> Output | None:
        """The next piece of output, or None after the last."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._pieces or self._has_output_ended)
            self._changed.notify_all()
            if not self._pieces and self._error:
                raise self._error
            return self._pieces.pop(0) if self._pieces else None

    async def write(self, data: bytes) -> bool:
        """Sends input, and waits if the process is behind. Returns False once the relay is over."""
        for start in range(0, len(data), CHUNK_BYTES):
            chunk = data[start : start + CHUNK_BYTES]
            async with self._changed:
                while self._room_bytes < len(chunk) and not self._is_over:
                    await self._changed.wait()
                self._room_bytes -= len(chunk)
            await self._send(ClientFrame(input=chunk))
        return not self._is_over

    async def end_input(self) -> None:
        await self._send(ClientFrame(end_of_input=True))

    async def resize(self, rows: int, columns: int) -> None:
        await self._send(ClientFrame(resize=WindowSize(rows=rows, columns=columns)))

    async def wait(self) -> int | None:
        """Drops what output is left, and returns the exit code. A port has none."""
        while await self.read():
            pass
        await asyncio.wait([self._receiving])
        if self._error:
            raise self._error
        return self._exit_code

    async def communicate(self, data: bytes = b"") -> tuple[bytes, bytes]:
        """Sends `data` as the whole input, and returns the whole stdout and stderr."""

        async def feed() -> None:
            await self.write(data)
            await self.end_input()

        feeding = asyncio.create_task(feed())
        pieces: dict[str, list[bytes]] = {"stdout": [], "stderr": []}
        async for piece in self:
            pieces[piece.stream].append(piece.data)
        await feeding
        return b"".join(pieces["stdout"]), b"".join(pieces["stderr"])

    async def close(self) -> None:
        self._call.cancel()
        self._receiving.cancel()
        await asyncio.wait([self._receiving])

    async def _send(self, frame: ClientFrame) -> None:
        # If the call has failed, reading says why.
        async with self._sending:
            with suppress(grpc.RpcError, asyncio.InvalidStateError):
                if not self._is_over:
                    # On a task of its own, since gRPC raises CancelledError if the call is closed.
                    writing = asyncio.ensure_future(self._call.write(frame))
                    await asyncio.wait([writing])
                    if not writing.cancelled():
                        writing.result()

    async def _next_frame(self) -> BotFrame | None:
        frame = await self._call.read()
        return frame if isinstance(frame, BotFrame) else None

    async def _finish_call(self) -> None:
        self._call.cancel()

    async def _receive(self) -> None:
        try:
            while frame := await self._next_frame():
                async with self._changed:
                    await self._changed.wait_for(lambda: len(self._pieces) < _PIECES_HELD)
                    self._take(frame)
                    self._changed.notify_all()
                if frame.HasField("end"):
                    await self._finish_call()
                    break
        except grpc.RpcError as failure:
            self._error = error = from_rpc_error(failure, self._server)
            if self._attempt and error.code in BREAKS:
                message = f"the relay to task {self._target.task_id} broke: {error}"
                self._error = SlotwiseError(grpc.StatusCode.UNAVAILABLE, message)
        finally:
            self._has_output_ended = self._is_over = True
            async with self._changed:
                self._changed.notify_all()

    def _take(self, frame: BotFrame) -> None:
        self._attempt = self._attempt or frame.started
        self._room_bytes += frame.input_taken
        self._has_output_ended |= frame.end_of_output
        if frame.HasField("output"):
            is_stderr, data = frame.output.stream == OutputChunk.STDERR, frame.output.data
            self._pieces.append(
                Output("stderr" if is_stderr else "stdout", data, self._attempt, self._target.rank)
            )
        if frame.end.HasField("exit_code"):
            self._exit_code = frame.end.exit_code
        if frame.end.error:
            self._error = SlotwiseError(grpc.StatusCode.ABORTED, frame.end.error)
