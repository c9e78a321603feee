"""Two network namespaces that stand for two machines, with a wire between them and no way out."""

import os
import secrets
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import pytest

from tests.support.shell import find_tool

ADDRESSES = ("192.0.2.1", "192.0.2.2")


def ip(line):
    return subprocess.check_output([find_tool("ip"), *line.split()], text=True)


def remove_namespace(name):
    for pid in ip(f"netns pids {name}").split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    ip(f"netns delete {name}")


@contextmanager
def two_machines():
    """What to put before a command to run it on the server, and on the second machine."""
    names = [f"slotwise-test-{secrets.token_hex(4)}" for _ in range(2)]
    with ExitStack() as cleanup:
        for name in names:
            if subprocess.run([find_tool("ip"), "netns", "add", name]).returncode:
                pytest.skip("needs the right to make network namespaces")
            cleanup.callback(remove_namespace, name)
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield [[find_tool("ip"), "netns", "exec", name] for name in names]
