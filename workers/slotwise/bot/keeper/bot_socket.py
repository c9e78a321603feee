"""A keeper's end of its socket."""

import os
import select
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from slotwise.bot.keeper.files.custody import Custody
from slotwise.bot.keeper.wire import OUTPUT, SOCKET_FD, frame, unframe


class BotGoneError(Exception):
    pass


class BotSocket:
    """Never blocks while a command runs: a frozen bot must not suspend a time limit."""

    def __init__(self, custody: Custody) -> None:
        self._custody = custody
        os.set_inheritable(SOCKET_FD, False)
        os.set_blocking(SOCKET_FD, False)
        self._received = bytearray()
        self.unsent = bytearray()

    def queue(self, *message: Any) -> None:
        if message[0] == OUTPUT:
            self._custody.keep_output(*message[1:])
        self.unsent += frame(*message)

    def send_some(self) -> None:
        try:
            del self.unsent[: os.write(SOCKET_FD, self.unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            raise BotGoneError from None

    def receive_some(self) -> None:
        try:
            data = os.read(SOCKET_FD, 2**16)
        except ConnectionError:
            data = b""
        if not data:
            raise BotGoneError
        self._received += data

    def messages(self) -> Iterator[tuple[Any, ...]]:
        """All but those about custody, which are obeyed here."""
        return (one for one in unframe(self._received) if not self._custody.obey(*one))

    def hear_out(self) -> None:
        """Takes in what a bot that is gone said last."""
        with suppress(BotGoneError, BlockingIOError):
            while True:
                self.receive_some()
        for _ in self.messages():
            pass

    def wait_for_message(self) -> tuple[Any, ...]:
        while self.unsent:
            self.send_some()
            if self.unsent:
                select.select([], [SOCKET_FD], [])
        while not (message := next(self.messages(), None)):
            select.select([SOCKET_FD], [], [])
            self.receive_some()
        return message
