"""The backend role: stand by, lead when the pool has no leader, and stand by again."""

import asyncio
import contextlib
import socket
from collections.abc import Coroutine
from typing import Any

import structlog

from slotwise.backend import metrics
from slotwise.backend.leader import upkeep
from slotwise.backend.leader.election import Candidate, DeposedError, Term
from slotwise.backend.leader.loading import load
from slotwise.backend.leader.loop import CurrentLeader, Leader
from slotwise.backend.rpc.bots_service import BotsService
from slotwise.backend.rpc.pools_service import PoolsService
from slotwise.backend.rpc.reservations_service import ReservationsService
from slotwise.backend.settings import BackendSettings
from slotwise.common.waiting import wait_for
from slotwise.db.database import OUTAGE_ERRORS, Database, watched_database
from slotwise.db.migrate import wait_for_schema
from slotwise.db.notifications import Channel, Listener
from slotwise.remoteworkers import bots_pb2, reservations_pb2
from slotwise.server.metrics import serve_metrics
from slotwise.server.roll_call import RollCall
from slotwise.server.rpc import RpcServer
from slotwise.server.tokens import Authenticator
from slotwise.v1 import batch_reservations_pb2, pools_pb2

log = structlog.get_logger()

_STANDBY_CHECK_SECONDS = 0.5
_RESIGN_SECONDS = 2.0


async def serve(settings: BackendSettings, stop: asyncio.Event) -> None:
    async with watched_database(settings.database_url) as database:
        if await wait_for_schema(database, stop):
            await Backend(settings, database).run(stop)


async def _until_one_ends(*jobs: Coroutine[Any, Any, object]) -> None:
    """Runs the jobs until one ends. Then it stops the others, and raises that one's error."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    min(done, key=tasks.index).result()


def _advertised(settings: BackendSettings, port: int) -> str:
    host = settings.listen.rpartition(":")[0]
    if host in ("", "0.0.0.0", "[::]"):
        host = socket.gethostname()
    return settings.advertise or f"{host}:{port}"


class Backend:
    """One backend process: its gRPC server, and its attempts to lead the pool."""

    def __init__(self, settings: BackendSettings, database: Database) -> None:
        self.current = CurrentLeader(settings)
        self._settings = settings
        self._database = database
        self._term: Term | None = None
        self._pools_changed = asyncio.Event()
        self._listener = Listener(database.url)
        self._listener.subscribe(Channel.POOLS, self._pools_changed.set)
        self._roll_call = RollCall(database, self._listener)
        self._server = RpcServer(
            settings, Authenticator(database, self._listener), database.storage
        )
        reservations = ReservationsService(self.current)
        for module, name, service in (
            (reservations_pb2, "Reservations", reservations),
            (batch_reservations_pb2, "BatchReservations", reservations),
            (bots_pb2, "Bots", BotsService(self.current)),
            (pools_pb2, "Pools", PoolsService(self.current, database)),
        ):
            self._server.add(module.DESCRIPTOR.services_by_name[name], service)

    async def run(self, stop: asyncio.Event) -> None:
        serve_metrics(self._settings)
        address = _advertised(self._settings, await self._server.start())
        try:
            await self._set_leading(False)
            await _until_one_ends(stop.wait(), self._listener.run(), self._stand(address))
            await self._resign()
        finally:
            await self._server.stop()

    async def _resign(self) -> None:
        if self._term:
            with contextlib.suppress(TimeoutError, *OUTAGE_ERRORS):
                async with asyncio.timeout(_RESIGN_SECONDS):
                    await self._term.resign()

    async def _stand(self, address: str) -> None:
        pool = self._settings.pool
        candidate = Candidate(self._database, pool, address, self._settings.leader_timeout)
        while True:
            self._pools_changed.clear()
            try:
                if term := await candidate.try_to_lead():
                    await self._lead(term)
            except DeposedError as error:
                log.warning("stopped leading", pool=pool, cause=str(error))
            except OUTAGE_ERRORS as error:
                log.debug("the database is not answering", error=str(error))
            except Exception:
                log.exception("the leader failed, and will rebuild from the database", pool=pool)
                # The fault may be this machine's, such as a missing plugin: let a standby try.
                await self._resign()
                await asyncio.sleep(_STANDBY_CHECK_SECONDS)
            await wait_for(self._pools_changed, _STANDBY_CHECK_SECONDS)

    async def _lead(self, term: Term) -> None:
        self._term = term
        leader = self.current.active = Leader(self._database, self._settings, term)
        loaded = asyncio.Event()
        try:
            await _until_one_ends(
                self._keep(leader),
                self._load_and_run(leader, loaded),
                leader.parser.run(),
                self._give_up_if_cut_off(leader, loaded),
                upkeep.delete_old_rows(self._database, self._settings, leader),
                upkeep.excuse_bots_while_no_api_is_up(leader, self._roll_call, self._settings),
                upkeep.update_gauges(leader, self._settings),
                upkeep.keep_samples(leader, self._database, self._settings),
            )
        except OUTAGE_ERRORS as error:
            raise DeposedError(f"the database failed: {error}") from None
        finally:
            self.current.active = None
            leader.close()
            await self._set_leading(False)

    async def _keep(self, leader: Leader) -> None:
        try:
            await leader.term.keep()
        finally:
            # Stopping a commit that hangs can take a while, and callers should not wait for that.
            leader.close()

    async def _give_up_if_cut_off(self, leader: Leader, loaded: asyncio.Event) -> None:
        """Ends the term if the database goes silent.

        This process still answers pings, so only a refusal sends its bots to the new leader.
        """
        # A big load can hold up renewals, and starting it again would not help.
        await loaded.wait()
        await leader.term.wait_for_silence()
        leader.close()
        raise DeposedError("the database has gone silent")

    async def _load_and_run(self, leader: Leader, loaded: asyncio.Event) -> None:
        state = await load(self._database, self._settings, leader)
        loaded.set()
        await self._set_leading(True)
        log.info(
            "leading",
            pool=self._settings.pool,
            epoch=leader.term.epoch,
            reservations=len(state.reservations),
            bots=len(state.bots),
        )
        await leader.run(state)

    async def _set_leading(self, leading: bool) -> None:
        metrics.LEADER.labels(self._settings.pool).set(leading)
        await self._server.set_serving(leading)
