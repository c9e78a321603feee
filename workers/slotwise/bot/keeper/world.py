"""What a command inherits: its variables, umask, cores and rank for the kernel.

The keeper takes on the umask and the cores itself for the length of the attempt, so that every
process that it starts has them, whichever driver starts it.
"""

import os
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from slotwise.bot.keeper import wire
from slotwise.bot.keeper.drivers.interface import Driver, ProcessSpec
from slotwise.bot.keeper.files.temporary import CA_FILE
from slotwise.bot.keeper.identity import Identity, acting_as
from slotwise.common.variables import OF_A_LOGIN

if TYPE_CHECKING:
    from slotwise.v1.task_pb2 import Task

_LOCALE_PREFIXES = ("LC_", "LANG")
_KEPT_IN_AN_IMAGE = ("SLOTWISE_", "HOME", "USER", "LOGNAME")
_THE_BOTS_OWN = OF_A_LOGIN | {f"XDG_{kind}_HOME" for kind in ("CACHE", "CONFIG", "DATA", "STATE")}


class CommandWorld:
    def __init__(
        self, request: wire.RunCommand, task: "Task", settings: wire.KeeperSettings, driver: Driver
    ) -> None:
        self._request = request
        self._task = task
        self._settings = settings
        self._driver = driver
        self._own_umask: int | None = None
        self._own_cores: set[int] | None = None

    def enter(self) -> None:
        """Takes on the umask and the cores. Raises `OSError`."""
        if self._task.HasField("umask"):
            self._own_umask = os.umask(self._task.umask)
        if self._request.cores:
            self._own_cores = os.sched_getaffinity(0)
            os.sched_setaffinity(0, self._request.cores)

    def leave(self) -> None:
        if self._own_umask is not None:
            os.umask(self._own_umask)
        if self._own_cores:
            with suppress(OSError):
                os.sched_setaffinity(0, self._own_cores)

    def environment(
        self, identity: Identity | None, tmp_dir: str, *, in_scratch: bool
    ) -> dict[str, str]:
        settings, request = self._settings, self._request
        env = settings.command_env | (identity.env if identity else {})
        if identity or settings.sandbox:
            # These lead to the bot's agents and folders, and the task has a home of its own.
            for name in _THE_BOTS_OWN.intersection(env):
                del env[name]
        if self._task.image:
            # The host's programs and libraries are not in the image, which has its own settings.
            env = {name: env[name] for name in env if name.startswith(_KEPT_IN_AN_IMAGE)}
        elif self._task.submit_env and not in_scratch and self._has_submit_dir(identity):
            # The bot's LC_ALL, say, would outrank the submitter's LANG.
            env = {name: env[name] for name in env if not name.startswith(_LOCALE_PREFIXES)}
            env |= self._task.submit_env
        env["TMPDIR"] = tmp_dir
        if settings.tls_ca:
            env["SLOTWISE_TLS_CA"] = f"{tmp_dir}/{CA_FILE}"
        for name, _, _, variables in request.tmp_files:
            env |= dict.fromkeys(variables, f"{tmp_dir}/{name}")
        if in_scratch and "SLOTWISE_RSH" in env:
            # Few tasks need this module, and it would add to every keeper's start.
            from slotwise.common.launchers import scratch_variables

            env |= scratch_variables(request.scratch_dir, tmp_dir)
        env |= request.env
        return env

    def spawn(self, process: ProcessSpec) -> int:
        """Starts a process that is ahead of the bot when the kernel kills for memory."""
        if not (score := own_oom_score()):
            return self._driver.spawn(process)
        descriptor, own = score
        _set_oom_score(descriptor, max(self._request.oom_score, own + 1))
        try:
            return self._driver.spawn(process)
        finally:
            _set_oom_score(descriptor, own)

    def _has_submit_dir(self, identity: Identity | None) -> bool:
        """Whether this host shares the submitter's disk, so that the submitter's paths hold."""
        try:
            with acting_as(identity):
                inode = os.stat(self._task.submit_dir).st_ino
        except OSError:
            return False
        return self._task.submit_dir_stamp.inode in (0, inode)


def _set_oom_score(descriptor: int, score: int) -> None:
    try:
        os.pwrite(descriptor, b"%d" % score, 0)
    except OSError:
        # The command then ranks with its keeper, which is no reason not to run it.
        return


@cache
def own_oom_score() -> tuple[int, int] | None:
    """Returns a descriptor for the keeper's `oom_score_adj`, and the value that it started with."""
    with suppress(OSError):
        descriptor = os.open("/proc/self/oom_score_adj", os.O_RDWR)
        return descriptor, int(os.read(descriptor, 16))
    return None
