"""Connecting a port on this machine to one in a task."""

import queue
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

import grpc

from slotwise.client import Client, Relay, SlotwiseError, Task
from slotwise.common.relays import CHUNK_BYTES
from slotwise.terminal.interactive import CLIENT_CLOSED
from slotwise.terminal.output import say


class Forwarder:
    """The forwarder gives each connection to `listener` a relay of its own."""

    def __init__(
        self, client: Client, listener: socket.socket, task_id: str, port: int, rank: int
    ) -> None:
        self._client = client
        self._listener = listener
        self._task_id, self._port, self._rank = task_id, port, rank
        self._endings: queue.SimpleQueue[Task | Exception] = queue.SimpleQueue()

    def run(self) -> Task:
        """Returns the task once it has ended. Raises `SlotwiseError` if a relay breaks."""
        self._start(lambda: self._endings.put(self._client.wait(self._task_id)))
        self._start(self._accept_forever)
        if isinstance(ending := self._endings.get(), Exception):
            raise ending
        return ending

    def _start(self, work: Callable[..., None], *arguments: object) -> None:
        def report_failure() -> None:
            try:
                with suppress(*CLIENT_CLOSED):
                    work(*arguments)
            except Exception as error:
                self._endings.put(error)

        threading.Thread(target=report_failure, daemon=True).start()

    def _accept_forever(self) -> None:
        while True:
            self._start(self._serve, self._listener.accept()[0])

    def _serve(self, connection: socket.socket) -> None:
        try:
            # Programs drop their connections at will.
            with connection, suppress(OSError):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                with self._client.open_port(self._task_id, self._port, rank=self._rank) as relay:
                    self._start(_send_input, connection, relay)
                    for piece in relay:
                        connection.sendall(piece.data)
                    connection.shutdown(socket.SHUT_WR)
                    relay.wait()
        except SlotwiseError as error:
            # The task's server may not be up yet, or the task may be between two attempts.
            if error.code not in (grpc.StatusCode.ABORTED, grpc.StatusCode.FAILED_PRECONDITION):
                raise
            say(f"Task {self._task_id}: {error}")


def _send_input(connection: socket.socket, relay: Relay) -> None:
    try:
        while data := connection.recv(CHUNK_BYTES):
            relay.write(data)
    except OSError:
        relay.close()
    else:
        relay.end_input()
