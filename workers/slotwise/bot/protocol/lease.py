"""The life of one lease: claim, run, deliver, complete."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

import structlog
from google.protobuf.message import DecodeError
from google.rpc import code_pb2

from slotwise.bot.addresses import free_port
from slotwise.bot.attempt import AttemptRunner, ClaimedAttempt, StopRequest
from slotwise.bot.output import OutputBudget, OutputQueue
from slotwise.bot.protocol.attempts_client import (
    Append,
    AttemptRefusedError,
    AttemptsClient,
    AwaitGrant,
    Claim,
    Grant,
)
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
_PAYLOAD_TYPE = f"/{TaskPayload.DESCRIPTOR.full_name}"
_FIRST_RECLAIM_SECONDS = 0.01
_MAX_RECLAIM_SECONDS = 0.25
_HEAD_START_SECONDS = 0.5
"""How long an unhealthy bot holds a failed set-up back, so that the backend hears of its status
first. The task's next try would otherwise come straight back here."""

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


_PENDING = bots_pb2.Lease(state=bots_pb2.PENDING)
_ACTIVE = bots_pb2.Lease(state=bots_pb2.ACTIVE)


@lru_cache(maxsize=32)
def _completion(
    settled: bool,
    succeeded: bool | None,
    gang_ready: bool,
    ends_gang: bool,
    error: str,
    code: int,
    refused: bool,
) -> bots_pb2.Lease:
    completion = bots_pb2.Lease(
        state=bots_pb2.COMPLETED,
        settled=settled,
        succeeded=succeeded,
        gang_ready=gang_ready,
        ends_gang=ends_gang,
        refused=refused,
    )
    completion.status.code = code
    completion.result.Pack(TaskResult(bot_internal_error=error))
    return completion


@dataclass(frozen=True, slots=True)
class LeaseServices:
    """The parts of a bot that all of its leases use."""

    attempts: AttemptsClient
    runner: AttemptRunner
    budget: OutputBudget
    health: SetupHealth
    on_news: Callable[[], None]
    pass_room_on: Callable[["LeaseHandler"], None]
    on_completed: Callable[["LeaseHandler"], None]
    address: str = ""


