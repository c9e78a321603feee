"""`python rights.py RIGHTS COMMAND...` runs a command with fewer rights than the tests have."""

import ctypes
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

ORDINARY, NO_NAMESPACES, DOCKER = "ordinary", "no-namespaces", "docker"

_CLONE_NEWNS, _CLONE_NEWUSER, _CLONE_NEWPID = 1 << 17, 1 << 28, 1 << 29
_PR_CAPBSET_DROP = 24
_DOCKER_CAPABILITIES = {0, 1, 3, 4, 5, 6, 7, 8, 10, 13, 18, 27, 29, 31}
_ORDINARY_ID = 4321
_MAY_MOUNT = "may-mount"


def with_rights(rights):
    """What to put before a command."""
    return [sys.executable, "-IS", __file__, rights]


@cache
def has_namespaces():
    """Whether an ordinary user may make namespaces here, and mount /proc in them."""
    probe = [*with_rights(_MAY_MOUNT), "true"]
    return subprocess.run(probe, capture_output=True).returncode == 0


def _become_ordinary(libc, more=0):
    """In a user namespace, root keeps its files, such as its Python, and loses its powers."""
    uid, gid = os.geteuid(), os.getegid()
    assert libc.unshare(_CLONE_NEWUSER | more) == 0
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{uid or _ORDINARY_ID} {uid} 1")
    Path("/proc/self/gid_map").write_text(f"{gid or _ORDINARY_ID} {gid} 1")


def _main(rights, *command):
    libc = ctypes.CDLL(None)
    if rights == DOCKER:
        for capability in set(range(64)) - _DOCKER_CAPABILITIES:
            libc.prctl(_PR_CAPBSET_DROP, ctypes.c_ulong(capability), 0, 0, 0)
    elif rights == _MAY_MOUNT:
        _become_ordinary(libc, _CLONE_NEWNS | _CLONE_NEWPID)
        if os.fork():
            sys.exit(bool(os.wait()[1]))
        assert libc.mount(b"proc", b"/proc", b"proc", ctypes.c_ulong(14), None) == 0
    elif rights == NO_NAMESPACES:
        _become_ordinary(libc)
        # This limit belongs to the namespace that was just made.
        Path("/proc/sys/user/max_user_namespaces").write_text("0")
    elif os.geteuid() == 0:
        _become_ordinary(libc)
    os.execvp(command[0], command)


if __name__ == "__main__":
    _main(*sys.argv[1:])
