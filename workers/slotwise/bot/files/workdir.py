"""The bot's folder: the lock on its name, its outbox, and its submitters' files."""

import asyncio
import fcntl
import hashlib
import os
import re
import shutil
import stat
import tempfile
import time
from collections import deque
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import platformdirs

from slotwise.bot.files.outbox import FOLDER_NAME, Outbox
from slotwise.bot.files.task_caches import TaskCaches
from slotwise.bot.keeper.files.removal import remove_tree
from slotwise.bot.settings import BotSettings
from slotwise.common.errors import InputError, quoted
from slotwise.common.home import write_private

KEEP_SCRATCH_SECONDS = 3 * 86400
_MIN_FREE_SHARE = 0.1
_MIN_FREE_BYTES = 5 * 2**30
_SWEEP_SECONDS = 60
_LOCK_WAIT_SECONDS = 3
_MARK_BITS = 24
_OPEN_TO_OTHERS = stat.S_IWGRP | stat.S_IWOTH
_SCRATCH_NAME = re.compile(r"([0-9]{1,11})(_[0-9]+)?-[0-9]+-[0-9a-f]{8}")


def _path_for(settings: BotSettings) -> Path:
    if settings.work_dir:
        return settings.work_dir.resolve() / f"{settings.name}.{settings.pool}"
    # Root's home is closed to the users that tasks run as.
    as_root = os.geteuid() == 0
    base = (
        Path("/var/lib/slotwise-bot") if as_root else platformdirs.user_state_path("slotwise-bot")
    )
    farm = hashlib.sha256(settings.server.encode()).hexdigest()[:8]
    return base.resolve() / f"{settings.name}.{settings.pool}.{farm}"