class LeaseHandler:
    """Takes one lease from the backend's offer to its completion."""

    def __init__(
        self,
        offer: bots_pb2.Lease,
        session: str,
        services: LeaseServices,
        recovered: ClaimedAttempt | None = None,
    ) -> None:
        self.id = offer.id
        self.offer = offer
        self.needs_room = True
        self.is_withdrawn = False
        """It was revoked or given back, so no lease may follow it."""
        self._placement = offer.placement
        self._in_gang = len(self._placement.allocation.hosts) > 1
        self._session = session
        self._services = services
        self._attempt = recovered
        self._stop: StopRequest | None = None
        self._refused = False
        self._sender: asyncio.Task[None] | None = None
        self._linger: asyncio.TimerHandle | None = None
        self._announced_scratch_dir = ""
        self._in_runner = False
        self._gang_ready = False
        self.entry = _PENDING
        """How the bot's updates list it, but for its id. Leases share these, so none is altered."""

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
        self.is_withdrawn = True
        if self.entry.state in (bots_pb2.PENDING, bots_pb2.ACTIVE):
            self.entry = bots_pb2.Lease(state=bots_pb2.CANCELLED, gang_ready=self._gang_ready)
            self.stop(stop)
        elif self.command_running and not stop.max_grace_seconds:
            # A forced cancel cuts short the grace that an earlier revocation began.
            self.stop(stop)

    def fail(self, message: str) -> None:
        """Makes a lease that has not begun complete with this error, and with no claim."""
        self.stop(StopRequest(Attempt.BOT_DIED, message, ends_gang=True))

    def give_back(self) -> None:
        """Completes a lease that has not begun."""
        self.entry = bots_pb2.Lease(
            state=bots_pb2.COMPLETED, given_back=True, offer=self.offer.offer
        )
        self.is_withdrawn = True

    def begin(self) -> asyncio.Task[None]:
        """Makes the claim, which goes in the next call, and starts a task that does the rest."""
        if self.entry is _PENDING:
            self.entry = _ACTIVE
        claim = await_grant = None
        if not (self._attempt or self._stop):
            try:
                claim = self._make_claim()
                await_grant = self._services.attempts.claim(claim)
            except DecodeError:
                self.fail("the lease does not hold a Slotwise task")
            except OSError as error:
                self.fail(f"the bot failed: {error!r}")
        return asyncio.create_task(self._work(claim, await_grant))

    def _make_claim(self) -> Claim:
        packed, placement = self.offer.payload, self._placement
        if not packed.type_url.endswith(_PAYLOAD_TYPE):
            raise DecodeError
        payload, token = TaskPayload.FromString(packed.value), os.urandom(16).hex()
        if not self._in_gang:
            return Claim(payload, token, placement)
        meeting_port = 0 if placement.rank else free_port()
        return Claim(payload, token, placement, self._services.address, meeting_port)

    async def _work(self, claim: Claim | None, await_grant: AwaitGrant | None) -> None:
        try:
            if claim and await_grant:
                grant = await await_grant() or await self._claim_again(claim)
                self._attempt = self._attempt_of(claim, grant) if grant else None
            if self._attempt:
                await self._run(self._attempt)
            elif self._stop and self._stop.ends_gang:
                self._complete(error=self._stop.message)
            else:
                self._complete(code=code_pb2.CANCELLED)
        except AttemptRefusedError as error:
            log.info("a claim was refused", lease=self.id, cause=str(error))
            self._complete(error=f"the claim was refused: {error}", refused=not self._attempt)
        except Exception as error:
            log.exception("a lease failed", lease=self.id)
            self._complete(error=f"the bot failed: {error!r}")

    async def _claim_again(self, claim: Claim) -> Grant | None:
        """Repeats the claim until it is granted, or the lease is stopped."""
        grant, delay_seconds = None, _FIRST_RECLAIM_SECONDS
        while not (grant or self._stop):
            await asyncio.sleep(delay_seconds)
            delay_seconds = min(2 * delay_seconds, _MAX_RECLAIM_SECONDS)
            await_grant = self._services.attempts.claim(claim)
            grant = await await_grant()
        return grant

    def _attempt_of(self, claim: Claim, grant: Grant) -> ClaimedAttempt:
        (result, task), payload, placement = grant, claim.payload, self._placement
        output = OutputQueue(self._services.budget, placement.rank, self._on_output)
        attempt = ClaimedAttempt(
            task,
            payload.task_id,
            claim.token,
            result.attempt,
            placement,
            output,
            payload.slice_index,
        )
        attempt.stop, attempt.session, attempt.lease_id = self._stop, self._session, self.id
        if self._in_gang:
            attempt.addresses, attempt.meeting_port = tuple(result.addresses), result.meeting_port
        return attempt

    async def _run(self, attempt: ClaimedAttempt) -> None:
        runs_once = self._in_gang and attempt.task.launch != Task.ALL
        if self._in_gang:
            self._gang_ready = True
            self.entry = bots_pb2.Lease(state=self.entry.state, gang_ready=True)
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
        state = result.state
        succeeded = state == Attempt.SUCCEEDED if state in _OWN_ENDINGS else None
        self._complete(settled=settled, succeeded=succeeded, ends_gang=runs_once or not succeeded)

    async def _run_command(self, attempt: ClaimedAttempt) -> Attempt:
        self._in_runner = True
        try:
            result = await self._services.runner.run(attempt)
        finally:
            self._in_runner = False
        self._services.health.record(result)
        if result.state == Attempt.SETUP_FAILED and self._services.health.trouble:
            await asyncio.sleep(_HEAD_START_SECONDS)
        return result

    async def _stand_by(self, attempt: ClaimedAttempt) -> None:
        """Keeps this host's slots for a gang whose command runs on another host."""
        if await attempt.wait_for_relay():
            result = await self._run_command(attempt)
            attempt.why_not_run, attempt.command_ended = result.message, True
        stop = await attempt.stopped()
        if stop.ends_gang:
            self._complete(settled=await self._deliver(attempt, stop.result()), ends_gang=True)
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
        chunks = output.offer() if output.unsent_bytes else []
        if not output.offered_all:
            await self._send_output(attempt)
            chunks = []
        if self._refused:
            return False
        result.output_truncated = output.truncated
        try:
            await self._services.attempts.report(attempt.ref(), result, chunks, self._pass_room_on)
        except AttemptRefusedError as error:
            log.warning("a result was refused", task=attempt.task_id, cause=str(error))
            return False
        return True

    def _pass_room_on(self) -> None:
        if self.needs_room:
            self.needs_room = False
            self._services.pass_room_on(self)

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

    def _complete(
        self,
        *,
        settled: bool = False,
        succeeded: bool | None = None,
        ends_gang: bool = False,
        error: str = "",
        code: int = code_pb2.OK,
        refused: bool = False,
    ) -> None:
        ends_gang = self._in_gang and (ends_gang or bool(error))
        self.entry = _completion(
            settled, succeeded, self._gang_ready, ends_gang, error, code, refused
        )
        if self._attempt:
            self._attempt.close()
        # The attempt points back here, and without the cycle both are freed at once.
        self._attempt = None
        self._pass_room_on()
        self._services.on_completed(self)
