"""A farm that can be broken: its own PostgreSQL, and a proxy on every connection."""

import os
import sys
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psycopg
from psycopg.conninfo import make_conninfo

from tests.faults.database import running_servers
from tests.faults.journal import Journal
from tests.faults.namespaces import MemoryDisk
from tests.faults.network import Network
from tests.support.farm import running_farm
from tests.support.s3 import running_s3
from tests.support.waiting import wait_until

PATIENCE_SECONDS = 300
"""How long the suite waits for what takes seconds on an idle machine."""


class Rig:
    """`farm.client()`, `farm.cli` and `farm.sql` go round the proxies, and `server` through them.

    The network's destinations are `postgres`, `api`, `store` and the name of each backend.
    """

    def __init__(self, servers, store, network, farm):
        self.postgres, self.replica = servers
        """The primary, and its standby or None."""
        self.store, self.network, self.farm = store, network, farm
        self.disks = {}
        """By the name of their bots, those that can be filled."""
        self.left_on_disk = set()
        """The id and attempt of each result that a bot found in its outbox when it started."""
        self.met_leases_ahead, self.stranded = [], []
        """The victim of each fault that found leases ahead, and those that killed bots held."""
        self.journal = Journal(farm.folder / "journal.txt")
        self._apis = []
        self._backends = {}
        self._primary = [self.postgres.socket]
        self.server = network.listen("api", farm.free_address(), self._apis)
        database = network.listen("postgres", farm.free_address(), self._primary)
        host, _, port = database.rpartition(":")
        url = make_conninfo(self.postgres.url, host=host, port=port, sslmode="disable")
        self._database = {"SLOTWISE_DATABASE_URL": url}
        self._storage = dict(self._database)
        if store:
            upstream = store.endpoint.removeprefix("http://")
            address = network.listen("store", farm.free_address(), [upstream])
            self._storage |= store.settings("faults") | {"AWS_ENDPOINT_URL": f"http://{address}"}

    def add_api(self):
        self._apis.append(self.farm.add_api(env=self._storage, wait=False).address)

    def add_backend(self):
        address = self.farm.free_address()
        env = self._database | {"SLOTWISE_ADVERTISE": address}
        backend = self._backends[address] = self.farm.add_backend(env=env, wait=False)
        self.network.listen(backend.name, address, [backend.address])

    def add_worker(self):
        self.farm.add_worker(env=self._storage | {"SLOTWISE_SERVER": self.server}, wait=False)

    def add_bot(self, *arguments, **options):
        env = {"SLOTWISE_SERVER": self.server}
        if os.geteuid() != 0:
            options["prefix"] = [sys.executable, "-P", Path(__file__).with_name("visible_bot.py")]
        return self.farm.add_bot(*arguments, env=env, wait=False, **options)

    def start_again(self, role):
        for record in (self.farm.folder / role.name).glob("*/outbox/*.json"):
            task_id, attempt, *_ = record.name.split(".")
            self.left_on_disk.add((task_id, int(attempt)))
        logged = role.log.stat().st_size
        role.start()
        # A role sets its signal handlers before it logs anything.
        wait_until(lambda: role.log.stat().st_size > logged, timeout=PATIENCE_SECONDS)

    def swap_servers(self):
        """Moves the database's address to the server that was the standby."""
        self.postgres, self.replica = self.replica, self.postgres
        self._primary[:] = [self.postgres.socket]
        self.farm.database_url = self.postgres.url

    def sql(self, query, *parameters):
        """No rows while the database is down."""
        with suppress(psycopg.OperationalError):
            return self.farm.sql(query, *parameters)
        return []

    def count_unfinished(self):
        """None while the database is down."""
        return next((count for (count,) in self.sql("SELECT count(*) FROM task_to_run")), None)

    def leader(self):
        query = "SELECT address FROM leader WHERE expires_at > now()"
        ((address,),) = wait_until(lambda: self.sql(query), timeout=PATIENCE_SECONDS)
        return self._backends[address]

    def standby(self):
        leader = self.leader()
        return next(backend for backend in self._backends.values() if backend is not leader)


@contextmanager
def running_rig(
    *,
    apis=1,
    backends=1,
    workers=1,
    bots=1,
    slots=8,
    settings=None,
    minio=None,
    replica=False,
    fillable=False,
):
    """`minio` is the program for an object store. `fillable` disks need mounts of the run's own."""
    with ExitStack() as cleanup:
        servers = cleanup.enter_context(running_servers(standby=replica, fillable=fillable))
        store = minio and cleanup.enter_context(running_s3(minio))
        network = cleanup.enter_context(closing(Network()))
        farm = cleanup.enter_context(
            running_farm(servers[0].url, apis=0, backends=0, workers=0, bots=0, settings=settings)
        )
        rig = Rig(servers, store, network, farm)
        for add, count in ((rig.add_api, apis), (rig.add_backend, backends)):
            for _ in range(count):
                add()
        for _ in range(workers):
            rig.add_worker()
        for name in (f"bot{number + 1}" for number in range(bots)):
            if fillable:
                rig.disks[name] = cleanup.enter_context(closing(MemoryDisk(farm.folder / name)))
            rig.add_bot(name=name, slots=slots)
        farm.wait_ready()
        yield rig
