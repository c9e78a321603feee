"""A farm that can be broken: its own PostgreSQL, and a proxy on every connection."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil
import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.pq import PGconn, Ping

from slotwise.db.migrate import migrate
from slotwise.local.postgres import EmbeddedPostgres
from tests.faults.network import Network
from tests.support.farm import kill_tree, running_farm
from tests.support.waiting import wait_until


class Postgres:
    """The local farm's server, which has `fsync` on."""

    def __init__(self, folder):
        self._embedded = EmbeddedPostgres(folder / "postgres")
        self.command = self._embedded.prepare()
        self.log = folder / "postgres.log"
        self.url = self._embedded.url
        where = conninfo_to_dict(self.url)
        self.socket = f"{where['host']}/.s.PGSQL.{where['port']}"
        self.start()

    def start(self):
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(self.command, stderr=log, start_new_session=True)
        wait_until(self._answers, timeout=120)

    def _answers(self):
        assert self._process.poll() is None, f"PostgreSQL exited:\n{self.log.read_text()[-2000:]}"
        return PGconn.ping(self.url.encode()) == Ping.OK

    def crash(self):
        """Kills all of its processes, so that the next start has to recover from the log."""
        self._process.send_signal(signal.SIGSTOP)
        children = psutil.Process(self._process.pid).children()
        kill_tree(self._process.pid)
        self._process.wait()
        wait_until(lambda: not any(map(_holds_memory, children)))

    def close(self):
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()
        self._embedded.tidy()


def _holds_memory(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


class Rig:
    """`farm.client()`, `farm.cli` and `farm.sql` go round the proxies, and `server` through them.

    The network's destinations are `postgres`, `api` and the name of each backend.
    """

    def __init__(self, postgres, network, farm):
        self.postgres, self.network, self.farm = postgres, network, farm
        self._apis = []
        self._backends = {}
        self.server = network.listen("api", farm.free_address(), self._apis)
        database = network.listen("postgres", farm.free_address(), [postgres.socket])
        host, _, port = database.rpartition(":")
        url = make_conninfo(postgres.url, host=host, port=port, sslmode="disable")
        self._database = {"SLOTWISE_DATABASE_URL": url}

    def add_api(self):
        self._apis.append(self.farm.add_api(env=self._database, wait=False).address)

    def add_backend(self):
        address = self.farm.free_address()
        env = self._database | {"SLOTWISE_ADVERTISE": address}
        backend = self._backends[address] = self.farm.add_backend(env=env, wait=False)
        self.network.listen(backend.name, address, [backend.address])

    def add_worker(self):
        self.farm.add_worker(env=self._database | {"SLOTWISE_SERVER": self.server}, wait=False)

    def add_bot(self, *arguments, **options):
        env = {"SLOTWISE_SERVER": self.server}
        if os.geteuid() != 0:
            options["prefix"] = [sys.executable, "-P", Path(__file__).with_name("visible_bot.py")]
        return self.farm.add_bot(*arguments, env=env, wait=False, **options)

    def sql(self, query, *parameters):
        """No rows while the database is down."""
        with suppress(psycopg.OperationalError):
            return self.farm.sql(query, *parameters)
        return []

    def leader(self):
        query = "SELECT address FROM leader WHERE expires_at > now()"
        ((address,),) = wait_until(lambda: self.sql(query), timeout=120)
        return self._backends[address]

    def standby(self):
        leader = self.leader()
        return next(backend for backend in self._backends.values() if backend is not leader)


@contextmanager
def running_postgres():
    with (
        tempfile.TemporaryDirectory(prefix="slotwise-faults-") as folder,
        closing(Postgres(Path(folder))) as postgres,
    ):
        migrate(postgres.url)
        yield postgres


@contextmanager
def running_rig(*, apis=1, backends=1, workers=1, bots=1, slots=8, settings=None):
    with ExitStack() as cleanup:
        postgres = cleanup.enter_context(running_postgres())
        network = Network()
        cleanup.callback(network.close)
        farm = cleanup.enter_context(
            running_farm(postgres.url, apis=0, backends=0, workers=0, bots=0, settings=settings)
        )
        rig = Rig(postgres, network, farm)
        for add, count in ((rig.add_api, apis), (rig.add_backend, backends)):
            for _ in range(count):
                add()
        for _ in range(workers):
            rig.add_worker()
        for _ in range(bots):
            rig.add_bot(slots=slots)
        farm.wait_ready()
        yield rig
