"""Carrying bytes between a link and the descriptors that a keeper handed over."""

import asyncio
import math
import os
import socket
import termios
from contextlib import suppress
from functools import partial

from slotwise.bot.keeper import wire
from slotwise.bot.relays.descriptor import Descriptor
from slotwise.bot.relays.link import Link
from slotwise.bot.relays.tether import Tether
from slotwise.v1.relays_pb2 import BotFrame, WindowSize
from slotwise.v1.task_pb2 import OutputChunk

ATTEMPT_ENDED = "the attempt has ended"

_LOOPBACK = ("127.0.0.1", "::1")
_MAX_WINDOW_SIDE = 2**16 - 1
_MAX_TERMINAL_BYTES = 2**20
"""More than a terminal holds. Past it, output comes from a process that was left behind."""
# The first may only end a line that was begun.
_END_OF_TERMINAL_INPUT = b"\x04\x04"


def rows_and_columns(size: WindowSize) -> tuple[int, int]:
    return min(size.rows or 24, _MAX_WINDOW_SIDE), min(size.columns or 80, _MAX_WINDOW_SIDE)


async def carry_process(link: Link, tether: Tether, *, has_terminal: bool) -> BotFrame.End:
    """Returns once the process has exited and its output is sent, or if it has none, its input."""
    stdin, *outputs = tether.descriptors

    async def feed() -> None:
        await link.deliver_input(stdin.write)
        if has_terminal:
            with suppress(OSError):
                await stdin.write(_END_OF_TERMINAL_INPUT)
        else:
            stdin.close()
        if not outputs:
            exiting.cancel()

    if has_terminal:
        link.on_resize = partial(_resize, stdin)
    async with asyncio.TaskGroup() as group:
        exiting, feeding = group.create_task(tether.receive()), group.create_task(feed())
        for output, stream in zip(outputs, (OutputChunk.STDOUT, OutputChunk.STDERR), strict=False):
            group.create_task(_send_output(link, output, stream))
        await asyncio.wait([exiting])
        feeding.cancel()
        if has_terminal:
            outputs[0].stop_waiting(_MAX_TERMINAL_BYTES)
    if exiting.cancelled():
        return BotFrame.End()
    if isinstance(exited := exiting.result(), wire.ProcessExited):
        return BotFrame.End(exit_code=exited.exit_code)
    return BotFrame.End(error=ATTEMPT_ENDED)


async def connect(tether: Tether, port: int) -> socket.socket:
    """Connects one of the keeper's sockets. Raises the first one's `OSError` if none can be."""
    errors = []
    for descriptor, address in zip(tether.descriptors, _LOOPBACK, strict=False):
        connection = socket.socket(fileno=os.dup(descriptor.number))
        connection.setblocking(False)
        try:
            await asyncio.get_running_loop().sock_connect(connection, (address, port))
        except OSError as error:
            connection.close()
            errors.append(error)
        else:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return connection
    raise errors[0]


async def carry_port(link: Link, tether: Tether, connection: socket.socket) -> BotFrame.End:
    """Returns once both sides have finished, or the attempt has."""
    incoming, outgoing = Descriptor(os.dup(connection.fileno())), Descriptor(connection.fileno())
    tether.descriptors.append(incoming)

    async def feed() -> None:
        await link.deliver_input(outgoing.write)
        with suppress(OSError):
            connection.shutdown(socket.SHUT_WR)

    async def end_with_attempt() -> None:
        await tether.receive()
        feeding.cancel()
        incoming.stop_waiting(math.inf)

    async with asyncio.TaskGroup() as group:
        feeding, watching = group.create_task(feed()), group.create_task(end_with_attempt())
        await _send_output(link, incoming, OutputChunk.STDOUT)
        await link.send(BotFrame(end_of_output=True))
        await asyncio.wait([feeding])
        watching.cancel()
    return BotFrame.End()


async def _send_output(
    link: Link, source: Descriptor, stream: OutputChunk.Stream.ValueType
) -> None:
    while data := await source.read():
        await link.send(BotFrame(output=OutputChunk(stream=stream, data=data)))


def _resize(terminal: Descriptor, size: WindowSize) -> None:
    if not terminal.is_closed:
        with suppress(termios.error):
            termios.tcsetwinsize(terminal.number, rows_and_columns(size))
