"""The bot's end of one keeper's socket."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Iterable
from typing import Any

import psutil

from slotwise.bot.keeper import wire
from slotwise.bot.output import OutputQueue

_MAX_SUSPENSIONS_IN_A_ROW = 6


class KeeperDiedError(Exception):
    """A keeper is gone. The message is worded for the attempt that it was running."""


class KeeperHandle(asyncio.Protocol):
    def __init__(self, pid: int, mark: int, sandbox: wire.Sandbox) -> None:
        self.pid = pid
        self.mark = mark
        self.sandbox = sandbox
        self.alive = True
        self.is_reusable = True
        self.tmp_dir = ""
        """Its last command's temporary folder, which it may be keeping for the next."""
        self._fate = "was killed"
        self._suspensions = 0
        self._may_pause = True
        self._transport: asyncio.Transport
        self._received = bytearray()
        self._held = b""
        self._reply: asyncio.Future[Any] | None = None
        self._use: asyncio.Future[wire.CommandUse] | None = None
        self._running: tuple[OutputQueue, str] | None = None

    @property
    def has_unsent(self) -> bool:
        return self.alive and self._transport.get_write_buffer_size() > 0

    async def run(
        self,
        request: wire.RunCommand,
        output: OutputQueue,
        then: Iterable[wire.ControlMessage] = (),
    ) -> wire.CommandEnded:
        """Has a command run to its end. The keeper obeys `then` as soon as it has started."""
        self._running = output, request.scratch_dir
        self._may_pause = True
        try:
            reply = self.ask(request)
            for message in then:
                self.tell(message)
            ended: wire.CommandEnded = await reply
            self.is_reusable = not ended.left_in_memory
            return ended
        finally:
            self._running = output.on_room = None
            self._resume()

    def ask(self, message: wire.FromBot) -> asyncio.Future[Any]:
        """Sends a message that has an answer. Raises `KeeperDiedError` if none can come."""
        if not self.alive:
            raise self._death()
        self._reply = asyncio.get_running_loop().create_future()
        self.tell(message)
        return self._reply

    def tell(self, message: wire.FromBot) -> None:
        self.tell_later(message)
        self.flush()

    def tell_later(self, message: wire.FromBot) -> None:
        """Holds the message until the next, or until `flush`, so that the keeper wakes once."""
        self._held += wire.frame(message)

    def flush(self) -> None:
        if self._held and self.alive:
            self._transport.write(self._held)
        self._held = b""

    def offer(self, tether: socket.socket, request: wire.WithTether) -> bool:
        """Sends the request with the tether, and closes that. Returns False if it must wait."""
        self.flush()
        # A descriptor can't go through the transport, nor ahead of what that still holds.
        if not self.alive or self.has_unsent:
            return False
        data, number = wire.frame(request), self._transport.get_extra_info("socket").fileno()
        with socket.socket(fileno=os.dup(number)) as same:
            try:
                sent_bytes = socket.send_fds(same, [data], [tether.fileno()])
            except BlockingIOError:
                return False
        self._transport.write(data[sent_bytes:])
        tether.close()
        return True

    def measure(self) -> asyncio.Future[wire.CommandUse]:
        """Asks what the command uses. No answer comes if it has just ended."""
        self._use = asyncio.get_running_loop().create_future()
        self.tell(wire.MeasureCommand())
        return self._use

    def close(self) -> None:
        self.flush()
        self.alive = False
        self._transport.abort()

    def wake_if_suspended(self) -> None:
        """Continues a keeper that got SIGSTOP, since it enforces no limit while it is stopped."""
        if not (self.alive and _is_suspended(self.pid)):
            self._suspensions = 0
        elif self._suspensions < _MAX_SUSPENSIONS_IN_A_ROW:
            self._suspensions += 1
            os.kill(self.pid, signal.SIGCONT)
        else:
            self._fate = "was suspended again and again, so the bot ended both"
            self.close()

    def read_on_if_command_is_gone(self) -> None:
        """Ends a pause in reading, because the news of the command's end is behind its output.

        What is left of that output is no more than the pipes and the keeper hold.
        """
        is_paused = self.alive and not self._transport.is_reading()
        # A keeper in a sandbox is itself a child of the process that the bot started.
        own = 1 if self.sandbox else 0
        if is_paused and len(psutil.Process(self.pid).children(recursive=True)) <= own:
            self._may_pause = False
            self._resume()

    def _death(self) -> KeeperDiedError:
        return KeeperDiedError(f"the process that watched the command {self._fate}")

    def _resume(self) -> None:
        if self.alive and not self._transport.is_reading():
            self._transport.resume_reading()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._received += data
        while (message := wire.unframe(self._received)) is not None:
            if isinstance(message, wire.CommandUse):
                if self._use and not self._use.done():
                    self._use.set_result(message)
            elif not isinstance(message, (wire.OutputWritten, wire.InScratch)):
                if self._reply and not self._reply.done():
                    self._reply.set_result(message)
            elif self._running:
                output, scratch_dir = self._running
                if isinstance(message, wire.InScratch):
                    output.announce_scratch_dir(scratch_dir)
                elif not output.write(message.stream, message.data) and self._may_pause:
                    self._transport.pause_reading()
                    output.on_room = self._resume

    def connection_lost(self, exc: Exception | None) -> None:
        self.alive = False
        if self._reply and not self._reply.done():
            self._reply.set_exception(self._death())


def _is_suspended(child: int) -> bool:
    if sys.platform != "linux":
        return False
    try:
        return os.waitid(os.P_PID, child, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:
        return False
