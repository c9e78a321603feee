"""The embedded PostgreSQL, which listens only on a socket in a private folder.

`python -m slotwise.local.postgres FOLDER PROGRAMS [ARGUMENT...]` becomes the server.
"""

import os
import pwd
import re
import secrets
import shutil
import stat
import subprocess
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import quote

import psutil

from slotwise.common.errors import InputError
from slotwise.local.postgres_programs import find_programs

_URL_START = "postgresql://slotwise@/postgres?application_name=slotwise-local&port=5432&host="
_SOCKET = ".s.PGSQL.5432"
_MAX_SOCKET_PATH_BYTES = 100

_SETTINGS = {
    "listen_addresses": "",
    "port": "5432",
    "fsync": "on",
    "synchronous_commit": "on",
    "max_connections": "200",
    "shared_buffers": "256MB",
    "work_mem": "16MB",
    "random_page_cost": "1.1",
    # A queue rewrites the same few pages, so rare checkpoints save most of its writes.
    "max_wal_size": "2GB",
    "checkpoint_timeout": "15min",
    "log_checkpoints": "off",
    # A queue's rows are also deleted soon after they are written.
    "autovacuum_naptime": "5s",
}

# The user's PG* and locale variables are meant for other servers.
_ENVIRONMENT = {"PATH": os.defpath, "LC_ALL": "C"}


def is_embedded_url(url: str) -> bool:
    """Whether the URL is some local farm's, as `slotwise env` prints it."""
    return url.startswith(_URL_START)


class EmbeddedPostgres:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._data = folder / "data"
        # A link, if the socket's path would be too long here.
        self._sockets = folder / "sockets"
        self._link_prefix = f"/tmp/slotwise-{zlib.crc32(os.fsencode(folder)):08x}-"

    def exists(self) -> bool:
        return self._data.exists()

    @property
    def url(self) -> str:
        return _URL_START + quote(os.fsencode(self._sockets.resolve()))

    def prepare(self) -> list[str]:
        """Makes whatever is missing, and returns the command that runs the server."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        if os.geteuid() == 0 and self._folder.stat().st_uid == 0:
            user = _unprivileged_user()
            os.chown(self._folder, user.pw_uid, user.pw_gid)
        major = int((self._data / "PG_VERSION").read_text()) if self.exists() else None
        programs = find_programs(major, self._account())
        if not self.exists():
            self._create_data(programs)
        self._create_sockets()
        return [sys.executable, "-Pm", __name__, str(self._folder), str(programs)]

    def become_server(self, programs: Path, arguments: list[str]) -> NoReturn:
        self._create_sockets()
        self._remove_stale_locks()
        account = self._account()
        with self._reachable() as (folder, _):
            sockets = self._linked() or folder / "sockets"
            settings = _SETTINGS | {"unix_socket_directories": f'"{sockets}"'}
            options = [f"--{name}={value}" for name, value in settings.items()]
            os.chdir("/")
            if account:
                os.setgroups([])
                os.setgid(account["group"])
                os.setuid(account["user"])
            command = [f"{programs}/postgres", "-D", f"{folder}/data", *options, *arguments]
            os.execve(command[0], command, _ENVIRONMENT)

    def tidy(self) -> None:
        """Removes what a stopped server has left outside its folder."""
        if target := self._linked():
            with suppress(OSError):
                target.rmdir()

    def _account(self) -> dict[str, Any]:
        """The arguments with which `subprocess` leaves root, which PostgreSQL refuses to be."""
        if os.geteuid() != 0:
            return {}
        owner = self._folder.stat()
        return {"user": owner.st_uid, "group": owner.st_gid, "extra_groups": []}

    @contextmanager
    def _reachable(self) -> Iterator[tuple[Path, list[int]]]:
        """A path to the folder for the server's user, and the descriptors that it needs open.

        Root's home and its temporary folders are closed to that user. A path through an open
        descriptor starts below them, so the data stays where it belongs and they stay closed.
        """
        if os.geteuid() != 0:
            yield self._folder, []
            return
        descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.set_inheritable(descriptor, True)
            yield Path(f"/proc/self/fd/{descriptor}"), [descriptor]
        finally:
            os.close(descriptor)

    def _create_data(self, programs: Path) -> None:
        # Made under another name, so that an interrupted run leaves nothing that looks whole.
        draft = self._folder / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        options = ["--username=slotwise", "--auth=trust", "--encoding=UTF8", "--locale=C"]
        with self._reachable() as (folder, descriptors):
            done = subprocess.run(
                [programs / "initdb", *options, folder / draft.name],
                capture_output=True,
                text=True,
                cwd="/",
                env=_ENVIRONMENT,
                pass_fds=descriptors,
                **self._account(),
            )
        if done.returncode:
            cause = done.stderr.strip().partition("\n")[0]
            raise InputError(f"cannot create a database in {self._folder}: {cause}")
        draft.rename(self._data)

    def _create_sockets(self) -> None:
        path = os.fsencode(self._sockets / _SOCKET)
        # In libpq and in the server's settings, these characters split or end a path.
        fits = len(path) <= _MAX_SOCKET_PATH_BYTES and not set(path) & set(b',"')
        for _ in range(2):
            folder = self._sockets if fits else self._linked()
            if folder and self._claim(folder):
                return
            if self._sockets.is_symlink():
                self._sockets.unlink()
            elif self._sockets.exists():
                shutil.rmtree(self._sockets)
            if not fits:
                self._sockets.symlink_to(self._link_prefix + secrets.token_hex(8))
        raise InputError(
            f"cannot make a private folder in {self._folder}; set SLOTWISE_HOME to a local disk"
        )

    def _linked(self) -> Path | None:
        """Where the link leads, unless it came with a copy of another farm's folder."""
        target = self._sockets.readlink() if self._sockets.is_symlink() else None
        made_here = re.fullmatch(f"{self._link_prefix}[0-9a-f]+", str(target))
        return target if made_here else None

    def _claim(self, folder: Path) -> bool:
        """Makes a private folder for the server. False if somebody else has taken the name."""
        owner = self._folder.stat()
        with suppress(FileExistsError):
            folder.mkdir(mode=0o700)
            os.chown(folder, owner.st_uid, -1)
        found = folder.lstat()
        return (
            stat.S_ISDIR(found.st_mode)
            and found.st_uid == owner.st_uid
            and not found.st_mode & 0o077
        )

    def _remove_stale_locks(self) -> None:
        """Removes stale locks. PostgreSQL takes any process with their id for a live server."""
        for lock in (self._data / "postmaster.pid", self._sockets / f"{_SOCKET}.lock"):
            with suppress(FileNotFoundError):
                if not _is_postgres(lock.read_bytes().partition(b"\n")[0]):
                    lock.unlink()


def _is_postgres(pid: bytes) -> bool:
    try:
        process = psutil.Process(int(pid))
        return process.name() == "postgres" and process.status() != psutil.STATUS_ZOMBIE
    except (ValueError, psutil.NoSuchProcess):
        return False


def _unprivileged_user() -> pwd.struct_passwd:
    # `nobody` comes last, because bots are often told to run tasks as it.
    for name in ("postgres", "daemon", "nobody"):
        with suppress(KeyError):
            return pwd.getpwnam(name)
    raise InputError("PostgreSQL will not run as root; add a user for it: `useradd -r postgres`")


if __name__ == "__main__":
    EmbeddedPostgres(Path(sys.argv[1])).become_server(Path(sys.argv[2]), sys.argv[3:])
