"""Carries a virtual machine's connections to the farm over a serial port, as it has no network.

`tunnel.py SOCKET PORT=ADDRESS...` is the outer end, at which QEMU connects the port to SOCKET.
"""

import os
import socket
import struct
import sys
import tty
from contextlib import suppress
from itertools import count
from threading import Lock, Thread

_HEADER = struct.Struct("!HHH")
"""A connection's number, its port, and how many bytes follow. With none, it has closed."""


class Tunnel:
    def __init__(self, descriptor, addresses):
        self._reader, self._writer = open(descriptor, "rb"), open(os.dup(descriptor), "wb")  # noqa: SIM115
        self._addresses = addresses
        self._connections = {}
        self._numbers = count()
        self._writing = Lock()

    def accept(self, listener):
        while True:
            self._add(next(self._numbers), listener.getsockname()[1], listener.accept()[0])

    def deliver(self):
        while header := self._reader.read(_HEADER.size):
            number, port, size = _HEADER.unpack(header)
            if number not in self._connections:
                self._add(number, port, socket.create_connection((self._addresses[port], port)))
            with suppress(OSError):
                if size:
                    self._connections[number].sendall(self._reader.read(size))
                else:
                    self._connections[number].shutdown(socket.SHUT_RDWR)

    def _add(self, number, port, connection):
        self._connections[number] = connection
        Thread(target=self._send, args=(number, port), daemon=True).start()

    def _send(self, number, port):
        while True:
            data = b""
            with suppress(OSError):
                data = self._connections[number].recv(4096)
            with self._writing:
                self._writer.write(_HEADER.pack(number, port, len(data)) + data)
                self._writer.flush()
            if not data:
                return


def open_inner_end(device, ports):
    descriptor = os.open(device, os.O_RDWR | os.O_NOCTTY)
    tty.setraw(descriptor)
    tunnel = Tunnel(descriptor, {})
    Thread(target=tunnel.deliver, daemon=True).start()
    for port in ports:
        listener = socket.create_server(("127.0.0.1", port))
        Thread(target=tunnel.accept, args=(listener,), daemon=True).start()


if __name__ == "__main__":
    server = socket.create_server(sys.argv[1], family=socket.AF_UNIX)
    print("ready", flush=True)
    routes = {int(port): address for port, address in (one.split("=") for one in sys.argv[2:])}
    Tunnel(server.accept()[0].detach(), routes).deliver()
