"""A farm of real processes on a database of its own.

    def test_that_breaks_nothing(farm):              # shared: one bot with 8 slots
        assert farm.cli("run", "--", "echo", "hi").stdout == "hi\\n"

    def test_that_breaks_things(make_farm):          # stopped when the test ends
        farm = make_farm(bots=0, settings={"SLOTWISE_SWEEP_INTERVAL": "1s"})
        bot = farm.add_bot("--slots", "2", "-d", "os=Plan9")
        farm.leader().kill()

For a module's own farm: `with new_farm(bots=2) as farm: yield farm` in a module-scoped fixture.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import psycopg
import pytest

from slotwise.client.blocking import Client
from slotwise.local.config import user_name
from slotwise.local.database import on_database
from slotwise.local.readiness import awaited_role
from slotwise.server.tokens import create_token
from slotwise.v1.admin_pb2 import Token
from tests.support.forking import Fork, can_fork, run_fork
from tests.support.ports import free_port
from tests.support.waiting import wait_until

SLOTWISE = [sys.executable, "-Pm", "slotwise.cli"]
BOT_SLOTS = 8

_READY_SECONDS = 120
_LOG_LINES_SHOWN = 30


def clean_environment():
    """This process's environment, less whatever ties it to a farm."""
    return {name: value for name, value in os.environ.items() if not name.startswith("SLOTWISE_")}


def run_cli(*arguments, env, check=True, text=True, timeout=120, program=SLOTWISE, **options):
    """Runs `slotwise` to its end. Other options, such as `input` and `cwd`, go to `subprocess`."""
    command = [*program, *map(str, arguments)]
    if can_fork(command, env) and set(options) <= {"cwd", "input"}:
        done = run_fork(command, env=env, text=text, timeout=timeout, **options)
    else:
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        done = subprocess.run(
            command, env=env, capture_output=True, text=text, timeout=timeout, **options
        )
    assert not check or done.returncode == 0, f"{arguments} gave {done.returncode}: {done.stderr}"
    return done


