"""A bot's session with the backend: one long poll after another."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator, Sequence

import grpc
import structlog

from slotwise.bot.attempt import AttemptRunner, ClaimedAttempt, StopRequest
from slotwise.bot.load import LoadMeter
from slotwise.bot.output import OutputBudget
from slotwise.bot.protocol.attempts_client import AttemptsClient
from slotwise.bot.protocol.backend_link import BackendLink
from slotwise.bot.protocol.health import SetupHealth
from slotwise.bot.protocol.lease import ABANDONED, LeaseHandler, LeaseServices, stop_for
from slotwise.bot.protocol.lines import Lines
from slotwise.bot.protocol.pacing import UpdatePacer
from slotwise.bot.retries import RETRIED_CODES, Backoff
from slotwise.bot.settings import BotSettings
from slotwise.common.channels import bearer
from slotwise.common.errors import InputError, quoted
from slotwise.common.ids import instance_name
from slotwise.common.version import VERSION
from slotwise.remoteworkers import bots_pb2
from slotwise.remoteworkers.worker_pb2 import Worker
from slotwise.v1.scheduling_pb2 import Eviction, Revocation
from slotwise.v1.task_pb2 import Attempt

log = structlog.get_logger()

_POLL_TIMEOUT_SECONDS = 30
_CREATE_TIMEOUT_SECONDS = 10
_WATCH_SECONDS = 0.02
_PATIENCE_SECONDS = 10
"""How long a bot that is leaving tries to reach the farm. Undelivered results go to its outbox."""
_IDLE_PATIENCE_SECONDS = 60
"""How long an idle bot waits for the backend to confirm that no lease is on its way."""

# A bot that took its name from another this many times in the window exits when it next loses it.
_MAX_TAKEOVERS = 2
_TAKEOVER_WINDOW_SECONDS = 300
_SESSION_OVER = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.NOT_FOUND)


class BotLoop:
    def __init__(
        self,
        settings: BotSettings,
        api: grpc.aio.Channel,
        worker: Worker,
        runner: AttemptRunner,
        budget: OutputBudget | None = None,
    ) -> None:
        self._settings = settings
        self._worker = worker
        self._load = LoadMeter()
        self._metadata = bearer(settings.token)
        self._backend = BackendLink(api, settings)
        self._pacer = UpdatePacer()
        self._leases: dict[str, LeaseHandler] = {}
        self._completed: list[LeaseHandler] = []
        """The leases that are listed as COMPLETED, until the backend drops them."""
        self._lines = Lines(self._leases, self._start, self._note_given_back)
        self._low_water = 0
        """When no more leases ahead than this are left, the bot asks for more at once."""
        self._health = SetupHealth(runner, self._note_status)
        self._services = LeaseServices(
            AttemptsClient(api, settings),
            runner,
            budget or OutputBudget(),
            self._health,
            self._pacer.send_now,
            self._lines.pass_room_on,
            self._note_completed,
            settings.address,
        )
        self._session_name = ""
        self._is_resuming = False
        """The session is an earlier bot's, and is kept only until its results are delivered."""
        self._working: dict[LeaseHandler, asyncio.Task[None]] = {}
        self._takeovers: deque[float] = deque(maxlen=_MAX_TAKEOVERS)
        self._leaving = asyncio.Event()
        self._busy_at = time.monotonic()
        self._is_retiring = False
        """It has been idle for long enough, and leaves if the backend has no lease for it."""
        self._eviction: StopRequest | None = None

    def attempts(self) -> Iterator[ClaimedAttempt]:
        return (lease.attempt for lease in self._working if lease.attempt)

    def drain(self) -> None:
        """Takes no new work, and makes `run` return once the rest is done."""
        log.info("draining", leases=len(self._leases))
        self._leaving.set()
        self._note_status()

    def evict(self) -> None:
        """Drains, and evicts the running tasks. A second call cuts their grace period short."""
        message = f"the bot {self._settings.name} was stopped"
        self._eviction = StopRequest(
            Attempt.EVICTED,
            message,
            Eviction(cause=Eviction.DRAINED, message=message),
            max_grace_seconds=0 if self._eviction else float("inf"),
            ends_gang=True,
        )
        for lease in self._working:
            lease.stop(self._eviction)
        self.drain()

    def resume(self, attempts: Sequence[ClaimedAttempt]) -> None:
        """Takes over an earlier bot's undelivered attempts, and the session of the last of them.

        Opening a new session first would make the farm give those attempts up.
        """
        if attempts:
            log.info("delivering results from before the restart", count=len(attempts))
            self._session_name, self._is_resuming = attempts[-1].session, True
        for attempt in attempts:
            offer = bots_pb2.Lease(id=attempt.lease_id, placement=attempt.placement)
            lease = LeaseHandler(offer, attempt.session, self._services, attempt)
            self._start(lease)
            if attempt.session == self._session_name:
                self._leases[offer.id] = lease

    async def run(self) -> None:
        tasks = [asyncio.create_task(self._poll()), asyncio.create_task(self._lose_patience())]
        if self._settings.exit_when_idle:
            tasks.append(asyncio.create_task(self._retire_when_idle(self._settings.exit_when_idle)))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await self._abandon_leases()
            for task in self._working.values():
                task.cancel()
            await self._backend.close()

    async def _retire_when_idle(self, seconds: float) -> None:
        """Asks for no more leases. A farewell at once would lose any that is on its way."""
        while not self._leaving.is_set():
            idle_seconds = 0 if self._working or self._leases else time.monotonic() - self._busy_at
            if idle_seconds < seconds:
                await asyncio.sleep(seconds - idle_seconds)
            elif idle_seconds > seconds + _IDLE_PATIENCE_SECONDS:
                self.drain()
            else:
                if self._session_name and not self._is_retiring:
                    self._is_retiring = True
                    self._note_status()
                await asyncio.sleep(min(seconds, 1))
        await asyncio.Future()

    async def _lose_patience(self) -> None:
        """Returns when a bot that is leaving has got nowhere for a while."""
        await self._leaving.wait()
        deadline, before = time.monotonic() + _PATIENCE_SECONDS, None
        while time.monotonic() < deadline:
            await asyncio.sleep(_PATIENCE_SECONDS / 100)
            progress = [lease.delivered_bytes for lease in self._working]
            is_draining = self._working and not self._eviction
            if progress != before or self._commands_running() or is_draining:
                deadline, before = time.monotonic() + _PATIENCE_SECONDS, progress
        log.warning("leaving without the farm's answer", undelivered=len(self._working))

    async def _poll(self) -> None:
        backoff = Backoff("the bot's session")
        while self._session_name or not self._leaving.is_set():
            try:
                if await self._backend.connect():
                    await (self._update() if self._session_name else self._open())
                    backoff.reset()
                else:
                    self._backend.doubt()
                    await backoff.wait("the backend does not answer")
            except grpc.aio.AioRpcError as error:
                if self._session_name and error.code() in _SESSION_OVER:
                    await self._on_session_over(error)
                elif error.code() in RETRIED_CODES or self._backend.is_guess:
                    self._backend.doubt()
                    await backoff.wait(error.details())
                else:
                    raise InputError(f"the farm refused this bot: {error.details()}") from None
        if self._working:
            await asyncio.wait(self._working.values())

    async def _open(self) -> None:
        request = bots_pb2.CreateBotSessionRequest(parent=instance_name(self._settings.pool))
        self._describe(request.bot_session)
        reply = await self._backend.stub.CreateBotSession(
            request, metadata=self._metadata, timeout=_CREATE_TIMEOUT_SECONDS
        )
        self._session_name, self._is_resuming = reply.name, False
        self._busy_at, self._is_retiring = time.monotonic(), False
        if reply.replaced_another:
            self._takeovers.append(time.monotonic())
        log.info("joined", bot=self._settings.name, session=reply.name)
        self._absorb(reply, [])

    async def _update(self) -> None:
        request = bots_pb2.UpdateBotSessionRequest(name=self._session_name)
        session = request.bot_session
        self._describe(session)
        add_entry = session.leases.add
        for name, lease in self._leases.items():
            entry = add_entry()
            entry.CopyFrom(lease.entry)
            entry.id = name
        completed = self._completed[:]
        is_ending = self._leaving.is_set() or self._is_resuming
        is_farewell = is_ending and len(completed) == len(self._leases)
        was_retiring = self._is_retiring
        session.hold = not (is_farewell or was_retiring)
        self._low_water = self._lines.waiting // 2
        call = self._backend.stub.UpdateBotSession(
            request, metadata=self._metadata, timeout=_POLL_TIMEOUT_SECONDS
        )
        if not (reply := await self._pacer.reply_unless_news(call, len(self._leases))):
            return
        self._absorb(reply, completed)
        self._low_water = self._lines.waiting // 2
        if is_farewell and not self._leases:
            self._session_name = ""
        elif was_retiring and self._is_retiring:
            log.info("leaving, as there has been no work", bot=self._settings.name)
            self.drain()
        if self._lines.waiting:
            await self._pacer.rest(asyncio.Event().wait(), len(self._leases))
        else:
            # More leases would only wait for the call under way, which may also bring news.
            await self._pacer.rest(self._services.attempts.until_quiet(), len(self._leases))

    def _describe(self, session: bots_pb2.BotSession) -> None:
        session.name, session.bot_id = self._session_name, self._settings.name
        session.version, session.takes_leases_ahead = VERSION, True
        session.worker.CopyFrom(self._worker)
        session.load.update(self._load.read())
        if self._leaving.is_set():
            session.status, session.status_message = bots_pb2.BOT_TERMINATING, "shutting down"
        elif self._is_resuming and self._session_name:
            session.status = bots_pb2.MAINTENANCE
            session.status_message = "delivering results from before its restart"
        elif self._is_retiring:
            session.status, session.status_message = bots_pb2.MAINTENANCE, "idle, and leaving"
        elif self._health.trouble:
            session.status, session.status_message = bots_pb2.UNHEALTHY, self._health.trouble
        else:
            session.status = bots_pb2.OK

    def _absorb(self, reply: bots_pb2.BotSession, completed: list[LeaseHandler]) -> None:
        """Applies the backend's reply to an update that listed these leases as COMPLETED."""
        leases, listed = self._leases, {offer.id: offer for offer in reply.leases[:]}
        # The backend may offer a task that was given back to the same bot again, at once.
        dropped = {
            lease
            for lease in completed
            if lease.id not in listed
            or (lease.entry.given_back and listed[lease.id].state != bots_pb2.COMPLETED)
        }
        ahead = []
        for name, offer in listed.items():
            lease = leases.get(name)
            if lease is None or lease in dropped:
                lease = leases[name] = LeaseHandler(offer, self._session_name, self._services)
                if not self._accept(lease):
                    ahead.append(lease)
            elif offer.state == bots_pb2.CANCELLED:
                self._revoke(lease, offer.revocation)
        for name in leases.keys() - listed.keys():
            if leases[name] not in dropped:
                self._revoke(leases[name], Revocation(cause=Revocation.ABANDONED))
        # A lease ahead may be behind one that this reply drops.
        self._lines.add(ahead)
        for lease in dropped:
            self._lines.forget(lease)
            if leases[lease.id] is lease:
                del leases[lease.id]
        self._completed = [lease for lease in self._completed if lease not in dropped]

    def _accept(self, lease: LeaseHandler) -> bool:
        """Starts a new lease or gives it back. Returns False if it belongs in a line instead."""
        offer = lease.offer
        is_revoked = offer.state == bots_pb2.CANCELLED
        if self._is_resuming:
            # The earlier bot may have claimed it, so not even a lease ahead can be given back.
            lease.fail(f"bot {self._settings.name} restarted")
        elif offer.behind or (is_revoked and offer.revocation.cause == Revocation.TAKEN_BACK):
            if not (is_revoked or self._leaving.is_set() or self._health.trouble):
                return False
            self._lines.give_back(lease)
            return True
        elif self._eviction:
            lease.stop(self._eviction)
        if is_revoked:
            lease.revoke(stop_for(offer.revocation))
        self._start(lease)
        return True

    def _revoke(self, lease: LeaseHandler, revocation: Revocation) -> None:
        if self._lines.is_waiting(lease):
            self._lines.give_back(lease)
        elif revocation.cause != Revocation.TAKEN_BACK:
            lease.revoke(stop_for(revocation))
            self._lines.give_back_behind(lease)

    def _start(self, lease: LeaseHandler) -> None:
        self._working[lease] = lease.begin()
        self._is_retiring = False

    def _note_completed(self, lease: LeaseHandler) -> None:
        del self._working[lease]
        self._busy_at = time.monotonic()
        if self._leases.get(lease.id) is lease:
            self._completed.append(lease)
        if self._lines.waiting > self._low_water and self._lines.is_busy_after(lease):
            self._pacer.send_soon()
        else:
            self._pacer.send_now()

    def _note_given_back(self, lease: LeaseHandler) -> None:
        self._completed.append(lease)
        self._pacer.send_now()

    def _note_status(self) -> None:
        """A bot whose status changes, for whatever cause, keeps no lease ahead."""
        self._lines.give_back_all()
        self._pacer.send_now()

    async def _on_session_over(self, error: grpc.aio.AioRpcError) -> None:
        log.warning("the session is over; stopping its commands", cause=error.details())
        self._session_name = ""
        await self._abandon_leases()
        since = time.monotonic() - _TAKEOVER_WINDOW_SECONDS
        if sum(moment > since for moment in self._takeovers) == _MAX_TAKEOVERS:
            name = quoted(self._settings.name)
            raise InputError(f"another bot keeps joining as {name}; give each its own --name")

    async def _abandon_leases(self) -> None:
        """Ends every lease's command. The results still go to the service, as late ones."""
        self._lines.give_back_all()
        for lease in self._leases.values():
            self._lines.forget(lease)
        self._leases.clear()
        self._completed.clear()
        for lease in self._working:
            lease.stop(ABANDONED)
        while self._commands_running():
            await asyncio.sleep(_WATCH_SECONDS)

    def _commands_running(self) -> bool:
        return any(lease.command_running for lease in self._working)
