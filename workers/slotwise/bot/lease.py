"""The life of one lease: claim, run, deliver, complete."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import structlog
from google.protobuf.any_pb2 import Any
from google.protobuf.message import DecodeError
from google.rpc import code_pb2

from slotwise.bot.attempts import Append, Attempts, Claim, RefusedError, Report
from slotwise.bot.cohorts import Cohorts
from slotwise.bot.health import Health
from slotwise.bot.job import Job, Runner, Stop
from slotwise.bot.output import Output, Spool
from slotwise.remoteworkers import bots_pb2
from slotwise.v1.payload_pb2 import TaskPayload, TaskResult
from slotwise.v1.scheduling_pb2 import Revocation
from slotwise.v1.task_pb2 import Attempt, Task

log = structlog.get_logger()

LOST_GRACE_SECONDS = 5.0
"""For a command whose room may already have been given to another."""

# Output waits this long for more, or for the result.
_LINGER_SECONDS = 0.05
_MAX_BYTES_WITH_RESULT = 2**16
_FIRST_RECLAIM_SECONDS = 0.01
_MAX_RECLAIM_SECONDS = 0.25

ABANDONED = Stop(
    Attempt.BOT_DIED, "the farm gave up on this attempt", max_grace_seconds=LOST_GRACE_SECONDS
)
_STOPS = {
    Revocation.GANG_ENDED: Stop(Attempt.CANCELLED, "another member ended the gang"),
    Revocation.PEER_LOST: Stop(Attempt.BOT_DIED, "another member of the gang was lost"),
    Revocation.ABANDONED: ABANDONED,
}


def stop_for(revocation: Revocation) -> Stop:
    stop = _STOPS.get(revocation.cause, Stop(Attempt.CANCELLED))
    if revocation.cause == Revocation.EVICTED:
        stop = Stop(Attempt.EVICTED, revocation.eviction.message, revocation.eviction)
    return replace(stop, max_grace_seconds=0) if revocation.force else stop


def _packed(result: TaskResult) -> Any:
    packed = Any()
    packed.Pack(result)
    return packed


_NO_ERROR = _packed(TaskResult())


@dataclass(frozen=True, slots=True)
class Context:
    """What all of a bot's leases share."""

    attempts: Attempts
    runner: Runner
    spool: Spool
    health: Health
    on_news: Callable[[], None]
    cohorts: Cohorts = field(default_factory=Cohorts)