def kill_tree(pid):
    """Kills a process that the test started, with all that descends from it."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        root.suspend()
        for process in (*root.children(recursive=True), root):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def destroy(process):
    """The same for a `Popen`, which may have ended."""
    if process.poll() is None:
        kill_tree(process.pid)
    process.wait()


class Role:
    """One process. It keeps its name, address and settings when it is restarted."""

    def __init__(self, kind, name, arguments, env, log, address=None, prefix=()):
        self.kind, self.name, self.address = kind, name, address
        self.arguments, self.env, self.log = arguments, env, log
        self.pool = env.get("SLOTWISE_POOL", "")
        self.prefix = prefix
        self.orphans = []
        self.start()

    def start(self):
        command = [*self.prefix, *SLOTWISE, *map(str, self.arguments)]
        place = {"env": self.env, "cwd": self.log.parent}
        with open(os.devnull) as nothing, self.log.open("ab") as log:
            if can_fork(command, self.env):
                self.process = Fork(command, streams=(nothing, log, log), **place)
            else:
                self.process = subprocess.Popen(
                    command, stdin=nothing, stdout=log, stderr=log, start_new_session=True, **place
                )
        self.expected_up = True

    @property
    def pid(self):
        return self.process.pid

    @property
    def alive(self):
        return self.process.poll() is None

    def send(self, number):
        """Does not wait. From now on, `Farm.wait_ready` does not count on this process."""
        self.expected_up = False
        if self.alive:
            self.orphans += psutil.Process(self.pid).children(recursive=True)
        self.process.send_signal(number)

    def stop(self, number=signal.SIGTERM, timeout=60):
        """Returns the exit code."""
        self.send(number)
        return self.process.wait(timeout)

    def kill(self):
        self.stop(signal.SIGKILL)

    def freeze(self):
        self.send(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)
        self.expected_up = True

    def restart(self):
        """Kills it if it is alive, and starts it again. `Farm.wait_ready` waits for it."""
        self.kill()
        self.start()

    def output(self):
        return self.log.read_text(errors="replace")

    def destroy(self):
        destroy(self.process)
        for orphan in self.orphans:
            if orphan.is_running():
                kill_tree(orphan.pid)


class Farm:
    """Every `add_` method takes command-line arguments, and `env` for more settings."""

    def __init__(self, database_url, folder, settings):
        self.database_url = database_url
        self.folder = folder
        self.roles = []
        self._settings = settings
        self._tokens = {}
        self._clients = {}
        self._first_api = self.free_address()
        self.server = self._first_api
        self.dashboard = self.free_address()
        self.admin_token = self.token("admin")

    def free_address(self):
        return f"127.0.0.1:{free_port()}"

    def token(self, role="user", name=None, namespaces=()):
        """The same secret for the same arguments. An admin is named after this process's user."""
        name = name or (user_name() if role == "admin" else f"test-{role}")
        key = (role, name, *namespaces)
        if key not in self._tokens:
            wanted = Token(name=name, role=role, namespaces=namespaces)
            self._tokens[key] = _in_thread(
                on_database, self.database_url, lambda database: create_token(database, wanted)
            ).secret
        return self._tokens[key]

    def env(self, token=None, **more):
        """The environment of a user of this farm, who is the admin by default."""
        return clean_environment() | {
            "SLOTWISE_HOME": str(self.folder / "home"),
            "SLOTWISE_SERVER": self.server,
            "SLOTWISE_TOKEN": token or self.admin_token,
            **more,
        }

    def cli(self, *arguments, token=None, env=None, **options):
        """Runs `slotwise ARGUMENTS`, which must exit 0 unless `check=False`. See `run_cli`."""
        options.setdefault("cwd", self.folder)
        return run_cli(*arguments, env=self.env(token, **env or {}), **options)

    def json(self, *arguments, **options):
        return json.loads(self.cli(*arguments, "--json", **options).stdout)

    def client(self, token=None):
        """A `Client`, which the farm closes."""
        token = token or self.admin_token
        if token not in self._clients:
            self._clients[token] = Client(self.server, token)
        return self._clients[token]

    def sql(self, query, *parameters):
        with psycopg.connect(self.database_url, autocommit=True) as connection:
            cursor = connection.execute(query, parameters or None)
            return cursor.fetchall() if cursor.description is not None else []

    def all(self, kind):
        """The roles of one kind: `api`, `backend`, `worker` or `bot`."""
        return [role for role in self.roles if role.kind == kind]

    def leader(self, pool="default"):
        """The backend that leads the pool, once there is one."""
        query = "SELECT address FROM leader WHERE pool = %s AND expires_at > now()"
        ((address,),) = wait_until(lambda: self.sql(query, pool))
        return next(role for role in self.all("backend") if role.address == address)

    def add_api(self, *arguments, env=None, wait=True):
        """The first is at `self.server` and `self.dashboard`."""
        first = not self.all("api")
        address = self._first_api if first else self.free_address()
        settings = {
            "SLOTWISE_LISTEN": address,
            "SLOTWISE_WEB_LISTEN": self.dashboard if first else self.free_address(),
        }
        return self._add("api", ["serve", "api", *arguments], settings, env, wait, address)

    def add_backend(self, *arguments, pool="", env=None, wait=True):
        """It stands by if the pool has a leader."""
        address = self.free_address()
        settings = {"SLOTWISE_LISTEN": address, "SLOTWISE_POOL": pool}
        return self._add("backend", ["serve", "backend", *arguments], settings, env, wait, address)

    def add_worker(self, *arguments, env=None, wait=True):
        settings = {"SLOTWISE_SERVER": self.server, "SLOTWISE_TOKEN": self.token("worker")}
        return self._add("worker", ["worker", *arguments], settings, env, wait)

    def add_bot(
        self,
        *arguments,
        name=None,
        slots=BOT_SLOTS,
        pool="",
        env=None,
        wait=True,
        accounts=None,
        prefix=(),
    ):
        """Named bot1, bot2, etc. `arguments` have the last word, and `prefix` goes before it all.

        All tasks run as this user with no sandbox, unless `accounts` has other options for that.
        """
        if accounts is None:
            accounts = ["--user", user_name(), "--trust", "*"]
        name = name or f"bot{len(self.all('bot')) + 1}"
        options = ["--name", name, "--slots", slots, *accounts]
        options += ["--work-dir", self.folder / name]
        settings = {
            "SLOTWISE_SERVER": self.server,
            "SLOTWISE_TOKEN": self.token("bot"),
            "SLOTWISE_POOL": pool,
        }
        return self._add(
            "bot", ["bot", *options, *arguments], settings, env, wait, name=name, prefix=prefix
        )

    def _add(self, kind, arguments, settings, env, wait, address=None, name=None, prefix=()):
        name = name or f"{kind}{len(self.all(kind)) + 1}"
        if kind != "bot":
            settings["SLOTWISE_DATABASE_URL"] = self.database_url
        settings["SLOTWISE_HOME"] = str(self.folder / "home")
        settings = {key: value for key, value in settings.items() if value}
        env = clean_environment() | settings | self._settings | (env or {})
        role = Role(kind, name, arguments, env, self.folder / f"{name}.log", address, prefix)
        self.roles.append(role)
        if wait:
            self.wait_ready()
        return role

    def wait_ready(self):
        """Until the servers listen, the pools have leaders and the bots are online.

        Processes that the test has stopped, killed or frozen are left out.
        """
        deadline = time.monotonic() + _READY_SECONDS
        while awaited := self._awaited():
            for role in self.roles:
                assert role.alive or not role.expected_up, f"{role.name} exited:\n{role.output()}"
            assert time.monotonic() < deadline, f"{awaited} is not ready:\n{self.logs()}"
            time.sleep(0.1)

    def _awaited(self):
        up = [role for role in self.roles if role.expected_up]
        for role in up:
            if role.address and not _accepts_connections(role.address):
                return role.name
        if not (apis := [role for role in up if role.kind == "api"]):
            return None
        with Client(apis[0].address, self.admin_token, retry_seconds=0) as client:
            for pool in {role.pool for role in up if role.kind == "backend"}:
                bots = {role.name for role in up if role.kind == "bot" and role.pool == pool}
                if awaited := awaited_role(client, bots, pool):
                    return awaited
        return None

    def logs(self):
        tails = {role.name: role.output().splitlines()[-_LOG_LINES_SHOWN:] for role in self.roles}
        return "\n".join(f"{name}: {line}" for name, lines in tails.items() for line in lines)

    def close(self):
        for client in self._clients.values():
            client.close()
        for role in reversed(self.roles):
            role.destroy()


