"""What a sandbox shows of the host's files. `keeper/sandbox.py` carries the plan out."""

import os
import pwd
import site
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import slotwise
from slotwise.bot.container_runtimes import find_runtimes
from slotwise.bot.keeper import wire
from slotwise.bot.settings import BotSettings
from slotwise.common.home import Home

SHORT_SCRATCH = "/run/tmp"
"""A second path to a submitter's scratch folder, short enough for a `TMPDIR` that holds sockets."""

# These hold other tasks' files, and the sockets of databases, agents and service managers.
_TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm")
_HIDDEN = ("/run", "/var/run", "/dev/mqueue")
# Looking up hosts and users needs the first three, and GPUs the rest. They may be in /run.
_SHOWN = (
    "/etc/resolv.conf",
    "/run/nscd",
    "/run/systemd/userdb",
    "/run/nvidia-persistenced",
    "/run/cdi",
)
_PARTS_OF_PYTHON = ("bin", "lib", "lib64", "pyvenv.cfg")
_PARTS_OF_A_RUNTIME = ("bin", "lib", "libexec", "etc/apptainer", "var/apptainer")


class SandboxPlan:
    """The part of a sandbox that is the same for all of a bot's submitters."""

    def __init__(self, settings: BotSettings, work_dir: Path, uid: int) -> None:
        hidden: list[str | Path] = [*_HIDDEN, *_homes(uid), Home.find().path]
        hidden += [work_dir.parent, work_dir]
        if settings.tls_ca:
            # The folder for joining a farm has the bot's token beside the certificate.
            hidden.append(settings.tls_ca.with_name("bot.env"))
        if os.geteuid() != 0:
            # An ordinary user's tasks could end each other through the cgroups that it owns.
            hidden.append("/sys/fs/cgroup")
        self._access = dict.fromkeys(_real([*hidden, *settings.hidden]), wire.HIDDEN)
        self._access |= dict.fromkeys(_real([*_TEMPORARY, *_own_temporary()]), wire.TEMPORARY)
        self._emptied = tuple(f"{path}/" for path in self._access)
        programs = _real([sys.prefix, sys.base_prefix, *filter(os.path.isabs, os.get_exec_path())])
        shown = [*_installed_code(), *_installed_runtimes(settings), *_SHOWN]
        for path in (
            *(path for path in programs if not self.hides(path)),
            *_real(shown),
            # A link in a hidden folder is gone, so what it led to takes its place.
            *filter(self.hides, map(os.path.abspath, shown)),
        ):
            self._access.setdefault(path, wire.READ_ONLY)
        # Whoever could rename a folder above one of these could put their own in its place.
        for parent in {str(parent) for path in self._access for parent in Path(path).parents[:-1]}:
            if not self.hides(parent):
                self._access.setdefault(parent, wire.PINNED)

    def hides(self, path: str) -> bool:
        return f"{path}/".startswith(self._emptied)

    def bare(self) -> wire.Sandbox:
        return tuple(sorted(self._access.items()))

    def with_own(self, home: Path, scratch: Path, copies: dict[str, str]) -> wire.Sandbox:
        """Adds a submitter's folders, and their copies of the host's files that are not hidden."""
        own = {str(home): str(home), str(scratch): str(scratch), SHORT_SCRATCH: str(scratch)}
        own |= {path: copy for path, copy in copies.items() if not self.hides(path)}
        return tuple(sorted((self._access | own).items()))


def _real(paths: Iterable[str | Path]) -> list[str]:
    return [path for path in map(os.path.realpath, paths) if path != "/"]


def _own_temporary() -> list[str]:
    """Returns where the bot may put the `TMPDIR` of a task that has no sandbox."""
    return [path for name in ("TMPDIR", "TEMP", "TMP") if (path := os.environ.get(name))]


def _homes(uid: int) -> Iterator[str]:
    """Yields the homes of the bot and the shared account. A system account's may be `/bin`."""
    for owner in {uid, os.geteuid()}:
        homes = [os.environ.get("HOME", "")]
        with suppress(KeyError):
            homes.append(pwd.getpwuid(owner).pw_dir)
        for home in homes:
            with suppress(OSError):
                if os.stat(home).st_uid == owner:
                    yield home


def _installed_code() -> Iterator[str]:
    """Yields what Slotwise needs to run, which keepers and tasks go on doing in a sandbox."""
    for prefix in (sys.prefix, sys.base_prefix):
        yield from (os.path.join(prefix, part) for part in _PARTS_OF_PYTHON)
    yield site.getusersitepackages()
    yield from (os.path.dirname(path) for path in slotwise.__path__ if os.path.isdir(path))


def _installed_runtimes(settings: BotSettings) -> Iterator[str]:
    """Yields the parts of each container runtime, which may be installed in a hidden home."""
    for program in find_runtimes(settings).values():
        yield from (f"{Path(program).parents[1]}/{part}" for part in _PARTS_OF_A_RUNTIME)
