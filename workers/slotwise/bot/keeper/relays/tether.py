"""A keeper's end of a tether: a socket to the bot that lasts as long as one relay."""

# `socket` would add to every keeper's start and size.
import _socket
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from slotwise.bot.keeper import wire

_DESCRIPTOR_BYTES = 4


class Tether:
    def __init__(self, descriptor: int) -> None:
        self._socket = _socket.socket(fileno=descriptor)
        self.descriptor = descriptor

    def send(self, message: wire.OverTether, descriptors: Sequence[int] = ()) -> None:
        """Messages are small and few, so this never waits. The bot may have hung up."""
        packed = b"".join(one.to_bytes(_DESCRIPTOR_BYTES, sys.byteorder) for one in descriptors)
        rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)] if packed else []
        with suppress(OSError):
            self._socket.sendmsg([wire.frame(message)], rights)

    def close(self) -> None:
        self._socket.close()


def receive(socket: _socket.socket, size_bytes: int) -> tuple[bytes, int | None]:
    """Reads from the bot's socket. Gives the data, and the descriptor that came with it."""
    data, rights, _, _ = socket.recvmsg(size_bytes, _socket.CMSG_SPACE(_DESCRIPTOR_BYTES))
    for _, _, packed in rights:
        if packed:
            descriptor = int.from_bytes(packed, sys.byteorder)
            os.set_inheritable(descriptor, False)
            return data, descriptor
    return data, None
