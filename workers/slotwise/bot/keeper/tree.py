"""A keeper's descendants, which are one command's processes."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from slotwise.bot.keeper.marks import marked
from slotwise.bot.keeper.memory import MemoryMeter, held_bytes

PR_SET_DUMPABLE = 4
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38


def prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        import ctypes

        if ctypes.CDLL(None, use_errno=True).prctl(option, ctypes.c_ulong(value), 0, 0, 0):
            raise OSError(ctypes.get_errno(), "prctl failed")


class ProcessTree:
    def __init__(self, leader: int | None, mark: int, on_exit: Callable[[int, int], None]) -> None:
        """`on_exit` gets the id and the exit code of each child that ends."""
        self._leader = leader
        self._on_exit = on_exit
        self.awaits_processes = leader is None
        """With no first process, it is not gone merely because it is empty."""
        self._mark = mark
        self.exit_code: int | None = None
        """The exit code of the command's first process, once that has ended."""
        self.gone = False
        self.cpu_seconds = 0.0
        self.memory = MemoryMeter()

    def reap(self) -> None:
        try:
            while (child := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = child
                self.cpu_seconds += usage.ru_utime + usage.ru_stime
                self.memory.note_exit(usage.ru_maxrss)
                code = os.waitstatus_to_exitcode(status)
                code = code if code >= 0 else 128 - code
                self._on_exit(pid, code)
                if pid == self._leader and self.exit_code is None:
                    self.exit_code = code
        except ChildProcessError:
            has_group = sys.platform != "linux" and self._leader and _signal(-self._leader, 0)
            self.gone = not (has_group or self.awaits_processes)

    def signal(self, number: int) -> None:
        """Signals each process once. The group goes in one call, which no fork can outrun."""
        pids = self._pids()
        # With its leader reaped, the group's number could be anyone's once the group is empty.
        group = self._leader if self.exit_code is None or sys.platform != "linux" else None
        if group:
            _signal(-group, number)
        for pid in pids:
            with suppress(ProcessLookupError):
                if not group or os.getpgid(pid) != group:
                    _signal(pid, number)

    def signal_by_name(self, name: str, *, first_process_only: bool) -> None:
        """Does nothing if this system has no such signal."""
        base, _, offset = name.partition("+")
        if number := getattr(signal, f"SIG{base}", 0):
            number += int(offset or 0)
            if not first_process_only:
                self.signal(number)
            elif self._leader and self.exit_code is None:
                _signal(self._leader, number)

    def resume(self) -> None:
        """Continues children before their parents, so that no shell sees its job as stopped."""
        for pid in reversed(self._pids()):
            _signal(pid, signal.SIGCONT)
        self.signal(signal.SIGCONT)

    def measure(self) -> tuple[int, float]:
        """Returns the bytes of memory that it holds now, and its CPU seconds so far."""
        return held_bytes(self._pids()), self.cpu_seconds_so_far()

    def cpu_seconds_so_far(self) -> float:
        return self.cpu_seconds + sum(map(_cpu_ticks, self._pids())) / os.sysconf("SC_CLK_TCK")

    def names(self) -> list[str]:
        """Returns each process's program. Arguments are left out, as they may hold secrets."""
        names = (_read(f"/proc/{pid}/comm").rstrip(b"\n") for pid in self._pids())
        return [os.fsdecode(name) for name in names if name]

    def uses_more_memory_than(self, limit_bytes: float) -> bool:
        """Measures the tree, and notes its peak."""
        return self.memory.exceeds(self._pids(), limit_bytes)

    @property
    def peak_memory_bytes(self) -> int:
        return self.memory.peak_bytes

    def _pids(self) -> list[int]:
        return descendants(os.getpid(), self._mark)


def descendants(keeper: int, mark: int) -> list[int]:
    """Returns the processes of the keeper with that id and mark."""
    if not os.path.exists("/proc/thread-self/children"):
        return [pid for pid in marked([mark]) if pid != keeper]
    pids = _children(keeper)
    for pid in pids:
        pids.extend(_children(pid))
    return pids


def _signal(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _read(path: str) -> bytes:
    """Reads a file in /proc, which counts as empty if its process has gone."""
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _cpu_ticks(pid: int) -> int:
    """Returns the user and system time of a process, and of the children that it has waited for."""
    return sum(map(int, _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[11:15]))


def _children(pid: int) -> list[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    lists = (_read(f"/proc/{pid}/task/{thread}/children") for thread in threads)
    return [int(child) for children in lists for child in children.split()]
