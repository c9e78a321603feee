"""The descriptors that a relay is made of."""

import _socket
import fcntl
import os
import termios
from contextlib import suppress

from slotwise.bot.keeper.wire import STDIN, STDOUT
from slotwise.common.relays import CHUNK_BYTES


class Ends:
    """Descriptors that are open in the keeper only until both sides have their copies."""

    def __init__(self) -> None:
        self.for_process: dict[int, int] = {}
        self.for_bot: list[int] = []
        """The bot writes to the first and reads the rest. For a port, they are unused sockets."""

    def add_pipes(self, *streams: int) -> None:
        for stream in streams:
            reader, writer = os.pipe()
            self.for_process[stream] = reader if stream == STDIN else writer
            self.for_bot.append(writer if stream == STDIN else reader)
            # Larger reads make fewer frames. Only Linux has this, and it may refuse.
            with suppress(AttributeError, OSError):
                if stream in (STDIN, STDOUT):
                    fcntl.fcntl(reader, fcntl.F_SETPIPE_SZ, CHUNK_BYTES)

    def add_terminal(self, size: tuple[int, int]) -> None:
        controller, self.for_process[STDIN] = os.openpty()
        self.for_bot += [controller, controller]
        termios.tcsetwinsize(controller, size)
        # So that erasing takes back a whole character. Python has no name for IUTF8.
        modes = termios.tcgetattr(controller)
        modes[0] |= 0o40000
        termios.tcsetattr(controller, termios.TCSANOW, modes)

    def add_sockets(self) -> None:
        self.for_bot.append(_socket.socket(_socket.AF_INET).detach())
        with suppress(OSError):
            self.for_bot.append(_socket.socket(_socket.AF_INET6).detach())

    def close(self) -> None:
        for descriptor in {*self.for_process.values(), *self.for_bot}:
            os.close(descriptor)
