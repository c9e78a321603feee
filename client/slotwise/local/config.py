"""What the local farm remembers, and the programs that follow from it."""

import os
import pwd
import re
import sys
from dataclasses import asdict, dataclass, field
from typing import Self

from slotwise.common.errors import InputError
from slotwise.common.home import Home, LocalFarm, read_json, write_json
from slotwise.local.ports import free_port, is_free
from slotwise.local.processes import Plan, Program

# These say which farm a process belongs to. Other settings pass from `slotwise up` to the roles.
_ADDRESSING = (
    "ADVERTISE",
    "BACKEND",
    "DATABASE_URL",
    "LISTEN",
    "METRICS_LISTEN",
    "POOL",
    "SERVER",
    "TLS_CA",
    "TLS_CERT",
    "TLS_KEY",
    "TOKEN",
    "WEB_LISTEN",
    "WEB_URL",
)
_NEEDED_BY_THE_BOT = frozenset(
    {"PATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "TMPDIR", "CUDA_VISIBLE_DEVICES"}
)


@dataclass(slots=True)
class Config:
    ports: dict[str, int] = field(default_factory=dict)
    tokens: dict[str, str] = field(default_factory=dict, repr=False)
    """The secret of each role's token."""
    outside_database_url: str | None = field(default=None, repr=False)
    public_host: str | None = None
    """The name under which the farm is open to the network, if it is."""
    bot: bool = True
    slots: int | None = None

    @classmethod
    def load(cls, home: Home) -> Self:
        return cls(**read_json(home.config) or {})

    def save(self, home: Home) -> None:
        write_json(home.config, asdict(self))

    @property
    def bot_name(self) -> str:
        # Not this machine's name, which a bot that is started by hand takes.
        return self.public_host or "localhost"

    @property
    def worker_name(self) -> str:
        """The name of the worker's PostgreSQL connections, the only sign that it is up."""
        return f"slotwise-worker-{self.ports['api']}"

    def choose_ports(self) -> None:
        """Keeps each port that is still free, so that saved settings go on working."""
        for name in ("api", "backend", "dashboard"):
            port = self.ports.get(name)
            if port and is_free(port):
                continue
            if port and name == "api" and self.public_host:
                raise InputError(f"other machines expect this farm on port {port}, which is in use")
            self.ports[name] = free_port(avoid=self.ports.values())

    def farm(self, home: Home, database_url: str) -> LocalFarm:
        return LocalFarm(
            server=f"127.0.0.1:{self.ports['api']}",
            backend=f"127.0.0.1:{self.ports['backend']}",
            dashboard=f"127.0.0.1:{self.ports['dashboard']}",
            token=self.tokens["admin"],
            database_url=database_url,
            tls_ca=str(home.tls / "ca.pem") if self.public_host else None,
        )

    def server_programs(self, home: Home, farm: LocalFarm) -> Plan:
        from psycopg.conninfo import make_conninfo

        shared = {"database_url": farm.database_url, "tls_ca": farm.tls_ca}
        api = {"listen": farm.server, "web_listen": farm.dashboard}
        backend = {"listen": farm.backend, "advertise": farm.backend}
        if self.public_host:
            tls = {"tls_cert": f"{home.tls}/server.pem", "tls_key": f"{home.tls}/server-key.pem"}
            api |= tls | {"listen": f"0.0.0.0:{self.ports['api']}"}
            backend = tls | {
                "listen": f"0.0.0.0:{self.ports['backend']}",
                "advertise": host_and_port(self.public_host, self.ports["backend"]),
            }
        worker = shared | {
            "database_url": make_conninfo(farm.database_url, application_name=self.worker_name),
            "server": farm.server,
            "token": self.tokens["worker"],
        }
        return {
            "api": _slotwise("serve", "api", **shared, **api),
            "backend": _slotwise("serve", "backend", **shared, **backend),
            "worker": _slotwise("worker", **worker),
        }

    def bot_programs(self, home: Home, farm: LocalFarm) -> Plan:
        if not self.bot:
            return {}
        options = ["--name", self.bot_name, "--user", user_name(), "--work-dir", str(home.bot)]
        options += ["--trust", owner_name()]
        for folder in _socket_folders(farm.database_url):
            options += ["--hide", folder]
        if self.slots:
            options += ["--slots", str(self.slots)]
        settings = {"server": farm.server, "token": self.tokens["bot"], "tls_ca": farm.tls_ca}
        return {"bot": _slotwise("bot", *options, **settings)}


def _slotwise(*arguments: str, **settings: str | None) -> Program:
    environment = {f"SLOTWISE_{name.upper()}": value for name, value in settings.items() if value}
    return Program([sys.executable, "-Pm", "slotwise.cli", *arguments], environment)


def _socket_folders(database_url: str) -> list[str]:
    from psycopg.conninfo import conninfo_to_dict

    hosts = str(conninfo_to_dict(database_url).get("host", "")).split(",")
    return [host for host in hosts if os.path.isabs(host) and os.path.exists(host)]


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def inherited_environment(home: Home, role: str) -> dict[str, str]:
    dropped = {f"SLOTWISE_{name}" for name in _ADDRESSING}
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    return (_for_the_bot(kept) if role == "bot" else kept) | {"SLOTWISE_HOME": str(home.path)}


def _for_the_bot(shell: dict[str, str]) -> dict[str, str]:
    """Only what the bot needs of the shell that started the farm, and none of it for tasks."""
    needed = {
        name: value
        for name, value in shell.items()
        if name in _NEEDED_BY_THE_BOT or name.startswith(("PYTHON", "SLOTWISE_"))
    }
    account = pwd.getpwuid(os.geteuid())
    return needed | {
        "SLOTWISE_PASS_ENV": " ".join(
            f"!{one}" for one in needed if not one.startswith("SLOTWISE_")
        ),
        "HOME": shell.get("HOME", account.pw_dir),
        "USER": account.pw_name,
        "LOGNAME": account.pw_name,
        "SHELL": account.pw_shell,
    }


def owner_name() -> str:
    """The name of the farm's first admin token, under which its owner submits."""
    return re.sub(r"^\W|[^\w.@+-]", "_", user_name(), flags=re.ASCII)


def user_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        raise InputError(f"the local farm needs an account for user {os.geteuid()}") from None
