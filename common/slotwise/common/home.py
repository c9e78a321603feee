"""The local farm's folder, and whether a farm runs there. Every client imports this."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from slotwise.common.errors import InputError

# PostgreSQL takes room for its log 16 MB at a time, and stops when it can't.
_FULL_DISK_BYTES = 32 * 2**20


@dataclass(frozen=True, slots=True)
class LocalFarm:
    """How to reach the farm. Addresses are `HOST:PORT`."""

    server: str
    backend: str
    dashboard: str
    token: str = field(repr=False)
    database_url: str = field(repr=False)
    tls_ca: str | None = None
    """Set once the farm is open to the network."""


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path
        # What is kept from one run to the next: ports, tokens and options.
        self.config = path / "config.json"
        # What the supervisor is to keep running, and what it has running.
        self.plan = path / "plan.json"
        self.processes = path / "processes.json"
        # A `LocalFarm`, written once the farm is ready.
        self.farm = path / "farm.json"
        # Held by whoever starts or stops the farm.
        self.control_lock = path / "control.lock"
        # Held by the supervisor for as long as it lives, and holds its process id.
        self.supervisor_lock = path / "supervisor.lock"
        self.postgres = path / "postgres"
        self.bot = path / "bot"
        self.tls = path / "tls"
        self.logs = path / "logs"

    @classmethod
    def find(cls) -> Self:
        chosen = os.environ.get("SLOTWISE_HOME")
        if not chosen:
            import platformdirs

            chosen = platformdirs.user_state_dir("slotwise")
        return cls(Path(chosen).expanduser().resolve())

    def create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = self.path.stat()
        # Whoever can write the plan can run commands as this user.
        if status.st_uid != os.geteuid() or status.st_mode & 0o002:
            raise InputError(
                f"other users can write to {self.path}; set SLOTWISE_HOME to a folder of your own"
            )
        self.logs.mkdir(mode=0o700, exist_ok=True)

    def log(self, role: str) -> Path:
        return self.logs / f"{role}.log"

    def outboxes(self) -> list[Path]:
        """Where its bot keeps undelivered results: a folder for each name that the bot has had."""
        return list(self.bot.glob("*/outbox"))

    def is_disk_full(self) -> bool:
        disk = os.statvfs(self.path)
        return disk.f_bavail * disk.f_frsize < _FULL_DISK_BYTES

    def is_supervised(self) -> bool:
        try:
            with self.supervisor_lock.open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except (FileNotFoundError, NotADirectoryError):
            pass
        return False

    def supervisor_pid(self) -> int | None:
        text = self.supervisor_lock.read_text() if self.is_supervised() else ""
        return int(text) if text else None


def running_farm() -> LocalFarm | None:
    home = Home.find()
    fields = read_json(home.farm) if home.is_supervised() else None
    return LocalFarm(**fields) if fields else None


def read_json(path: Path) -> Any:
    """The file's data, or None if there is no such file."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}); delete it and try again") from None


def write_json(path: Path, data: object) -> None:
    write_private(path, json.dumps(data, indent=2).encode())


def write_private(path: Path, content: bytes) -> None:
    """Replaces the file in one step, with one that only its owner can read."""
    import tempfile

    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file)
        os.replace(draft, path)
    except OSError:
        os.unlink(draft)
        raise


@contextmanager
def locked(path: Path) -> Iterator[int]:
    """Waits for the file's lock. A child that inherits the descriptor goes on holding it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        os.close(descriptor)
