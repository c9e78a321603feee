"""The folders that a bot keeps between one user's tasks.

A cache is moved into a scratch directory for an attempt, and out again afterwards. So one attempt
has it at a time, and it needs no mount in a sandbox or a container.
"""

import asyncio
import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from slotwise.bot.keeper import wire
from slotwise.bot.keeper.files.removal import remove_tree
from slotwise.common.errors import InputError, quoted
from slotwise.common.files import descend, relative_path
from slotwise.common.scratch import CACHE_PROPERTY, cache_label
from slotwise.remoteworkers.worker_pb2 import Worker
from slotwise.v1.task_pb2 import Task

MAX_KEPT = 500
_DROPPED = "dropped-"


@dataclass(slots=True)
class CacheLoan:
    """The caches of one attempt."""

    paths: dict[str, str]
    """For each cache's folder in the bot's keeping, its path in the scratch directory."""
    warm: set[str] = field(default_factory=set)
    """Those that the bot had, and that were moved in. The others start empty."""
    notices: list[str] = field(default_factory=list)


def loan_for(task: Task, account: wire.User) -> CacheLoan:
    # What one account wrote is of no use once the submitter's tasks run as another.
    owner = hashlib.sha256(repr(account).encode()).hexdigest()[:8]
    return CacheLoan(
        {f"{cache_label(task.user, name)}.{owner}": path for name, path in task.caches.items()}
    )


class TaskCaches:
    def __init__(self, folder: Path, is_short_of_space: Callable[[], bool]) -> None:
        folder.mkdir(0o700, exist_ok=True)
        self._folder = folder
        self._is_short_of_space = is_short_of_space
        found = [path.name for path in sorted(folder.iterdir(), key=lambda p: p.lstat().st_mtime)]
        self._dropped = [name for name in found if name.startswith(_DROPPED)]
        self._kept = [name for name in found if name not in self._dropped]
        """Those that no attempt has, from the least recently used on."""
        self._lent: list[str] = []
        self._worker: Worker | None = None

    def advertise_in(self, worker: Worker) -> None:
        """Has the bot's description name its caches, now and whenever they change."""
        self._worker = worker
        properties = worker.devices[0].properties
        others = [(one.key, one.value) for one in properties if one.key != CACHE_PROPERTY]
        # Naming the lent ones too spares the scheduler two changes of the host for each task.
        labels = sorted({name.partition(".")[0] for name in (*self._kept, *self._lent)})
        del properties[:]
        for key, value in (*others, *((CACHE_PROPERTY, label) for label in labels)):
            properties.add(key=key, value=value)

    def lend(self, loan: CacheLoan, folder: str) -> None:
        """Moves the caches over their empty folders, in a directory that no task can enter yet."""
        for name, path in loan.paths.items():
            if name in self._kept:
                self._kept.remove(name)
                try:
                    os.rename(self._folder / name, f"{folder}/{relative_path(path)}")
                except OSError:
                    self._drop(name)
                else:
                    self._lent.append(name)
                    loan.warm.add(name)
            elif name in self._lent:
                loan.notices.append(f"another task had the cache, so {quoted(path)} started empty")

    async def take_back(self, loan: CacheLoan, scratch_dir: str) -> None:
        """Keeps what the attempt left. One that started empty never replaces another."""
        for name, path in loan.paths.items():
            if name in loan.warm:
                self._lent.remove(name)
            elif name in self._kept:
                continue
            try:
                self._move_out(scratch_dir, path, name)
            except (OSError, InputError):
                loan.notices.append(f"the cache {quoted(path)} was not kept: it is not a folder")
        if loan.paths:
            await self.trim(for_space=False)

    async def trim(self, *, for_space: bool = True) -> None:
        """Removes the oldest while there are too many, or while the disk is short of space."""
        while True:
            if self._dropped:
                await asyncio.to_thread(remove_tree, str(self._folder / self._dropped.pop()))
            elif self._kept[MAX_KEPT:] or (self._kept and for_space and self._is_short_of_space()):
                self._drop(self._kept.pop(0))
            else:
                break
        if self._worker:
            self.advertise_in(self._worker)

    def _move_out(self, scratch_dir: str, path: str, name: str) -> None:
        """Follows no link, as the task or another of its user's may have put one on the way."""
        *parents, last = relative_path(path).split("/")
        top, own = os.path.split(scratch_dir)
        arrival = self._folder / _dropped_name()
        with descend(Path(top), [own, *parents], make=False) as parent:
            os.rename(last, arrival, src_dir_fd=parent)
        if arrival.is_symlink() or not arrival.is_dir():
            arrival.unlink()
            raise NotADirectoryError
        if name in self._kept:
            self._kept.remove(name)
            self._drop(name)
        os.utime(arrival)
        arrival.rename(self._folder / name)
        self._kept.append(name)

    def _drop(self, name: str) -> None:
        """Frees the name at once. `trim` does the slow part."""
        with suppress(OSError):
            os.rename(self._folder / name, self._folder / (dropped := _dropped_name()))
            self._dropped.append(dropped)


def _dropped_name() -> str:
    return _DROPPED + os.urandom(8).hex()
