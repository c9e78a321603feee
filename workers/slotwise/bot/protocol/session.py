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
from slotwise.bot.protocol.book import LeaseBook
from slotwise.bot.protocol.health import SetupHealth
from slotwise.bot.protocol.pacing import UpdatePacer
from slotwise.bot.retries import RETRIED_CODES, Backoff
from slotwise.bot.settings import BotSettings
from slotwise.common.channels import bearer
from slotwise.common.errors import InputError, quoted
from slotwise.common.ids import instance_name
from slotwise.common.version import VERSION
from slotwise.remoteworkers import bots_pb2
from slotwise.remoteworkers.worker_pb2 import Worker
from slotwise.v1.scheduling_pb2 import Eviction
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
        self._attempts = AttemptsClient(api, settings)
        self._health = SetupHealth(runner, self._note_status)
        self._leases = LeaseBook(
            self._attempts,
            runner,
            budget or OutputBudget(),
            self._health,
            self._pacer,
            settings.address,
        )
        self._session_name = ""
        self._takeovers: deque[float] = deque(maxlen=_MAX_TAKEOVERS)
        self._leaving = asyncio.Event()
        self._is_retiring = False
        """It has been idle for long enough, and leaves if the backend has no lease for it."""

    @property
    def _is_resuming(self) -> bool:
        """Whether the session is an earlier bot's, kept only until its results are delivered."""
        return bool(self._leases.restart_error)

    def attempts(self) -> Iterator[ClaimedAttempt]:
        return (lease.attempt for lease in self._leases.working if lease.attempt)

    def drain(self) -> None:
        """Takes no new work, and makes `run` return once the rest is done."""
        log.info("draining", leases=len(self._leases.listed))
        self._leaving.set()
        self._note_status()

    def evict(self) -> None:
        """Drains, and evicts the running tasks. A second call cuts their grace period short."""
        message = f"the bot {self._settings.name} was stopped"
        self._leases.eviction = StopRequest(
            Attempt.EVICTED,
            message,
            Eviction(cause=Eviction.DRAINED, message=message),
            max_grace_seconds=0 if self._leases.eviction else float("inf"),
            ends_gang=True,
        )
        for lease in self._leases.working:
            lease.stop(self._leases.eviction)
        self.drain()

    def resume(self, attempts: Sequence[ClaimedAttempt]) -> None:
        """Takes over an earlier bot's undelivered attempts, and the session of the last of them.

        Opening a new session first would make the farm give those attempts up.
        """
        if attempts:
            log.info("delivering results from before the restart", count=len(attempts))
            self._session_name = attempts[-1].session
            self._leases.restart_error = f"bot {self._settings.name} restarted"
        for attempt in attempts:
            self._leases.resume(attempt, self._session_name)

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
            for task in self._leases.working.values():
                task.cancel()
            await self._backend.close()

    async def _retire_when_idle(self, seconds: float) -> None:
        """Asks for no more leases. A farewell at once would lose any that is on its way."""
        while not self._leaving.is_set():
            is_busy = self._leases.working or self._leases.listed
            idle_seconds = 0 if is_busy else time.monotonic() - self._leases.busy_at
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
            progress = [lease.delivered_bytes for lease in self._leases.working]
            is_draining = self._leases.working and not self._leases.eviction
            if progress != before or self._commands_running() or is_draining:
                deadline, before = time.monotonic() + _PATIENCE_SECONDS, progress
        log.warning("leaving without the farm's answer", undelivered=len(self._leases.working))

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
        if self._leases.working:
            await asyncio.wait(self._leases.working.values())

    async def _open(self) -> None:
        request = bots_pb2.CreateBotSessionRequest(parent=instance_name(self._settings.pool))
        self._describe(request.bot_session)
        reply = await self._backend.stub.CreateBotSession(
            request, metadata=self._metadata, timeout=_CREATE_TIMEOUT_SECONDS
        )
        self._session_name, self._leases.restart_error = reply.name, ""
        self._leases.busy_at, self._is_retiring = time.monotonic(), False
        if reply.replaced_another:
            self._takeovers.append(time.monotonic())
        log.info("joined", bot=self._settings.name, session=reply.name)
        self._leases.absorb(reply, self._session_name, [])

    async def _update(self) -> None:
        request = bots_pb2.UpdateBotSessionRequest(name=self._session_name)
        session = request.bot_session
        self._describe(session)
        leases = self._leases
        completed = leases.list_in(session)
        is_ending = self._leaving.is_set() or self._is_resuming
        is_farewell = is_ending and len(completed) == len(leases.listed)
        was_retiring = self._is_retiring
        session.hold = not (is_farewell or was_retiring)
        call = self._backend.stub.UpdateBotSession(
            request, metadata=self._metadata, timeout=_POLL_TIMEOUT_SECONDS
        )
        if not (reply := await self._pacer.reply_unless_news(call, len(leases.listed))):
            return
        leases.absorb(reply, self._session_name, completed)
        if leases.working:
            self._is_retiring = False
        if is_farewell and not leases.listed:
            self._session_name = ""
        elif was_retiring and self._is_retiring:
            log.info("leaving, as there has been no work", bot=self._settings.name)
            self.drain()
        # Leases ahead keep the bot busy. Without them, more leases would only wait for the API.
        until = asyncio.Event().wait() if leases.lines.waiting else self._attempts.until_quiet()
        await self._pacer.rest(until, len(leases.listed))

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

    def _note_status(self) -> None:
        self._leases.takes_leases_ahead = not (self._leaving.is_set() or self._health.trouble)
        if not self._leases.takes_leases_ahead:
            self._leases.lines.give_back_all()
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
        self._leases.abandon()
        while self._commands_running():
            await asyncio.sleep(_WATCH_SECONDS)

    def _commands_running(self) -> bool:
        return any(lease.command_running for lease in self._leases.working)
