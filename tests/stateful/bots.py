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

    @property
    def executing(self):
        return bool(self.attempt and self.result is None and not self.completed)

    @property
    def host(self):
        return self.lease.placement.allocation.hosts[self.lease.placement.rank]

    def report(self):
        state = bots_pb2.CANCELLED if self.revocation else bots_pb2.ACTIVE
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

    async def restart(self):
        """Its commands die with it."""
        self.runs = {}
        wanted = bots_pb2.BotSession(bot_id=self.name, status=bots_pb2.OK)
        wanted.worker.capacities["slots"] = SLOTS
        request = bots_pb2.CreateBotSessionRequest(parent="pools/default", bot_session=wanted)
        self._session = (await self._world.call_backend("CreateBotSession", request)).name

    async def poll(self):
        if self.polls_to_miss:
            self.polls_to_miss -= 1
            return
        # Like the real bot it sets `hold`, so that its CANCELLED means "still stopping".
        request = bots_pb2.UpdateBotSessionRequest(name=self._session, bot_session={"hold": True})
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
        self.runs = {name: run for name, run in self.runs.items() if not run.completed}
        for lease in reply.leases:
            if lease.state == bots_pb2.PENDING and lease.id not in self.runs:
                self.runs[lease.id] = Run(lease, TaskPayload.FromString(lease.payload.value))
            elif lease.state == bots_pb2.CANCELLED and lease.id in self.runs:
                self.runs[lease.id].revocation = lease.revocation

    async def advance(self, run):
        """Takes the next step with one lease."""
        if run.completed or self.polls_to_miss:
            return
        leads = run.lease.placement.rank == 0
        if run.attempt and leads:
            await self._report(run)
        elif run.revocation:
            run.completed = True
        elif not run.attempt:
            await self._claim(run)

    async def _send(self, method, run, request):
        pipeline = self._world.pipeline
        return await self._world.network.send(
            f"{self.name} calls {method} for {run.lease.id}",
            lambda: getattr(pipeline.attempts, method)(request, metadata=pipeline.metadata),
        )

    async def _claim(self, run):
        request = attempts_pb2.ClaimTasksRequest(bot_id=self.name, task_version=TASK_VERSION)
        request.claims.add(
            payload=run.payload, attempt_token=run.token, placement=run.lease.placement
        )
        if reply := await self._send("ClaimTasks", run, request):
            (result,) = reply.results
            run.completed, run.attempt = bool(result.status.code), result.attempt
            if run.attempt and run.lease.placement.rank == 0:
                await self._world.promises.note_start(run)

    async def _report(self, run):
        if run.result is None and run.revocation:
            state = _STOPPED_AS.get(run.revocation.cause, Attempt.BOT_DIED)
            run.result = Attempt(state=state, eviction=run.revocation.eviction)
        elif run.result is None:
            run.result = Attempt(state=self._world.random.choice(_OUTCOMES))
        request = attempts_pb2.ReportResultsRequest()
        request.reports.add(
            attempt=attempts_pb2.AttemptRef(task_id=run.payload.task_id, attempt_token=run.token),
            result=run.result,
            chunks=[OutputChunk(stream=OutputChunk.STDOUT, data=run.token.encode())],
        )
        if reply := await self._send("ReportResults", run, request):
            run.completed, run.settled = True, not reply.statuses[0].code
            if run.settled:
                self._world.promises.accepted.append(run)