class WorkDir:
    def __init__(self, settings: BotSettings) -> None:
        self.path = _path_for(settings)
        self._name = settings.name
        self._scratch = self.path / "scratch"
        self._kept: deque[tuple[float, str]] = deque()
        self._submitters = self.path / "submitters"
        self._only_submitter = self.path / "only-submitter"
        _make_folder(self.path.parent)
        _make_sticky(self.path.parent)
        for folder in (self.path, self._scratch):
            _make_own_folder(folder)
        self.outbox = Outbox(self.path / FOLDER_NAME)
        self.outbox.path.mkdir(0o700, exist_ok=True)
        self.caches: TaskCaches
        """It is there once the folder is locked."""
        self._lock = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o600)

    def check_only_root_can_move(self) -> None:
        """Refuses a folder that a task could swap for another, as root chowns and deletes in it."""
        for folder in self.path.parents:
            status = folder.stat()
            is_open = status.st_mode & _OPEN_TO_OTHERS
            if status.st_uid != 0 or (is_open and not status.st_mode & stat.S_ISVTX):
                raise InputError(f"others can change {folder}; choose a --work-dir outside it")

    def check_all_can_enter(self) -> None:
        for folder in self._scratch.parents:
            if not folder.stat().st_mode & stat.S_IXOTH:
                raise InputError(f"tasks could not enter {folder}; choose a --work-dir outside it")

    def accounts_folder(self) -> Path:
        """Returns the folder of reserved ids. No bot's has its name, since theirs have a dot."""
        folder = self.path.parent / "accounts"
        _make_own_folder(folder, 0o700)
        return folder

    def folders_of(self, submitter: str, uid: int) -> tuple[Path, Path]:
        """Returns a submitter's home, and the folder for their scratch directories in a sandbox."""
        # The digest tells names apart on a disk that ignores case, and those that were cut short.
        digest = hashlib.sha256(f"{uid} {submitter}".encode()).hexdigest()[:16]
        folder = self._submitters / f"{quote(submitter, safe='')[:64]}-{digest}"
        _make_folder(folder / "scratch")
        _make_folder(folder / "home", 0o700)
        os.chown(folder / "home", uid, -1)
        return folder / "home", folder / "scratch"

    def only_submitter(self) -> list[str]:
        """Returns the one whom a bot that can't keep submitters apart has served, if any."""
        return [self._only_submitter.read_text()] if self._only_submitter.exists() else []

    def set_only_submitter(self, submitter: str) -> None:
        write_private(self._only_submitter, submitter.encode())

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
        self.caches = TaskCaches(self.path / "caches", self._short_of_space)
        left = [*self._scratch.iterdir(), *self._submitters.glob("*/scratch/*")]
        for path in sorted(left, key=_changed_at):
            self.keep(str(path))
        identity = f"{os.fstat(self._lock).st_ino} {self.path.resolve()}"
        digest = int.from_bytes(hashlib.sha256(os.fsencode(identity)).digest()[:8])
        first = (1 << 62 | digest >> 2) >> _MARK_BITS << _MARK_BITS
        return range(first, first + (1 << _MARK_BITS))

    def close(self) -> None:
        os.close(self._lock)

    def scratch_path(self, task_id: str, attempt: int, folder: str) -> str:
        name = task_id.replace("[", "_").rstrip("]").replace("/", "")
        return f"{folder or self._scratch}/{name}-{attempt}-{os.urandom(4).hex()}"

    @contextmanager
    def staging(self, scratch_dir: str) -> Iterator[str]:
        """Yields a path at which to fill a scratch directory, out of every sandbox's reach."""
        path = f"{self._scratch}/{os.path.basename(scratch_dir)}"
        try:
            yield path
        finally:
            with suppress(FileNotFoundError):
                os.rename(path, scratch_dir)

    def keep(self, scratch_dir: str) -> None:
        """Keeps an ended attempt's directory until its time is up or the disk runs short."""
        self._kept.append((time.monotonic() + KEEP_SCRATCH_SECONDS, scratch_dir))

    def spare(self, scratch_dirs: Container[str]) -> None:
        """Protects directories with undelivered files from sweeps, until `keep` is called."""
        self._kept = deque(one for one in self._kept if one[1] not in scratch_dirs)

    def kept_tasks(self) -> set[str]:
        """Returns the ids of the tasks and arrays that have a kept directory."""
        return {task_id for _, path in self._kept if (task_id := _task_of(path))}

    async def erase_kept(self, task_ids: Container[str]) -> None:
        erased = {path for _, path in self._kept if _task_of(path) in task_ids}
        self.spare(erased)
        for path in erased:
            await asyncio.to_thread(remove_tree, path)

    async def sweep_forever(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            with suppress(OSError):
                await self.sweep()

    async def sweep(self) -> None:
        while self._kept and (self._kept[0][0] <= time.monotonic() or self._short_of_space()):
            await asyncio.to_thread(remove_tree, self._kept.popleft()[1])
        await self.caches.trim()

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


def _task_of(scratch_dir: str) -> str:
    """Returns the number of the task that `scratch_path` named this for, or "" if it did not."""
    match = _SCRATCH_NAME.fullmatch(os.path.basename(scratch_dir))
    return match[1] if match else ""


def _changed_at(path: Path) -> float:
    with suppress(OSError):
        return path.lstat().st_mtime
    return 0


def _make_own_folder(folder: Path, mode: int = 0o711) -> None:
    _make_folder(folder, mode)
    status = folder.lstat()
    if status.st_uid != os.geteuid() or status.st_mode & _OPEN_TO_OTHERS:
        raise InputError(f"others can change {folder}; choose another --work-dir")


def _make_folder(folder: Path, mode: int = 0o711) -> None:
    if not folder.exists():
        _make_folder(folder.parent)
        folder.mkdir(mode, exist_ok=True)
        folder.chmod(mode)


def _make_sticky(folder: Path) -> None:
    """Keeps others from moving what is in root's open folder, such as a Kubernetes `emptyDir`."""
    status = folder.stat()
    is_open = status.st_mode & _OPEN_TO_OTHERS and not status.st_mode & stat.S_ISVTX
    if is_open and status.st_uid == os.geteuid() == 0:
        folder.chmod(status.st_mode | stat.S_ISVTX)
