"""What a command inherits: its variables, temporary folder, umask, cores and rank for the kernel.

The keeper takes on the umask and the cores itself for the length of the attempt, so that every
process that it starts has them, whichever driver starts it.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING

from slotwise.bot.keeper import wire
from slotwise.bot.keeper.files.removal import remove_tree
from slotwise.bot.keeper.identity import Identity, acting_as
from slotwise.common.variables import OF_A_LOGIN

if TYPE_CHECKING:
    from slotwise.v1.task_pb2 import Task

_CA_FILE = ".slotwise-ca.pem"
_LOCALE_PREFIXES = ("LC_", "LANG")
_KEPT_IN_AN_IMAGE = ("SLOTWISE_", "HOME", "USER", "LOGNAME")
_THE_BOTS_OWN = OF_A_LOGIN | {f"XDG_{kind}_HOME" for kind in ("CACHE", "CONFIG", "DATA", "STATE")}


class CommandWorld:
    def __init__(
        self, request: wire.RunCommand, task: "Task", settings: wire.KeeperSettings
    ) -> None:
        self._request = request
        self._task = task
        self._settings = settings
        self._tmp_dir = request.tmp_dir
        self._undo = ExitStack()

    def enter(self, identity: Identity | None) -> None:
        """Makes the temporary folder, and takes on the umask and the cores. Raises `OSError`."""
        request = self._request
        self._make_tmp_dir(identity)
        if self._task.HasField("umask"):
            self._undo.callback(os.umask, os.umask(self._task.umask))
        if request.cores:
            self._undo.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
            os.sched_setaffinity(0, request.cores)

    def leave(self) -> None:
        with suppress(OSError):
            self._undo.close()

    def environment(self, identity: Identity | None, *, in_scratch: bool) -> dict[str, str]:
        settings, request = self._settings, self._request
        env = settings.command_env | (identity.env if identity else {})
        if identity or settings.sandbox:
            # These lead to the bot's agents and folders, and the task has a home of its own.
            env = {name: env[name] for name in env if name not in _THE_BOTS_OWN}
        if self._task.image:
            # The host's programs and libraries are not in the image, which has its own settings.
            env = {name: env[name] for name in env if name.startswith(_KEPT_IN_AN_IMAGE)}
        elif self._task.submit_env and not in_scratch and self._has_submit_dir(identity):
            # The bot's LC_ALL, say, would outrank the submitter's LANG.
            env = {name: env[name] for name in env if not name.startswith(_LOCALE_PREFIXES)}
            env |= self._task.submit_env
        env["TMPDIR"] = self._tmp_dir
        if settings.tls_ca:
            env["SLOTWISE_TLS_CA"] = f"{self._tmp_dir}/{_CA_FILE}"
        for name, _, _, variables in request.tmp_files:
            env |= dict.fromkeys(variables, f"{self._tmp_dir}/{name}")
        if in_scratch and "SLOTWISE_RSH" in env:
            # Few tasks need this module, and it would add to every keeper's start.
            from slotwise.common.launchers import scratch_variables

            env |= scratch_variables(request.scratch_dir, self._tmp_dir)
        return env | request.env

    @contextmanager
    def spawning(self) -> Iterator[None]:
        """A process that starts in here is ahead of the bot when the kernel kills for memory."""
        if score := own_oom_score():
            descriptor, own = score
            with suppress(OSError):
                os.pwrite(descriptor, b"%d" % max(self._request.oom_score, own + 1), 0)
        try:
            yield
        finally:
            if score:
                with suppress(OSError):
                    os.pwrite(descriptor, b"%d" % own, 0)

    def _make_tmp_dir(self, owner: Identity | None) -> None:
        try:
            os.mkdir(self._tmp_dir, 0o700)
        except OSError:
            # The host's temporary folder is full, read-only or out of this keeper's sight.
            self._tmp_dir = f"{self._request.scratch_dir}.tmp"
            os.mkdir(self._tmp_dir, 0o700)
        self._undo.callback(remove_tree, self._tmp_dir)
        if self._settings.tls_ca:
            # The bot's own copy may be in a folder that only the bot can enter.
            self._add_file(_CA_FILE, self._settings.tls_ca, 0o444)
        for name, text, mode, _ in self._request.tmp_files:
            self._add_file(name, text.encode(), mode)
        if owner:
            # The folder is handed over last, so the user can plant no link meanwhile.
            for name, *_ in self._request.tmp_files:
                os.chown(f"{self._tmp_dir}/{name}", owner.uid, owner.gid)
            os.chown(self._tmp_dir, owner.uid, owner.gid, follow_symlinks=False)

    def _add_file(self, name: str, content: bytes, mode: int) -> None:
        with open(f"{self._tmp_dir}/{name}", "xb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(content)

    def _has_submit_dir(self, identity: Identity | None) -> bool:
        """Whether this host shares the submitter's disk, so that the submitter's paths hold."""
        try:
            with acting_as(identity):
                inode = os.stat(self._task.submit_dir).st_ino
        except OSError:
            return False
        return self._task.submit_dir_stamp.inode in (0, inode)


@cache
def own_oom_score() -> tuple[int, int] | None:
    """Returns a descriptor for the keeper's `oom_score_adj`, and the value that it started with."""
    with suppress(OSError):
        descriptor = os.open("/proc/self/oom_score_adj", os.O_RDWR)
        return descriptor, int(os.read(descriptor, 16))
    return None
