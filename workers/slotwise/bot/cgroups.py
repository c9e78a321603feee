"""The bot's own cgroups: the limits it is under, the room left in them, and making more (v2)."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from slotwise.bot.keeper.drivers.cgroup import BOT_LEAF

_PROC = Path("/proc/self")
_UNIFIED = ""
"""Version 2 has one hierarchy, which is listed without the name of a controller."""
_NO_LIMIT_BYTES = 2**60
"""Version 1 has no word for "unlimited", and gives a number above this."""


@dataclass(frozen=True, slots=True)
class MemoryLimit:
    """A cgroup that limits the memory of the bot and its commands together."""

    folder: Path
    limit_bytes: int
    is_unified: bool

    def room_bytes(self, free_swap_bytes: int) -> float:
        """Returns how much more can be used before the kernel kills."""
        lines = (self.folder / "memory.stat").read_text().splitlines()
        stat = {name: int(value) for name, value in map(str.split, lines)}
        if self.is_unified:
            cached = sum(stat[name] for name in ("active_file", "inactive_file"))
            used = (
                int((self.folder / "memory.current").read_text())
                - cached
                - stat.get("slab_reclaimable", 0)
            )
            swap_room = self._number("memory.swap.max") - self._number("memory.swap.current", 0)
        else:
            used = stat["total_rss"] + stat.get("total_shmem", 0)
            with_swap = self._number("memory.memsw.limit_in_bytes")
            swap_room = with_swap - self.limit_bytes - stat.get("total_swap", 0)
        return self.limit_bytes - used + min(swap_room, free_swap_bytes)

    @property
    def kills_all(self) -> bool:
        """Whether the kernel would kill every process in it at once, as Kubernetes has it do."""
        return self._number("memory.oom.group") == 1

    def _number(self, name: str, default: float = float("inf")) -> float:
        with suppress(OSError, ValueError):
            return int((self.folder / name).read_text())
        return default


def _own_cgroups(controller: str) -> list[Path]:
    """Returns the bot's cgroup in that hierarchy, and then those above it that it can see."""
    try:
        memberships = [one.split(":", 2) for one in (_PROC / "cgroup").read_text().splitlines()]
        mounts = [one.split() for one in (_PROC / "mountinfo").read_text().splitlines()]
    except OSError:
        return []
    owns = [Path(path) for _, names, path in memberships if controller in names.split(",")]
    for _, _, _, root, mount_point, *_, kind, _, options in mounts:
        has_controller = kind == "cgroup" and controller in options.split(",")
        is_hierarchy = kind == "cgroup2" if controller == _UNIFIED else has_controller
        # In a container, what is mounted is often the container's own part of the hierarchy.
        if is_hierarchy and owns and owns[0].is_relative_to(root):
            below = owns[0].relative_to(root)
            return [mount_point / one for one in (below, *below.parents)]
    return []


def memory_limits() -> list[MemoryLimit]:
    limits = []
    for controller, name in ((_UNIFIED, "memory.max"), ("memory", "memory.limit_in_bytes")):
        for folder in _own_cgroups(controller):
            # Where there is no limit, the file is missing or says `max`.
            with suppress(OSError, ValueError):
                if (limit_bytes := int((folder / name).read_text())) < _NO_LIMIT_BYTES:
                    limits.append(MemoryLimit(folder, limit_bytes, controller == _UNIFIED))
    return limits


def own_limits() -> tuple[float, float]:
    """Returns the cores and the bytes of memory that a container or a service manager allows."""
    cores = float("inf")
    for controller, names in (
        (_UNIFIED, ["cpu.max"]),
        ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]),
    ):
        for folder in _own_cgroups(controller):
            with suppress(OSError, ValueError):
                text = " ".join((folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    cores = min(cores, quota / period)
    return cores, min((one.limit_bytes for one in memory_limits()), default=float("inf"))


def claim_cgroup() -> str | None:
    """Returns a parent for commands' cgroups, if the bot is alone in one that it may write."""
    own = next(iter(_own_cgroups(_UNIFIED)), None)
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
