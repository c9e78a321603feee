"""A real S3 server, MinIO, in a network namespace of its own, from which it can reach nothing.

This file is also the program that runs in the namespace. It is handed a listening socket from
outside, passes each connection on to the server, and obeys the commands on its standard input.
"""

import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

BUCKET = "farm"
KEY_ID, SECRET_KEY = "test-key-id", "test-secret-key"

_INSIDE = ("127.0.0.1", 9000)
_SET_INTERFACE_FLAGS, _INTERFACE_UP = 0x8914, 1


class S3Server:
    def __init__(self, program, folder, disk_size):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
            inside = [__file__, program, folder, listener.fileno(), disk_size]
            self._process = subprocess.Popen(
                ["unshare", "-Urnm", sys.executable, "-I", *map(str, inside)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                pass_fds=[listener.fileno()],
            )

    def settings(self, prefix):
        """The variables that make a farm use it."""
        return {
            "SLOTWISE_STORE_URL": f"s3://{BUCKET}/{prefix}",
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_REGION": "us-east-1",
        }

    def do(self, command):
        """`start`, `kill`, `freeze` or `thaw` it; or `fill` or `free` a disk that has a size."""
        print(command, file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "done\n", f"the S3 server did not {command}"

    def close(self):
        self._process.communicate()


@contextmanager
def running_s3(program, disk_size=""):
    """With a `disk_size`, such as `200m`, its data is on a small disk of its own."""
    with (
        tempfile.TemporaryDirectory(prefix="slotwise-s3-") as folder,
        closing(S3Server(program, folder, disk_size)) as server,
    ):
        server.do("start")
        yield server


def _copy(source, target):
    with suppress(OSError):
        while data := source.recv(2**20):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


def _carry(outer):
    with outer, suppress(OSError), socket.create_connection(_INSIDE) as inner:
        for end in (outer, inner):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        replies = threading.Thread(target=_copy, args=(inner, outer), daemon=True)
        replies.start()
        _copy(outer, inner)
        replies.join()


def _accept(listener):
    while True:
        threading.Thread(target=_carry, args=(listener.accept()[0],), daemon=True).start()


def _is_ready():
    with suppress(OSError), closing(HTTPConnection(*_INSIDE)) as connection:
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    return False


def _start(program, folder):
    env = {
        "HOME": str(folder),
        "PATH": os.environ["PATH"],
        "MINIO_ROOT_USER": KEY_ID,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_BROWSER": "off",
    }
    command = [program, "server", "--quiet", "--address", "{}:{}".format(*_INSIDE), folder / "data"]
    server = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=sys.stderr)
    while not _is_ready():
        assert server.poll() is None, "the S3 server exited"
        time.sleep(0.05)
    return server


def start_loopback():
    """In a new network namespace it is down."""
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _INTERFACE_UP))


def _serve(program, folder, descriptor, disk_size):
    start_loopback()
    if disk_size:
        subprocess.run(["mount", "-t", "tmpfs", f"-osize={disk_size}", "none", folder], check=True)
    (folder / "data" / BUCKET).mkdir(parents=True)
    threading.Thread(target=_accept, args=(socket.socket(fileno=descriptor),), daemon=True).start()
    server = None
    try:
        for command in map(str.strip, sys.stdin):
            if command == "start":
                server = _start(program, folder)
            elif command == "kill":
                server.kill()
                server.wait()
            elif command in ("freeze", "thaw"):
                server.send_signal(signal.SIGSTOP if command == "freeze" else signal.SIGCONT)
            elif command == "fill" and disk_size:
                with suppress(OSError), (folder / "filler").open("wb", buffering=0) as filler:
                    while filler.write(bytes(2**20)):
                        pass
            elif command == "free":
                (folder / "filler").unlink()
            print("done", flush=True)
    finally:
        if server:
            server.kill()
            server.wait()


if __name__ == "__main__":
    _serve(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
