"""One process's connections to PostgreSQL, which follow the primary when it moves."""

import asyncio
import os
import socket
from collections.abc import Awaitable
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import psycopg
import structlog
from psycopg.conninfo import conninfo_to_dict, make_conninfo

log = structlog.get_logger()

DriverConnection = psycopg.AsyncConnection[tuple[Any, ...]]
Result = TypeVar("Result")

_CONNECT_SECONDS = 5

# The URL may set any of these.
_DEFAULTS = {
    # A standby would take the connection, and then refuse every write for as long as it lasted.
    "target_session_attrs": "primary",
    "connect_timeout": _CONNECT_SECONDS,
    # These notice, within about 20 s, a host that has gone.
    "keepalives_idle": 10,
    "keepalives_interval": 3,
    "keepalives_count": 3,
    "tcp_user_timeout": 20_000,
    "fallback_application_name": "slotwise",
}

_PING_INTERVAL_SECONDS = 1.0
_LOOK_SECONDS = 0.25
# Counted in looks, so that a pause of this process is not taken for the server's.
_LOOKS_UNTIL_SILENT = 8


class SilentError(psycopg.OperationalError):
    """The server neither answers nor refuses, as when it is frozen or cut off."""


class Connections:
    """Opens connections to the primary, and cuts those that lead to an earlier one."""

    def __init__(self, url: str) -> None:
        self._parameters: dict[str, Any] = _DEFAULTS | conninfo_to_dict(url)
        # A server is known by the time at which it started, since a proxy hides its address.
        self._servers: WeakKeyDictionary[DriverConnection, datetime] = WeakKeyDictionary()
        self._silent = False

    async def open(self) -> DriverConnection:
        connection = await DriverConnection.connect(
            make_conninfo(**self._parameters), autocommit=True, client_encoding="utf8"
        )
        try:
            server = await ask(connection, "SELECT pg_postmaster_start_time()")
        except BaseException:
            await connection.close()
            raise
        for other, its_server in list(self._servers.items()):
            if its_server != server:
                del self._servers[other]
                _cut(other)
        self._servers[connection] = server
        self._put_first(connection.info.host, connection.info.port)
        return connection

    def _put_first(self, host: str, port: int) -> None:
        """Of several hosts, a dead one in front would cost every new connection a timeout."""
        hosts = self._parameters.get("host", "").split(",")
        ports = self._parameters.get("port", "").split(",")
        for place, name in enumerate(hosts):
            if name == host and ports[place % len(ports)] in ("", str(port)):
                for key in self._parameters.keys() & {"host", "hostaddr", "port"}:
                    values = self._parameters[key].split(",")
                    self._parameters[key] = ",".join(values[place:] + values[:place])
                return

    async def watch(self) -> None:
        """Pings the server for ever, and connects anew when it is silent.

        TCP does not notice a frozen server, or a dead one behind a proxy. The new connection finds
        its successor, if it has one, and that frees whatever still waits for the old one.
        """
        while True:
            with suppress(psycopg.Error):
                await self._ping_until_silent()
            await asyncio.sleep(_LOOK_SECONDS)

    async def _ping_until_silent(self) -> None:
        connection = await self._timed(self.open())
        try:
            while True:
                await asyncio.sleep(_PING_INTERVAL_SECONDS)
                await self._timed(connection.execute("SELECT 1"), connection)
        finally:
            await connection.close()

    async def _timed(
        self, step: Awaitable[Result], connection: DriverConnection | None = None
    ) -> Result:
        """Notes whether the server is silent, and if so cuts `connection`."""
        task = asyncio.ensure_future(step)
        try:
            for _ in range(_LOOKS_UNTIL_SILENT):
                await asyncio.wait([task], timeout=_LOOK_SECONDS)
                if task.done():
                    self._silent = False
                    return task.result()
            if not self._silent:
                log.warning("the database has gone silent")
            self._silent = True
            if connection:
                _cut(connection)
            result = await task
            self._silent = False
            return result
        finally:
            _abandon(task)

    async def unless_silent(self, work: Awaitable[Result]) -> Result:
        """Waits for `work`, but raises `SilentError` once `watch` finds the server silent."""
        task = asyncio.ensure_future(work)
        try:
            while True:
                await asyncio.wait([task], timeout=_LOOK_SECONDS)
                if task.done():
                    return task.result()
                if self._silent:
                    raise SilentError("the server is silent")
        finally:
            _abandon(task)


async def ask(connection: DriverConnection, sql: str) -> Any:
    """The one value that a quick statement gives. The connection is cut if that takes long."""
    timer = asyncio.get_running_loop().call_later(_CONNECT_SECONDS, _cut, connection)
    try:
        ((value,),) = await (await connection.execute(sql)).fetchall()
        return value
    finally:
        timer.cancel()


def is_connected(database_url: str, application_name: str) -> bool:
    """Whether a process of that name has a connection to the database."""
    query = "SELECT 1 FROM pg_stat_activity WHERE application_name = %s"
    try:
        with psycopg.connect(database_url, connect_timeout=_CONNECT_SECONDS) as connection:
            return bool(connection.execute(query, [application_name]).fetchone())
    except psycopg.OperationalError:
        return False


def _abandon(task: asyncio.Future[Any]) -> None:
    """Cancels without waiting, since psycopg waits for the server to confirm a cancel."""
    task.cancel()
    task.add_done_callback(lambda _: task.cancelled() or task.exception())


def _cut(connection: DriverConnection) -> None:
    """Fails the statement under way, or the next. Closing would leave its waiter asleep."""
    with suppress(psycopg.Error, OSError), socket.socket(fileno=os.dup(connection.fileno())) as own:
        own.shutdown(socket.SHUT_RDWR)
