"""The bot's own cgroup (v2): the limits it is under, and whether it may make more."""

import os
from contextlib import suppress
from pathlib import Path

from slotwise.bot.keeper.drivers.cgroup import BOT_LEAF

_ROOT = Path("/sys/fs/cgroup")


def _own_cgroup() -> Path | None:
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::/") and (_ROOT / "cgroup.controllers").exists():
                return _ROOT / line.removeprefix("0::/")
    return None


def own_limits() -> tuple[float, float]:
    """Returns the cores and the bytes of memory that a container or a service manager allows."""
    cores = memory_bytes = float("inf")
    own = _own_cgroup()
    for folder in (own, *own.parents) if own else ():
        # Where there is no limit, the file is missing or says `max`.
        with suppress(OSError, ValueError):
            quota, period = map(int, (folder / "cpu.max").read_text().split())
            cores = min(cores, quota / period)
        with suppress(OSError, ValueError):
            memory_bytes = min(memory_bytes, int((folder / "memory.max").read_text()))
    return cores, memory_bytes


def claim_cgroup() -> str | None:
    """Returns a parent for commands' cgroups, if the bot is alone in one that it may write."""
    own = _own_cgroup()
    try:
        if not own or "memory" not in (own / "cgroup.controllers").read_text().split():
            return None
        if (own / "cgroup.procs").read_text().split() != [str(os.getpid())]:
            return None
        (own / BOT_LEAF).mkdir(exist_ok=True)
        (own / BOT_LEAF / "cgroup.procs").write_text("0")
        (own / "cgroup.subtree_control").write_text("+memory")
    except OSError:
        return None
    return str(own)
