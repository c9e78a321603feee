"""The directory that a command runs in: the one it names, its submitter's, or a scratch one."""

import os
from contextlib import suppress
from typing import TYPE_CHECKING

from slotwise.bot.keeper import wire
from slotwise.bot.keeper.errors import MAX_PATH_SHOWN, StartError, describe, start_error
from slotwise.bot.keeper.files.stamps import compare_directory
from slotwise.bot.keeper.identity import Identity, acting_as
from slotwise.common.errors import quoted

if TYPE_CHECKING:
    from slotwise.v1.task_pb2 import Task


class CommandDirectory:
    def __init__(self, request: wire.RunCommand, task: "Task") -> None:
        self._request = request
        self._task = task
        self.is_scratch = False
        self.notices: list[str] = []

    def enter(self, identity: Identity | None) -> str:
        """Makes it the keeper's current directory, and returns its path. Raises `StartError`."""
        cwd, scratch_dir = self._request.cwd, self._request.scratch_dir
        if cwd:
            try:
                with acting_as(identity):
                    self._enter_cwd(cwd)
                return cwd
            except OSError as error:
                if self._task.cwd:
                    raise start_error("enter the directory", cwd, error) from None
                cause = describe("enter", cwd, error)
                self.notices.append(f"it ran in a scratch directory, as the bot {cause}")
        try:
            self._make_scratch_dir(scratch_dir, identity)
            with acting_as(identity):
                os.chdir(scratch_dir)
        except OSError as error:
            message = describe("use the scratch directory", scratch_dir, error)
            raise StartError(message, wire.SETUP_FAILED) from None
        return scratch_dir

    def leave(self) -> bool:
        """Removes an empty scratch directory. Returns whether one with files in it is left."""
        os.chdir("/")
        try:
            if self.is_scratch:
                os.rmdir(self._request.scratch_dir)
        except OSError:
            return True
        return False

    def _enter_cwd(self, cwd: str) -> None:
        if self._request.makes_cwd:
            os.makedirs(cwd, exist_ok=True)
        os.chdir(cwd)
        if not self._task.cwd and (stamp := self._task.submit_dir_stamp).inode:
            self.notices += compare_directory(quoted(cwd, MAX_PATH_SHOWN), stamp)

    def _make_scratch_dir(self, path: str, owner: Identity | None) -> None:
        with suppress(FileExistsError):
            os.mkdir(path, 0o700)
        self.is_scratch = True
        if owner:
            # A folder is handed over after all that is in it, so the user can plant no link.
            for made in reversed(self._made_by_bot(path)):
                os.lchown(made, owner.uid, owner.gid)

    def _made_by_bot(self, top: str) -> list[str]:
        """Lists each folder before its entries. What is in a cache is the user's already."""
        caches = {os.path.join(top, path) for path in self._task.caches.values()}
        paths = [top]
        for folder, folders, names in os.walk(top):
            paths += [os.path.join(folder, name) for name in (*folders, *names)]
            folders[:] = [name for name in folders if os.path.join(folder, name) not in caches]
        return paths
