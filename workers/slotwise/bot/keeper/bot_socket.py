"""A keeper's end of its socket."""

import _socket
import os
import select
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from slotwise.bot.keeper import wire
from slotwise.bot.keeper.files.custody import Custody
from slotwise.bot.keeper.relays.tether import Tether, receive
from slotwise.bot.keeper.wire import SOCKET_FD

_IDLE_SECONDS = 1.0


class BotGoneError(Exception):
    pass


class BotSocket:
    """The socket never blocks while a command runs, so a frozen bot can't delay a time limit."""

    def __init__(self, custody: Custody) -> None:
        self._custody = custody
        os.set_inheritable(SOCKET_FD, False)
        os.set_blocking(SOCKET_FD, False)
        self._socket = _socket.socket(fileno=SOCKET_FD)
        self._received = bytearray()
        self._tethers: deque[Tether] = deque()
        self.unsent = bytearray()

    def queue(self, message: wire.FromKeeper) -> None:
        self._custody.note(message)
        self.unsent += wire.frame(message)

    def send_some(self) -> None:
        try:
            del self.unsent[: os.write(SOCKET_FD, self.unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            raise BotGoneError from None

    def receive_some(self) -> None:
        try:
            data, descriptor = receive(self._socket, 2**16)
        except ConnectionError:
            data, descriptor = b"", None
        if descriptor is not None:
            self._tethers.append(Tether(descriptor))
        if not data:
            raise BotGoneError
        self._received += data

    def next_message(self) -> wire.Message | None:
        """Returns a message that has arrived, if there is one, after the custody has seen it."""
        if not self._received:
            return None
        if (message := wire.unframe(self._received)) is not None:
            self._custody.note(message)
        return message

    def take_tether(self) -> Tether | None:
        """Returns what came with the last message. A keeper with no descriptor free loses it."""
        return self._tethers.popleft() if self._tethers else None

    def read_last_messages(self) -> None:
        """Lets the custody see what the bot sent just before it went away."""
        with suppress(BotGoneError, BlockingIOError):
            while True:
                self.receive_some()
        while self.next_message() is not None:
            pass

    def wait_for_message(self, on_idle: Callable[[], None] = lambda: None) -> wire.Message:
        """Calls `on_idle` if none comes soon."""
        while self.unsent:
            self.send_some()
            if self.unsent:
                select.select([], [SOCKET_FD], [])
        while (message := self.next_message()) is None:
            if not select.select([SOCKET_FD], [], [], _IDLE_SECONDS)[0]:
                on_idle()
                select.select([SOCKET_FD], [], [])
            self.receive_some()
        return message