class HeldLease:
    def __init__(
        self, offer: bots_pb2.Lease, session: str, context: Context, recovered: Job | None = None
    ) -> None:
        self._offer = offer
        self._session = session
        self._context = context
        self._job = recovered
        self._stop: Stop | None = None
        self._refused = False
        self._sender: asyncio.Task[None] | None = None
        self._linger: asyncio.TimerHandle | None = None
        self._announced_scratch_dir = ""
        self._in_runner = False
        self.entry = bots_pb2.Lease(id=offer.id, state=bots_pb2.ACTIVE)
        """What the next update says of it."""

    @property
    def command_running(self) -> bool:
        return self._in_runner and self._job is not None and not self._job.command_ended

    @property
    def delivered_bytes(self) -> int:
        return self._job.delivered_bytes if self._job else 0

    def stop(self, stop: Stop) -> None:
        self._stop = self._stop or stop
        if self._job:
            self._job.request_stop(stop)

    def revoke(self, stop: Stop) -> None:
        if self.entry.state == bots_pb2.ACTIVE:
            self.entry.state = bots_pb2.CANCELLED
            self.stop(stop)
        elif self.command_running and not stop.max_grace_seconds:
            # A forced cancel cuts short the grace that an earlier revocation began.
            self.stop(stop)

    async def work(self) -> None:
        try:
            if job := self._job or await self._claim():
                await self._run(job)
            else:
                self._complete_unclaimed()
        except RefusedError as error:
            log.info("a claim was refused", lease=self.entry.id, cause=str(error))
            self._complete(error=f"the claim was refused: {error}")
        except DecodeError:
            self._complete(error="the lease does not hold a Slotwise task")
        except Exception as error:
            log.exception("a lease failed", lease=self.entry.id)
            self._complete(error=f"the bot failed: {error!r}")

    async def _claim(self) -> Job | None:
        """None if the lease was stopped before the command was released."""
        payload, placement = TaskPayload(), self._offer.placement
        if not self._offer.payload.Unpack(payload):
            raise DecodeError
        token = os.urandom(16).hex()
        claim = Claim(payload=payload, attempt_token=token)
        if self._offer.HasField("placement"):
            claim.placement.CopyFrom(placement)
        if self._stop:
            return None
        delay_seconds = _FIRST_RECLAIM_SECONDS
        while not (granted := await self._context.attempts.claim(claim)):
            if self._stop:
                return None
            await asyncio.sleep(delay_seconds)
            delay_seconds = min(2 * delay_seconds, _MAX_RECLAIM_SECONDS)
        output = Output(self._context.spool, placement.rank, self._on_output)
        job = self._job = Job(granted[1], payload.task_id, token, granted[0], placement, output)
        job.stop, job.session, job.lease_id = self._stop, self._session, self.entry.id
        return job

    async def _run(self, job: Job) -> None:
        in_gang = len(job.placement.allocation.hosts) > 1
        runs_once = in_gang and job.task.launch != Task.ALL
        if in_gang:
            self.entry.gang_ready = True
            self._context.on_news()
        if runs_once and job.placement.rank:
            await self._hold(job)
            return
        if job.stop and not job.command_ended:
            result = job.stop.result()
        else:
            result = await self._run_command(job)
        settled = await self._deliver(job, result)
        self.entry.ends_gang = runs_once or (in_gang and result.state != Attempt.SUCCEEDED)
        self._complete(settled=settled)

    async def _run_command(self, job: Job) -> Attempt:
        cohort = self._context.cohorts.join()
        self._in_runner = True
        try:
            result = await self._context.runner.run(job)
        finally:
            self._in_runner = False
        self._context.health.record(result)
        await cohort.finish()
        return result

    async def _hold(self, job: Job) -> None:
        """Keeps this host for a command that runs on another."""
        stop = await job.stopped()
        self.entry.ends_gang = stop.ends_gang
        if stop.ends_gang:
            self._complete(settled=await self._deliver(job, stop.result()))
        else:
            self._complete(settled=stop.state == Attempt.CANCELLED)

    async def _deliver(self, job: Job, result: Attempt) -> bool:
        """Whether the service took the result."""
        output = job.output
        if self._linger:
            self._linger.cancel()
        if self._sender:
            await self._sender
        if output.unsent_bytes > _MAX_BYTES_WITH_RESULT:
            await self._send_output(job)
        chunks = output.offer()
        if not output.offered_all:
            await self._send_output(job)
            chunks = []
        if self._refused:
            return False
        result.output_truncated = output.truncated
        try:
            await self._context.attempts.report(
                Report(attempt=job.ref(), result=result, chunks=chunks)
            )
        except RefusedError as error:
            log.warning("a result was refused", task=job.task_id, cause=str(error))
            return False
        return True

    def _on_output(self) -> None:
        if not (self._linger or self._sender):
            self._linger = asyncio.get_running_loop().call_later(
                _LINGER_SECONDS, self._start_sender
            )

    def _start_sender(self) -> None:
        assert self._job
        self._linger = None
        self._sender = asyncio.create_task(self._send_output(self._job))

    async def _send_output(self, job: Job) -> None:
        output = job.output
        try:
            while output.unsent_bytes or output.scratch_dir != self._announced_scratch_dir:
                await self._append(job)
                if output.unsent_bytes < _MAX_BYTES_WITH_RESULT and self.command_running:
                    await asyncio.sleep(_LINGER_SECONDS)
        except RefusedError as error:
            log.warning("output was refused", task=job.task_id, cause=str(error))
            self._refused = True
            output.close()
        finally:
            self._sender = None

    async def _append(self, job: Job) -> None:
        output = job.output
        append = Append(attempt=job.ref(), chunks=output.offer())
        if output.scratch_dir != self._announced_scratch_dir:
            append.scratch_dir = self._announced_scratch_dir = output.scratch_dir
        # Where the chunks are cut depends on timing, and a later bot must send the same ones.
        output.tell_position()
        while job.is_position_unsent():
            await asyncio.sleep(_LINGER_SECONDS)
        try:
            await self._context.attempts.append(append)
        except RefusedError:
            if append.attempt.even_if_late:
                raise
            log.warning("the farm gave up on an attempt; stopping it", task=job.task_id)
            job.is_given_up = True
            self.stop(ABANDONED)
        else:
            job.delivered_bytes += sum(len(chunk.data) for chunk in append.chunks)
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
        if self._job:
            self._job.close()
        # The job points back here, and without the cycle both are freed at once.
        self._job = None
        self._context.on_news()
