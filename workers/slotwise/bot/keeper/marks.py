"""A number on every process that a keeper starts, for finding them if the keeper is killed.

It is the soft limit on file locks, which Linux stopped enforcing in 2.4.25. Unlike an environment
variable, a session or a parent, it is inherited by every descendant, and no program resets it.
"""

import os
import resource
import sys
from collections.abc import Container
from contextlib import suppress

_RLIMIT_LOCKS = 10


def set_mark(mark: int) -> None:
    if sys.platform == "linux":
        # Under a finite hard limit there is no mark, and only the keeper cleans up.
        with suppress(ValueError):
            resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.getrlimit(_RLIMIT_LOCKS)[1]))


def marked(marks: Container[int]) -> list[int]:
    """Returns the live processes with these marks, other than the caller. It reads all of /proc."""
    if sys.platform != "linux":
        return []
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
    return [pid for pid in pids if pid != os.getpid() and _has_mark(pid, marks)]


def signal_marked(marks: Container[int], number: int) -> int:
    """Signals the processes with these marks, and returns how many there were."""
    count = 0
    for pid in marked(marks):
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
            count += 1
    return count


def _has_mark(pid: int, marks: Container[int]) -> bool:
    try:
        with open(f"/proc/{pid}/limits", "rb") as file:
            soft = file.read().partition(b"Max file locks")[2].split(None, 1)
        if not (soft and soft[0].isdigit() and int(soft[0]) in marks):
            return False
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return False
    # A process whose first thread has ended looks like a zombie, but has more threads.
    return bool(fields) and (fields[0] != b"Z" or fields[17] != b"1")
