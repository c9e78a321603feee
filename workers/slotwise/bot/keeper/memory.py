"""How much memory a command's processes hold.

As in a cgroup, a shared page counts once, and a page that the kernel can drop and read again from
its file is no reason to kill anything. That leaves anonymous and shared memory.
"""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

_MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


class _Resident(NamedTuple):
    """One process's pages, with each shared one counted in full."""

    pid: int
    held_bytes: int
    file_bytes: int
    uid: int
    gid: int


class MemoryMeter:
    """Measures one command's processes again and again, and remembers their peak."""

    def __init__(self) -> None:
        self._sampled_peak_bytes = 0
        self._largest_process_bytes = 0
        self._most_file_bytes = 0

    @property
    def peak_bytes(self) -> int:
        # The kernel's peak for one process misses no spike, but includes its mapped files.
        return max(self._sampled_peak_bytes, self._largest_process_bytes - self._most_file_bytes)

    def note_exit(self, maxrss: int) -> None:
        self._largest_process_bytes = max(self._largest_process_bytes, maxrss * _MAXRSS_UNIT_BYTES)

    def exceeds(self, pids: Iterable[int], limit_bytes: float) -> bool:
        """Counting shared pages once is slow, so it is done only if it could change an answer."""
        processes = _residents(pids)
        total = sum(one.held_bytes for one in processes)
        if len(processes) > 1 and total > min(self._sampled_peak_bytes, limit_bytes):
            total = sum(map(_share_bytes, processes))
        self._sampled_peak_bytes = max(self._sampled_peak_bytes, total)
        self._most_file_bytes = max([self._most_file_bytes, *(one.file_bytes for one in processes)])
        return total > limit_bytes


def held_bytes(pids: Iterable[int]) -> int:
    return sum(map(_share_bytes, _residents(pids)))


def _residents(pids: Iterable[int]) -> list[_Resident]:
    return [one for one in map(_resident, pids) if one]


def _resident(pid: int) -> _Resident | None:
    """Returns None for a process that has ended."""
    try:
        status = _numbers(f"/proc/{pid}/status")
        held_kib, file_kib = status[b"RssAnon"] + status[b"RssShmem"], status[b"RssFile"]
    except (OSError, KeyError):
        return None
    return _Resident(pid, held_kib * 1024, file_kib * 1024, status[b"Uid"], status[b"Gid"])


def _share_bytes(process: _Resident) -> int:
    """Returns what the process holds, with each page divided among those that share it."""
    with suppress(OSError, KeyError):
        with _reading_as(process.uid, process.gid):
            rollup = _numbers(f"/proc/{process.pid}/smaps_rollup")
        if b"Pss_Anon" in rollup:
            return (rollup[b"Pss_Anon"] + rollup[b"Pss_Shmem"]) * 1024
        # Before Linux 5.3, the figure includes mapped files.
        return min(rollup[b"Pss"] * 1024, process.held_bytes)
    # It has ended, or it hides its pages, which must not be a way around a cap.
    again = _resident(process.pid)
    return again.held_bytes if again else 0


@contextmanager
def _reading_as(uid: int, gid: int) -> Iterator[None]:
    """Has root's thread open files as that user.

    In a container root lacks CAP_SYS_PTRACE, and so may look only at the pages of its own user.
    """
    if os.geteuid() != 0 or uid == 0:
        yield
        return
    import ctypes

    libc = ctypes.CDLL(None)
    own_gid, own_uid = libc.setfsgid(gid), libc.setfsuid(uid)
    try:
        yield
    finally:
        libc.setfsuid(own_uid)
        libc.setfsgid(own_gid)


def _numbers(path: str) -> dict[bytes, int]:
    """Reads the first number of each line like `RssAnon:  120 kB`."""
    with open(path, "rb") as file:
        lines = [line.split(None, 2) for line in file]
    return {one[0][:-1]: int(one[1]) for one in lines if len(one) > 1 and one[1].isdigit()}
