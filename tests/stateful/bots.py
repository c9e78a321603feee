"""Bots that follow the protocol one message at a time, and only pretend to run commands."""

import secrets
from dataclasses import dataclass, field

import grpc

from slotwise.common.task_versions import TASK_VERSION
from slotwise.remoteworkers import bots_pb2
from slotwise.v1 import attempts_pb2
from slotwise.v1.payload_pb2 import TaskPayload, TaskResult
from slotwise.v1.scheduling_pb2 import Revocation
from slotwise.v1.task_pb2 import Attempt, OutputChunk

SLOTS = 2

_OUTCOMES = [Attempt.SUCCEEDED] * 3 + [Attempt.FAILED, Attempt.TIMED_OUT, Attempt.SETUP_FAILED]
_STOPPED_AS = {Revocation.CANCELLED: Attempt.CANCELLED, Revocation.EVICTED: Attempt.EVICTED}


@dataclass
class Run:
    lease: bots_pb2.Lease
    payload: TaskPayload
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    attempt: int = 0
    result: Attempt | None = None
    revocation: Revocation | None = None
    completed: bool = False
    settled: bool = False
    before: "Run | None" = None
    """For a lease ahead, the one whose room it takes over."""
    claim_sent: bool = False
    given_back: bool = False

    @property
    def waiting(self):
        return bool(self.lease.behind) and not (self.claim_sent or self.completed)

    @property
    def has_left_its_room(self):
        return self.completed or self.result is not None

    @property
    def executing(self):
        return bool(self.attempt and self.result is None and not self.completed)

    @property
    def host(self):
        return self.lease.placement.allocation.hosts[self.lease.placement.rank]

    def report(self):
        state = bots_pb2.CANCELLED if self.revocation else bots_pb2.ACTIVE
        if self.waiting:
            return bots_pb2.Lease(id=self.lease.id, state=bots_pb2.PENDING)
        if self.given_back:
            return bots_pb2.Lease(
                id=self.lease.id, state=bots_pb2.COMPLETED, given_back=True, offer=self.lease.offer
            )
        lease = bots_pb2.Lease(id=self.lease.id, state=state, gang_ready=bool(self.attempt))
        if self.completed:
            lease.state, lease.settled, lease.ends_gang = bots_pb2.COMPLETED, self.settled, True
            lease.result.Pack(TaskResult())
        return lease


class Bot:
    def __init__(self, name, world):
        self.name = name
        self.runs = {}
        self.polls_to_miss = 0
        """While it has some, it is cut off, and its commands run on."""
        self._world = world
        self._session = None
        self._takes_leases_ahead = False

    async def restart(self):
        """Its commands die with it."""
        self.runs = {}
        self._takes_leases_ahead = self._world.random.random() < 0.9
        wanted = bots_pb2.BotSession(bot_id=self.name, status=bots_pb2.OK)
        wanted.takes_leases_ahead = self._takes_leases_ahead
        wanted.worker.capacities["slots"] = SLOTS
        request = bots_pb2.CreateBotSessionRequest(parent="pools/default", bot_session=wanted)
        self._session = (await self._world.call_backend("CreateBotSession", request)).name

    async def poll(self):
        if self.polls_to_miss:
            self.polls_to_miss -= 1
            return
        # Like the real bot it sets `hold`, so that its CANCELLED means "still stopping".
        request = bots_pb2.UpdateBotSessionRequest(name=self._session, bot_session={"hold": True})
        request.bot_session.takes_leases_ahead = self._takes_leases_ahead
        request.bot_session.leases.extend(run.report() for run in self.runs.values())
        listed = [(one.id, one.state) for one in request.bot_session.leases]
        try:
            reply = await self._world.network.send(
                f"{self.name} polls with {listed}",
                lambda: self._world.call_backend("UpdateBotSession", request),
            )
        except grpc.aio.AioRpcError as error:
            assert error.code() is grpc.StatusCode.FAILED_PRECONDITION, error
            await self.restart()
            return
        if reply is None:
            return
        dropped = {name: run for name, run in self.runs.items() if run.completed}
        self.runs = {name: run for name, run in self.runs.items() if not run.completed}
        for lease in reply.leases:
            if lease.state == bots_pb2.PENDING and lease.id not in self.runs:
                run = Run(lease, TaskPayload.FromString(lease.payload.value))
                run.before = self.runs.get(lease.behind) or dropped.get(lease.behind)
                self.runs[lease.id] = run
            elif lease.state == bots_pb2.CANCELLED and lease.id in self.runs:
                run = self.runs[lease.id]
                if run.waiting or lease.revocation.cause != Revocation.TAKEN_BACK:
                    run.revocation = lease.revocation
        self._give_back_those_that_may_not_run()

    def _give_back_those_that_may_not_run(self):
        """A lease comes after the one that it is behind, so one pass gives back a whole line."""
        for run in self.runs.values():
            if run.waiting:
                before = run.before
                is_orphan = before is None or before.revocation or before.given_back
                if is_orphan or run.revocation or not run.lease.claim_within.ToMilliseconds():
                    run.completed = run.given_back = True

    async def advance(self, run):
        """Takes the next step with one lease."""
        if run.completed or self.polls_to_miss:
            return
        leads = run.lease.placement.rank == 0
        if run.waiting and not self._world.network.healed and self._world.random.random() < 0.05:
            run.completed = run.given_back = True
            self._give_back_those_that_may_not_run()
        elif run.attempt and leads:
            self._end_command(run)
            followers = [one for one in self.runs.values() if one.waiting and one.before is run]
            await self._call([run], followers)
        elif run.revocation:
            run.completed = True
        elif not run.attempt and (run.before is None or run.before.has_left_its_room):
            await self._call([], [run])

    def _end_command(self, run):
        if run.result is None and run.revocation:
            state = _STOPPED_AS.get(run.revocation.cause, Attempt.BOT_DIED)
            run.result = Attempt(state=state, eviction=run.revocation.eviction)
        elif run.result is None:
            run.result = Attempt(state=self._world.random.choice(_OUTCOMES))

    async def _call(self, ended, wanted):
        """Reports the runs that have ended, and claims those that are wanted."""
        request = attempts_pb2.ReportAndClaimRequest()
        request.claim.bot_id, request.claim.task_version = self.name, TASK_VERSION
        for run in ended:
            request.reports.add(
                attempt={"task_id": run.payload.task_id, "attempt_token": run.token},
                result=run.result,
                chunks=[OutputChunk(stream=OutputChunk.STDOUT, data=run.token.encode())],
            )
        for run in wanted:
            run.claim_sent = True
            request.claim.claims.add(
                payload=run.payload, attempt_token=run.token, placement=run.lease.placement
            )
        pipeline = self._world.pipeline
        reply = await self._world.network.send(
            f"{self.name} reports {[run.lease.id for run in ended]} "
            f"and claims {[run.lease.id for run in wanted]}",
            lambda: pipeline.attempts.ReportAndClaim(request, metadata=pipeline.metadata),
        )
        if reply is None:
            return
        for run, status in zip(ended, reply.statuses, strict=True):
            run.completed, run.settled = True, not status.code
            if run.settled:
                self._world.promises.accepted.append(run)
        for run, result in zip(wanted, reply.claim.results, strict=True):
            run.completed, run.attempt = bool(result.status.code), result.attempt
            if run.attempt and run.lease.placement.rank == 0:
                await self._world.promises.note_start(run)
