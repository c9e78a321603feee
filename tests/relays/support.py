"""Helpers for the tests of relays."""

import os
import select
import subprocess
import sys
import termios
import time
from contextlib import contextmanager

from slotwise.client import Task
from tests.support.farm import SLOTWISE, destroy
from tests.support.waiting import wait_until

_PATIENCE_SECONDS = 90
_ON_THE_TERMINAL = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"


@contextmanager
def running(client, spec):
    task_id = client.submit(spec)
    try:
        wait_until(lambda: client.get(task_id).state == Task.RUNNING)
        yield task_id
    finally:
        client.cancel(task_id, force=True)


def inside(client, task_id, script, data=b"", **options):
    """Runs a line of shell in the task, and returns its stdout, stderr and exit code."""
    with client.exec(task_id, ["sh", "-c", script], **options) as relay:
        return *relay.communicate(data), relay.wait()


class Screen:
    """`slotwise ARGUMENTS` on a real terminal, at which the test types."""

    def __init__(self, farm, *arguments, env=None):
        self._keyboard, self._terminal = os.openpty()
        self.resize(30, 100)
        self._modes = termios.tcgetattr(self._terminal)
        self._unread = b""
        self.process = subprocess.Popen(
            [sys.executable, "-Sc", _ON_THE_TERMINAL, *SLOTWISE, *map(str, arguments)],
            env=farm.env(TERM="xterm", **env or {}),
            cwd=farm.folder,
            stdin=self._terminal,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        destroy(self.process)
        os.close(self._keyboard)
        os.close(self._terminal)

    @property
    def is_restored(self):
        return termios.tcgetattr(self._terminal) == self._modes

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._keyboard, (rows, columns))

    def type(self, text):
        os.write(self._keyboard, text.encode())

    def expect(self, text):
        """Waits for the text, and forgets the screen up to it."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while text.encode() not in self._unread:
            assert time.monotonic() < deadline, f"no {text!r} in {self._unread!r}"
            if select.select([self._keyboard], [], [], 1)[0]:
                self._unread += os.read(self._keyboard, 2**16)
            else:
                assert self.process.poll() is None, f"it exited after {self._unread!r}"
        self._unread = self._unread.partition(text.encode())[2]

    def exit_code(self):
        return self.process.wait(_PATIENCE_SECONDS)
