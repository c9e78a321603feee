"""PostgreSQL servers that a test may freeze, fill, replicate and promote."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import psycopg
from psycopg.pq import PGconn, Ping

from slotwise.local.postgres_programs import find_programs
from tests.support.farm import destroy
from tests.support.ports import free_port
from tests.support.waiting import wait_until


def _account():
    if os.geteuid() != 0:
        return {}
    user = pwd.getpwnam("daemon")
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}


def can_mount():
    """Whether a server can be given a small disk, in a namespace of its own."""
    command = "unshare -Urm mount -t tmpfs tmpfs /mnt"
    return subprocess.run(command, shell=True, capture_output=True, **_account()).returncode == 0


# Only the tables go on it, so the server stays up when it is full. PostgreSQL won't run as root.
_ON_SMALL_DISK = """
mv data/base base && mkdir data/base && mount -t tmpfs -o size=64m tmpfs data/base &&
cp -R base/. data/base && exec unshare --map-user=1 --map-group=1 "$@"
"""


class Server:
    """Listens on a port of loopback, and trusts every caller."""

    def __init__(self, folder):
        self._folder = folder
        self._programs = find_programs(None, _account())
        self._process = None
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.url = url_of(self.address)

    def _run(self, program, *arguments):
        command = [self._programs / program, "--pgdata=data", "--no-sync", *arguments]
        subprocess.run(command, cwd=self._folder, check=True, capture_output=True, **_account())

    def create(self, small_disk=False):
        self._run("initdb", "--username=slotwise", "--auth=trust", "--encoding=UTF8", "--locale=C")
        self.start(["unshare", "-Urm", "sh", "-c", _ON_SMALL_DISK, "sh"] if small_disk else [])

    def copy(self, primary):
        self._run("pg_basebackup", f"--dbname={primary.url}", "--checkpoint=fast")

    def follow(self, primary):
        """Starts it as a streaming standby."""
        (self._folder / "data/standby.signal").touch()
        self.start(settings=[f"--primary_conninfo={primary.url}"])
        wait_until(lambda: primary.sql("SELECT FROM pg_stat_replication WHERE state = 'streaming'"))

    def start(self, wrapper=(), settings=()):
        command = [*wrapper, self._programs / "postgres", "-D", "data", "-p", str(self.port)]
        command += ["-h", "127.0.0.1", "-k", "", "--fsync=off", "--wal_keep_size=64MB", *settings]
        log = self._folder / "log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(command, cwd=self._folder, stderr=output, **_account())

        def answers():
            assert self._process.poll() is None, log.read_text()
            return PGconn.ping(self.url.encode()) == Ping.OK

        wait_until(answers)

    def stop(self):
        """A clean shutdown, which first sends its standbys all that it has."""
        self._process.send_signal(signal.SIGINT)
        self._process.wait(60)

    def promote(self):
        assert self.sql("SELECT pg_promote()") == [(True,)]

    def sql(self, query):
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(query)
            return cursor.fetchall() if cursor.description is not None else []

    def set(self, name, value):
        self.sql(f"ALTER SYSTEM SET {name} = '{value}'")
        self.sql("SELECT pg_reload_conf()")
        wait_until(lambda: self.sql(f"SHOW {name}") == [(value,)])

    def fill_disk(self):
        self.sql("COPY (SELECT WHERE false) TO PROGRAM 'head -c 64M /dev/zero > base/filler; true'")

    def free_disk(self):
        self.sql("COPY (SELECT WHERE false) TO PROGRAM 'rm base/filler'")

    def freeze(self):
        self._signal_all(signal.SIGSTOP)

    def thaw(self):
        self._signal_all(signal.SIGCONT)

    def _signal_all(self, number):
        self._process.send_signal(number)
        for child in psutil.Process(self._process.pid).children():
            with suppress(psutil.NoSuchProcess):
                child.send_signal(number)

    def close(self):
        if self._process and self._process.poll() is None:
            # Unlike a kill, this frees its shared memory.
            self.thaw()
            self._process.send_signal(signal.SIGQUIT)
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(20)
            destroy(self._process)


def url_of(*addresses):
    return f"postgresql://slotwise@{','.join(addresses)}/postgres?sslmode=disable"


@contextmanager
def postgres_server():
    """One that has no data yet: `create` it, or `copy` another and `follow` that."""
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="slotwise-pg-")))
        if account := _account():
            shutil.chown(folder, account["user"], account["group"])
        server = Server(folder)
        cleanup.callback(server.close)
        yield server
