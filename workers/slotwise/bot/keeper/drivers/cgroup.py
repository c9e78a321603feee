"""A cgroup (v2) for one command, in which the kernel holds it to its memory cap."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

BOT_LEAF = "bot"
"""The cgroup of the bot and its keepers, since one with children may hold no process."""


class MemoryCgroup:
    def __init__(self, parent: str, limit_bytes: int) -> None:
        self._parent = parent
        self._limit_bytes = limit_bytes
        self._path = f"{parent}/task-{os.getpid()}-{os.urandom(4).hex()}"
        os.mkdir(self._path)

    @contextmanager
    def inherited(self) -> Iterator[None]:
        """Puts the keeper inside while it spawns a child. The cap is set after it has left."""
        _write(f"{self._path}/cgroup.procs", 0)
        try:
            yield
        finally:
            _write(f"{self._parent}/{BOT_LEAF}/cgroup.procs", 0)
        # Should one of these fail, watching the tree still enforces the cap.
        for name, value in (("oom.group", 1), ("swap.max", 0), ("max", self._limit_bytes)):
            with suppress(OSError):
                _write(f"{self._path}/memory.{name}", value)

    def close(self) -> bool:
        """Removes the cgroup, and returns whether the kernel killed a process at its cap."""
        killed = False
        with suppress(OSError):
            with open(f"{self._path}/memory.events") as file:
                # A kill for the whole host's sake also counts in `oom_kill`, but not in `oom`.
                killed = not {"oom 0\n", "oom_kill 0\n"} & set(file)
            os.rmdir(self._path)
        return killed


def _write(path: str, value: int) -> None:
    with open(path, "w") as file:
        file.write(str(value))
