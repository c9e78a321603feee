"""The rig's PostgreSQL: the local farm's server, which has `fsync` on, and perhaps a standby."""

import signal
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import PGconn, Ping

from slotwise.db.migrate import migrate
from slotwise.local.postgres import EmbeddedPostgres
from tests.faults.namespaces import MemoryDisk
from tests.support.farm import kill_tree
from tests.support.waiting import wait_until

_PATIENCE_SECONDS = 300
_REPLICATION = (
    "--synchronous_standby_names=*",
    "--wal_keep_size=512MB",
    "--wal_retrieve_retry_interval=200ms",
)


class Postgres:
    def __init__(self, folder, *, copy_of=None, fillable=False):
        """If it is `fillable`, its tables are in memory. Its log is always on a real disk."""
        self.folder = folder
        if copy_of:
            subprocess.run(["cp", "-a", copy_of.folder, folder], check=True)
        self._embedded = EmbeddedPostgres(folder)
        self._process = None
        self.command = self._embedded.prepare()
        self.disk = MemoryDisk(folder / "data/base") if fillable else None
        self.log = folder.with_suffix(".log")
        self.url = self._embedded.url
        where = conninfo_to_dict(self.url)
        self.socket = f"{where['host']}/.s.PGSQL.{where['port']}"

    def start(self):
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(self.command, stderr=log, start_new_session=True)
        wait_until(self._answers, timeout=_PATIENCE_SECONDS)

    def _answers(self):
        assert self._process.poll() is None, f"PostgreSQL exited:\n{self.log.read_text()[-2000:]}"
        return PGconn.ping(self.url.encode()) == Ping.OK

    def pair_with(self, other):
        """Whenever this one is the standby, it follows the other."""
        self.command += [*_REPLICATION, f"--primary_conninfo={other.url}"]

    def start_as_standby(self):
        (self.folder / "data/standby.signal").touch()
        self.start()

    def wait_for_standby(self):
        query = "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"
        wait_until(lambda: self._sql(query), timeout=_PATIENCE_SECONDS)

    def promote(self):
        assert self._sql(f"SELECT pg_promote(true, {_PATIENCE_SECONDS})") == [(True,)]

    def _sql(self, query):
        with psycopg.connect(self.url, autocommit=True) as connection:
            return connection.execute(query).fetchall()

    def stop(self):
        """A clean shutdown, which first sends the standby all that it has."""
        self._process.send_signal(signal.SIGINT)
        self._process.wait(_PATIENCE_SECONDS)

    def crash(self):
        """Kills all of its processes, so that the next start has to recover from the log."""
        postmaster = psutil.Process(self._process.pid)
        postmaster.suspend()
        # Until it has stopped, it may start one more child.
        wait_until(lambda: postmaster.status() == psutil.STATUS_STOPPED)
        children = postmaster.children()
        kill_tree(self._process.pid)
        self._process.wait()
        wait_until(lambda: not any(map(_holds_memory, children)))

    def close(self):
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()
        if self.disk:
            self.disk.close()
        self._embedded.tidy()


def _holds_memory(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def running_servers(*, standby=False, fillable=False):
    """Yields a primary with the schema, and its synchronous standby or None."""
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="slotwise-faults-")))
        # The servers may run as another user, and one calls the other's socket.
        folder.chmod(0o711)
        first, second = Postgres(folder / "postgres1", fillable=fillable), None
        cleanup.callback(first.close)
        if standby:
            second = Postgres(folder / "postgres2", copy_of=first, fillable=fillable)
            cleanup.callback(second.close)
            first.pair_with(second)
            second.pair_with(first)
        first.start()
        if second:
            second.start_as_standby()
            first.wait_for_standby()
        migrate(first.url)
        yield first, second
