"""Real `slotwise` processes that skip their imports, which are most of the cost of starting one.

Each role has a fork server of its own, so that it holds no other role's modules.
"""

import atexit
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache
from multiprocessing import Pipe
from pathlib import Path

_DATABASE = ("psycopg", "sqlalchemy.dialects.postgresql.psycopg")
_ROLE_MODULES = {
    ("serve", "api"): ("slotwise.api.main", "slotwise.web.server", *_DATABASE),
    ("serve", "backend"): ("slotwise.backend.main", *_DATABASE),
    ("worker",): ("slotwise.dispatch.main", *_DATABASE),
    ("bot",): ("slotwise.bot.main",),
}
_CLIENT_MODULES = (
    "slotwise.client.blocking",
    "slotwise.terminal.connect",
    "grpc",
    "psutil",
    "rich.console",
    "rich.table",
)

_READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ", "LD_", "DYLD_", "GRPC_")
_SERVER_ENVIRONMENT = dict(os.environ)
_starting = threading.Lock()


def can_fork(command, env):
    """Whether a fork would be the same as running the command."""

    def read_at_start(variables):
        # Running `slotwise` in the tests' own process sets this one to what a fork has anyway.
        variables = {"GRPC_VERBOSITY": "NONE"} | dict(variables)
        return {name: text for name, text in variables.items() if name.startswith(_READ_AT_START)}

    return (
        sys.platform == "linux"
        and command[:3] == [sys.executable, "-Pm", "slotwise.cli"]
        and read_at_start(env) == read_at_start(_SERVER_ENVIRONMENT)
    )


@cache
def _server(modules):
    requests, theirs = socket.socketpair()
    program = Path(__file__).with_name("fork_server.py")
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", program, str(theirs.fileno()), "slotwise.cli.main", *modules],
            env=_SERVER_ENVIRONMENT,
            cwd="/",
            # Python sets up its streams for what they are at first, and pipes assume the least.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    atexit.register(process.wait)
    atexit.register(requests.close)
    return requests, process


def _server_for(arguments):
    roles = _ROLE_MODULES.items()
    fitting = (modules for words, modules in roles if tuple(arguments[: len(words)]) == words)
    with _starting:
        return _server(next(fitting, _CLIENT_MODULES))


class Fork:
    """The part of `subprocess.Popen` that tests use. The process leads a session of its own."""

    def __init__(self, command, *, env, cwd, streams):
        self.args = command
        self.returncode = None
        self._reading = threading.Lock()
        self._connection, theirs = Pipe()
        requests, server = _server_for(command[3:])
        try:
            with theirs:
                descriptors = [one.fileno() for one in (theirs, *streams)]
                socket.send_fds(requests, [b"!"], descriptors)
            env = {name: os.fspath(value) for name, value in env.items()}
            self._connection.send((command[3:], env, os.path.abspath(cwd or ".")))
            self.pid = self._connection.recv()
        except (EOFError, OSError):
            raise AssertionError(server.communicate(timeout=10)[1].decode()) from None
        # A process that fails before it reports its id has only an exit code to send.
        assert self.pid > 1, f"could not start {command} in {cwd}"

    def poll(self):
        with self._reading:
            if self.returncode is None and self._connection.poll():
                self.returncode = self._connection.recv()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll() is None:
            self._connection.poll(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


def run_fork(command, *, env, text, timeout, cwd=None, input=None):
    """As `subprocess.run` with `capture_output`."""
    kind = "t" if text else "b"
    with ExitStack() as cleanup:

        def pipe():
            ends = zip(os.pipe(), "rw", strict=True)
            return [cleanup.enter_context(open(end, mode + kind)) for end, mode in ends]

        (stdin, feed), (out, stdout), (err, stderr) = pipe(), pipe(), pipe()
        if input is None:
            stdin.close()
            stdin = cleanup.enter_context(open(os.devnull))
        with stdin, stdout, stderr:
            process = Fork(command, env=env, cwd=cwd, streams=(stdin, stdout, stderr))
        threads = cleanup.enter_context(ThreadPoolExecutor(3))
        cleanup.callback(process.send_signal, signal.SIGKILL)
        if input is not None:
            threads.submit(_write_and_close, feed, input)
        outputs = [threads.submit(stream.read) for stream in (out, err)]
        code = process.wait(timeout)
        return subprocess.CompletedProcess(command, code, *(one.result() for one in outputs))


def _write_and_close(stream, content):
    with suppress(BrokenPipeError), stream:
        stream.write(content)