def _accepts_connections(address):
    host, _, port = address.rpartition(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def _in_thread(function, *arguments):
    """So that async tests too can call what starts an event loop."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


@contextmanager
def running_farm(database_url, *, apis=1, backends=1, workers=1, bots=1, settings=None):
    """Starts that many of each role at once. `settings` is added to the environment of all."""
    # Not under pytest's private folder, which tasks that run as another user could not enter.
    folder = Path(tempfile.mkdtemp(prefix="slotwise-farm-"))
    folder.chmod(0o755)
    with ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        farm = Farm(database_url, folder, settings or {})
        cleanup.callback(farm.close)
        adders = (farm.add_api, farm.add_backend, farm.add_worker, farm.add_bot)
        for add, count in zip(adders, (apis, backends, workers, bots), strict=True):
            for _ in range(count):
                add(wait=False)
        farm.wait_ready()
        yield farm


_OPEN_FARMS = pytest.StashKey[list[Farm]]()


@pytest.fixture(scope="session")
def new_farm(new_database, pytestconfig):
    """`with new_farm(...) as farm:` takes the options of `running_farm`."""
    open_farms = pytestconfig.stash.setdefault(_OPEN_FARMS, [])

    @contextmanager
    def start(**options):
        with new_database() as url, running_farm(url, **options) as farm:
            open_farms.append(farm)
            try:
                yield farm
            finally:
                open_farms.remove(farm)

    return start


@pytest.fixture(scope="session")
def farm(new_farm):
    """Shared. Leave its processes, bots and farm file alone, and leave no task running."""
    with new_farm() as shared:
        yield shared


@pytest.fixture
def make_farm(new_farm):
    with ExitStack() as farms:
        yield lambda **options: farms.enter_context(new_farm(**options))


def pytest_configure():
    # So that a run which `timeout` or CI cuts short still stops its farms.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and "new_farm" in item.fixturenames:
        for open_farm in item.config.stash.get(_OPEN_FARMS, []):
            report.sections.append((f"Logs of the farm at {open_farm.server}", open_farm.logs()))
    return report
