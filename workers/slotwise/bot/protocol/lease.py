"""The life of one lease: claim, run, deliver, complete."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import structlog
from google.protobuf.any_pb2 import Any
from google.protobuf.message import DecodeError
from google.rpc import code_pb2

from slotwise.bot.addresses import free_port
from slotwise.bot.attempt import AttemptRunner, ClaimedAttempt, StopRequest
from slotwise.bot.output import OutputBudget, OutputQueue
from slotwise.bot.protocol.attempts_client import (
    Append,
    AttemptRefusedError,
    AttemptsClient,
    Claim,
    Report,
)
from slotwise.bot.protocol.cohorts import Cohorts
from slotwise.bot.protocol.health import SetupHealth
from slotwise.remoteworkers import bots_pb2
from slotwise.v1.payload_pb2 import TaskPayload, TaskResult
from slotwise.v1.scheduling_pb2 import Revocation
from slotwise.v1.task_pb2 import Attempt, Task

log = structlog.get_logger()

LOST_GRACE_SECONDS = 5.0
"""The longest grace for an abandoned command, whose slots another task may already have."""

# Output waits this long for more, or for the result.
_LINGER_SECONDS = 0.05
_OWN_ENDINGS = (Attempt.SUCCEEDED, Attempt.FAILED, Attempt.TIMED_OUT, Attempt.SETUP_FAILED)
_MAX_BYTES_WITH_RESULT = 2**16
_FIRST_RECLAIM_SECONDS = 0.01
_MAX_RECLAIM_SECONDS = 0.25

ABANDONED = StopRequest(
    Attempt.BOT_DIED, "the farm gave up on this attempt", max_grace_seconds=LOST_GRACE_SECONDS
)
_STOPS = {
    Revocation.GANG_ENDED: StopRequest(Attempt.CANCELLED, "another member ended the gang"),
    Revocation.PEER_LOST: StopRequest(Attempt.BOT_DIED, "another member of the gang was lost"),
    Revocation.ABANDONED: ABANDONED,
}


def stop_for(revocation: Revocation) -> StopRequest:
    stop = _STOPS.get(revocation.cause, StopRequest(Attempt.CANCELLED))
    if revocation.cause == Revocation.EVICTED:
        stop = StopRequest(Attempt.EVICTED, revocation.eviction.message, revocation.eviction)
    return replace(stop, max_grace_seconds=0) if revocation.force else stop


def _packed(result: TaskResult) -> Any:
    packed = Any()
    packed.Pack(result)
    return packed


_NO_ERROR = _packed(TaskResult())


@dataclass(frozen=True, slots=True)
class LeaseServices:
    """The parts of a bot that all of its leases use."""

    attempts: AttemptsClient
    runner: AttemptRunner
    budget: OutputBudget
    health: SetupHealth
    on_news: Callable[[], None]
    address: str = ""
    cohorts: Cohorts = field(default_factory=Cohorts)


class LeaseHandler:
    """Takes one lease from the backend's offer to its completion."""

    def __init__(
        self,
        offer: bots_pb2.Lease,
        session: str,
        services: LeaseServices,
        recovered: ClaimedAttempt | None = None,
    ) -> None:
        self._offer = offer
        self._session = session
        self._services = services
        self._attempt = recovered
        self._stop: StopRequest | None = None
        self._refused = False
        self._sender: asyncio.Task[None] | None = None
        self._linger: asyncio.TimerHandle | None = None
        self._announced_scratch_dir = ""
        self._in_runner = False
        self.entry = bots_pb2.Lease(id=offer.id, state=bots_pb2.ACTIVE)
        """The lease as the bot's next update will describe it."""

    @property
    def attempt(self) -> ClaimedAttempt | None:
        return self._attempt

    @property
    def command_running(self) -> bool:
        return self._in_runner and self._attempt is not None and not self._attempt.command_ended

    @property
    def delivered_bytes(self) -> int:
        return self._attempt.delivered_bytes if self._attempt else 0

    def stop(self, stop: StopRequest) -> None:
        self._stop = self._stop or stop
        if self._attempt:
            self._attempt.request_stop(stop)

    def revoke(self, stop: StopRequest) -> None:
        if self.entry.state == bots_pb2.ACTIVE:
            self.entry.state = bots_pb2.CANCELLED
            self.stop(stop)
        elif self.command_running and not stop.max_grace_seconds:
            # A forced cancel cuts short the grace that an earlier revocation began.
            self.stop(stop)

    async def work(self) -> None:
        try:
            if attempt := self._attempt or await self._claim():
                await self._run(attempt)
            else:
                self._complete_unclaimed()
        except AttemptRefusedError as error:
            log.info("a claim was refused", lease=self.entry.id, cause=str(error))
            self._complete(error=f"the claim was refused: {error}")
        except DecodeError:
            self._complete(error="the lease does not hold a Slotwise task")
        except Exception as error:
            log.exception("a lease failed", lease=self.entry.id)
            self._complete(error=f"the bot failed: {error!r}")

    async def _claim(self) -> ClaimedAttempt | None:
        """Claims the task. Returns None if the lease is stopped before the claim is granted."""
        payload, placement = TaskPayload(), self._offer.placement
        if not self._offer.payload.Unpack(payload):
            raise DecodeError
        token = os.urandom(16).hex()
        claim = Claim(payload=payload, attempt_token=token)
        if self._offer.HasField("placement"):
            claim.placement.CopyFrom(placement)
        if len(placement.allocation.hosts) > 1:
            claim.address = self._services.address
            claim.meeting_port = 0 if placement.rank else free_port()
        if self._stop:
            return None
        delay_seconds = _FIRST_RECLAIM_SECONDS
        while not (granted := await self._services.attempts.claim(claim)):
            if self._stop:
                return None
            await asyncio.sleep(delay_seconds)
            delay_seconds = min(2 * delay_seconds, _MAX_RECLAIM_SECONDS)
        output = OutputQueue(self._services.budget, placement.rank, self._on_output)
        grant, task = granted
        attempt = self._attempt = ClaimedAttempt(
            task, payload.task_id, token, grant.attempt, placement, output, payload.slice_index
        )
        attempt.addresses, attempt.meeting_port = tuple(grant.addresses), grant.meeting_port
        attempt.stop, attempt.session, attempt.lease_id = self._stop, self._session, self.entry.id
        return attempt

    async def _run(self, attempt: ClaimedAttempt) -> None:
        in_gang = len(attempt.placement.allocation.hosts) > 1
        runs_once = in_gang and attempt.task.launch != Task.ALL
        if in_gang:
            self.entry.gang_ready = True
            self._services.on_news()
        attempt.stands_by = runs_once and attempt.placement.rank > 0
        if attempt.stands_by:
            await self._stand_by(attempt)
            return
        if attempt.stop and not attempt.command_ended:
            result = attempt.stop.result()
        else:
            result = await self._run_command(attempt)
        settled = await self._deliver(attempt, result)
        if result.state in _OWN_ENDINGS:
            self.entry.succeeded = result.state == Attempt.SUCCEEDED
        self.entry.ends_gang = runs_once or (in_gang and result.state != Attempt.SUCCEEDED)
        self._complete(settled=settled)

    async def _run_command(self, attempt: ClaimedAttempt) -> Attempt:
        cohort = self._services.cohorts.join()
        self._in_runner = True
        try:
            result = await self._services.runner.run(attempt)
        finally:
            self._in_runner = False
        self._services.health.record(result)
        await cohort.finish()
        return result

    async def _stand_by(self, attempt: ClaimedAttempt) -> None:
        """Keeps this host's slots for a gang whose command runs on another host."""
        if await attempt.wait_for_relay():
            result = await self._run_command(attempt)
            attempt.why_not_run, attempt.command_ended = result.message, True
        stop = await attempt.stopped()
        self.entry.ends_gang = stop.ends_gang
        if stop.ends_gang:
            self._complete(settled=await self._deliver(attempt, stop.result()))
        else:
            self._complete(settled=stop.state == Attempt.CANCELLED)

    async def _deliver(self, attempt: ClaimedAttempt, result: Attempt) -> bool:
        """Sends the rest of the output and the result. Returns whether the service took them."""
        output = attempt.output
        if self._linger:
            self._linger.cancel()
        if self._sender:
            await self._sender
        if output.unsent_bytes > _MAX_BYTES_WITH_RESULT:
            await self._send_output(attempt)
        chunks = output.offer()
        if not output.offered_all:
            await self._send_output(attempt)
            chunks = []
        if self._refused:
            return False
        result.output_truncated = output.truncated
        try:
            await self._services.attempts.report(
                Report(attempt=attempt.ref(), result=result, chunks=chunks)
            )
        except AttemptRefusedError as error:
            log.warning("a result was refused", task=attempt.task_id, cause=str(error))
            return False
        return True

    def _on_output(self) -> None:
        if not (self._linger or self._sender):
            self._linger = asyncio.get_running_loop().call_later(
                _LINGER_SECONDS, self._start_sender
            )

    def _start_sender(self) -> None:
        assert self._attempt
        self._linger = None
        self._sender = asyncio.create_task(self._send_output(self._attempt))

    async def _send_output(self, attempt: ClaimedAttempt) -> None:
        output = attempt.output
        try:
            while output.unsent_bytes or output.scratch_dir != self._announced_scratch_dir:
                await self._append(attempt)
                if output.unsent_bytes < _MAX_BYTES_WITH_RESULT and self.command_running:
                    await asyncio.sleep(_LINGER_SECONDS)
        except AttemptRefusedError as error:
            log.warning("output was refused", task=attempt.task_id, cause=str(error))
            self._refused = True
            output.close()
        finally:
            self._sender = None

    async def _append(self, attempt: ClaimedAttempt) -> None:
        output = attempt.output
        append = Append(attempt=attempt.ref(), chunks=output.offer())
        if output.scratch_dir != self._announced_scratch_dir:
            append.scratch_dir = self._announced_scratch_dir = output.scratch_dir
        # Where the chunks are cut depends on timing, and a later bot must send the same ones.
        output.tell_position()
        while attempt.is_position_unsent():
            await asyncio.sleep(_LINGER_SECONDS)
        try:
            await self._services.attempts.append(append)
        except AttemptRefusedError:
            if append.attempt.even_if_late:
                raise
            log.warning("the farm gave up on an attempt; stopping it", task=attempt.task_id)
            attempt.is_given_up = True
            self.stop(ABANDONED)
        else:
            attempt.delivered_bytes += sum(len(chunk.data) for chunk in append.chunks)
            output.confirm()

    def _complete_unclaimed(self) -> None:
        if self._stop and self._stop.ends_gang:
            self._complete(error=self._stop.message)
        else:
            self._complete(code=code_pb2.CANCELLED)

    def _complete(self, *, settled: bool = False, error: str = "", code: int = code_pb2.OK) -> None:
        entry = self.entry
        entry.state, entry.settled, entry.status.code = bots_pb2.COMPLETED, settled, code
        entry.result.CopyFrom(_packed(TaskResult(bot_internal_error=error)) if error else _NO_ERROR)
        if error and len(self._offer.placement.allocation.hosts) > 1:
            entry.ends_gang = True
        if self._attempt:
            self._attempt.close()
        # The attempt points back here, and without the cycle both are freed at once.
        self._attempt = None
        self._services.on_news()
