"""The bot's folder: the lock on its name, its outbox and its scratch directories."""

import asyncio
import fcntl
import hashlib
import os
import shutil
import stat
import tempfile
import time
from collections import deque
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

import platformdirs

from slotwise.bot.files.outbox import FOLDER_NAME, Outbox
from slotwise.bot.keeper.files.removal import remove_tree
from slotwise.bot.settings import BotSettings
from slotwise.common.errors import InputError, quoted

KEEP_SCRATCH_SECONDS = 3 * 86400
_MIN_FREE_SHARE = 0.1
_MIN_FREE_BYTES = 5 * 2**30
_SWEEP_SECONDS = 60
_LOCK_WAIT_SECONDS = 3
_MARK_BITS = 24


def _path_for(settings: BotSettings) -> Path:
    if settings.work_dir:
        return settings.work_dir.absolute() / f"{settings.name}.{settings.pool}"
    # Root's home is closed to the users that tasks run as.
    as_root = os.geteuid() == 0
    base = (
        Path("/var/lib/slotwise-bot") if as_root else platformdirs.user_state_path("slotwise-bot")
    )
    farm = hashlib.sha256(settings.server.encode()).hexdigest()[:8]
    return base / f"{settings.name}.{settings.pool}.{farm}"


class WorkDir:
    def __init__(self, settings: BotSettings) -> None:
        self.path = _path_for(settings)
        self._name = settings.name
        self._scratch = self.path / "scratch"
        self._kept: deque[tuple[float, str]] = deque()
        for folder in (self.path.parent, self.path, self._scratch):
            if not folder.exists():
                folder.mkdir(parents=True, exist_ok=True)
                folder.chmod(0o711)
        for folder in (self.path, self._scratch):
            status = folder.lstat()
            if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                raise InputError(f"others can change {folder}; choose another --work-dir")
        self.outbox = Outbox(self.path / FOLDER_NAME)
        self.outbox.path.mkdir(0o700, exist_ok=True)
        self._lock = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o600)

    def check_only_root_can_move(self) -> None:
        """Refuses a folder that a task could swap for another, as root chowns and deletes in it."""
        for folder in (*self.path.parents, *self.path.resolve().parents):
            status = folder.stat()
            is_open = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            if status.st_uid != 0 or (is_open and not status.st_mode & stat.S_ISVTX):
                raise InputError(f"others can change {folder}; choose a --work-dir outside it")

    async def lock(self) -> range:
        """Locks the folder, and returns its keepers' marks, which are the same after a restart."""
        # A bot that was killed a moment ago may not have let go yet.
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while not self._try_lock():
            if time.monotonic() > deadline:
                raise InputError(
                    f"a bot named {quoted(self._name)} is already running here; "
                    "give this one its own --name"
                )
            await asyncio.sleep(0.05)
        for entry in sorted(
            os.scandir(self._scratch), key=lambda entry: entry.stat(follow_symlinks=False).st_mtime
        ):
            self.keep(entry.path)
        identity = f"{os.fstat(self._lock).st_ino} {self.path.resolve()}"
        digest = int.from_bytes(hashlib.sha256(os.fsencode(identity)).digest()[:8])
        first = (1 << 62 | digest >> 2) >> _MARK_BITS << _MARK_BITS
        return range(first, first + (1 << _MARK_BITS))

    def close(self) -> None:
        os.close(self._lock)

    def scratch_path(self, task_id: str, attempt: int) -> str:
        name = task_id.replace("[", "_").rstrip("]").replace("/", "")
        return f"{self._scratch}/{name}-{attempt}-{os.urandom(4).hex()}"

    def keep(self, scratch_dir: str) -> None:
        """Keeps an ended attempt's directory until its time is up or the disk runs short."""
        self._kept.append((time.monotonic() + KEEP_SCRATCH_SECONDS, scratch_dir))

    def spare(self, scratch_dirs: Container[str]) -> None:
        """Protects directories with undelivered files from sweeps, until `keep` is called."""
        self._kept = deque(one for one in self._kept if one[1] not in scratch_dirs)

    async def sweep_forever(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            with suppress(OSError):
                await self.sweep()

    async def sweep(self) -> None:
        while self._kept and (self._kept[0][0] <= time.monotonic() or self._short_of_space()):
            await asyncio.to_thread(remove_tree, self._kept.popleft()[1])

    def try_writing(self) -> None:
        with tempfile.TemporaryFile(dir=self._scratch) as file:
            file.write(bytes(2**20))

    def _short_of_space(self) -> bool:
        usage = shutil.disk_usage(self._scratch)
        return usage.free < min(usage.total * _MIN_FREE_SHARE, _MIN_FREE_BYTES)

    def _try_lock(self) -> bool:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True
