"""The life of one relay on a bot."""

import asyncio
import os
from collections.abc import Callable

import structlog

from slotwise.bot.attempt import ClaimedAttempt, StopRequest
from slotwise.bot.keeper import wire
from slotwise.bot.relays import carrying
from slotwise.bot.relays.link import HungUpError, Link
from slotwise.bot.relays.tether import Tether
from slotwise.common.relays import ALREADY_ATTACHED
from slotwise.v1.relays_pb2 import BotFrame, RelayTarget
from slotwise.v1.task_pb2 import Attempt

log = structlog.get_logger()

MAX_RELAYS = 256
"""The limit on the relays that are open to one member of an attempt."""

_LOOK_AGAIN_SECONDS = 0.01
_CLIENT_LOST = StopRequest(Attempt.FAILED, "the relay that carried its input broke", ends_gang=True)


class _RefusedError(Exception):
    """The target can't be reached. The message is for the client."""


class Relay:
    def __init__(self, attempt: ClaimedAttempt, target: RelayTarget, link: Link) -> None:
        self._attempt = attempt
        self._target = target
        self._link = link
        self._feeds_command = False
        """The task's own command depends on this relay for input that is yet to come."""

    async def run(self) -> None:
        """Returns when the call is over. If the client left first, the target is hung up on."""
        self._attempt.open_relays += 1
        serving = asyncio.create_task(self._serve())
        try:
            await self._link.listen()
        finally:
            serving.cancel()
            await asyncio.wait([serving])
            self._attempt.open_relays -= 1

    async def _serve(self) -> None:
        try:
            await self._link.send(BotFrame(end=await self._outcome()))
        except* HungUpError:
            pass
        except* Exception:
            log.exception("a relay failed", task=self._attempt.task_id)
            self._link.break_off()

    async def _outcome(self) -> BotFrame.End:
        tether = None
        try:
            if self._attempt.open_relays > MAX_RELAYS:
                raise _RefusedError(f"the limit is {MAX_RELAYS} relays to a task on one host")
            if self._target.resumption.frames_received:
                raise _RefusedError("the process that the relay led to is gone")
            tether = Tether()
            match self._target.WhichOneof("kind"):
                case "port":
                    return await self._to_port(tether)
                case "command":
                    return await self._to_command(tether)
                case _:
                    return await self._to_process(tether)
        except (_RefusedError, OSError) as error:
            return BotFrame.End(error=str(error))
        finally:
            if self._feeds_command:
                self._attempt.request_stop(_CLIENT_LOST)
            if tether:
                await tether.close()

    async def _to_process(self, tether: Tether) -> BotFrame.End:
        has_terminal = self._target.HasField("terminal")
        await self._ask_keeper(tether, self._start_request(has_terminal))
        await self._say_started()
        return await carrying.carry_process(self._link, tether, has_terminal=has_terminal)

    async def _to_port(self, tether: Tether) -> BotFrame.End:
        await self._ask_keeper(tether, wire.MakeSockets())
        try:
            connection = await carrying.connect(tether, self._target.port)
        except OSError as error:
            cause = os.strerror(error.errno or 0)
            raise _RefusedError(f"cannot connect to port {self._target.port}: {cause}") from None
        with connection:
            await self._say_started()
            return await carrying.carry_port(self._link, tether, connection)

    async def _to_command(self, tether: Tether) -> BotFrame.End:
        attempt = self._attempt
        if not attempt.is_interactive:
            raise _RefusedError("that command takes no input; use exec to start another")
        if attempt.client_input:
            raise _RefusedError(ALREADY_ATTACHED)
        self._feeds_command = True
        attempt.client_input = tether.keepers_end, self._start_request(attempt.task.tty)
        attempt.has_relay.set()
        try:
            # The runner closes it when the keeper has its copy.
            await self._until(lambda: tether.keepers_end.fileno() < 0)
            await self._await_start(tether)
        except _RefusedError:
            self._feeds_command = False
            raise
        await self._say_started()
        end = await carrying.carry_process(self._link, tether, has_terminal=attempt.task.tty)
        self._feeds_command = False
        return end

    def _start_request(self, has_terminal: bool) -> wire.StartProcess:
        process, terminal = self._target.process, self._target.terminal
        env = {"TERM": terminal.type or "dumb"} if has_terminal else {}
        size = carrying.rows_and_columns(terminal.size) if has_terminal else None
        return wire.StartProcess(list(process.command), env | dict(process.env), size)

    async def _ask_keeper(self, tether: Tether, request: wire.WithTether) -> None:
        attempt = self._attempt
        if attempt.stands_by:
            attempt.has_relay.set()
        await self._until(
            lambda: bool(attempt.processes and attempt.processes.offer(tether.keepers_end, request))
        )
        await self._await_start(tether)

    async def _await_start(self, tether: Tether) -> None:
        match await tether.receive():
            case wire.NotStarted(error=error):
                raise _RefusedError(error)
            case None:
                # The keeper has let go, and the attempt will soon say why.
                await self._until(lambda: False)
        if not tether.descriptors:
            raise _RefusedError("the bot has too many open files")

    async def _until(self, is_ready: Callable[[], bool]) -> None:
        """Waits while the attempt is set up, which may include fetching its inputs."""
        while not is_ready():
            if self._attempt.command_ended or self._attempt.is_closed:
                raise _RefusedError(self._attempt.why_not_run or carrying.ATTEMPT_ENDED)
            await asyncio.sleep(_LOOK_AGAIN_SECONDS)

    async def _say_started(self) -> None:
        await self._link.send(BotFrame(started=self._attempt.number))
