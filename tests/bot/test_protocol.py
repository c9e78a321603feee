"""The protocol half, against a scripted farm that answers as a real one seldom does."""

import asyncio
from contextlib import asynccontextmanager, suppress

import grpc
import pytest
from google.rpc import code_pb2

from slotwise.bot.host import describe_worker
from slotwise.bot.protocol.session import BotLoop
from slotwise.bot.settings import BotSettings
from slotwise.common.channels import open_async_channel
from slotwise.remoteworkers import bots_pb2, bots_pb2_grpc
from slotwise.v1 import admin_pb2, admin_pb2_grpc, attempts_pb2, attempts_pb2_grpc
from slotwise.v1.payload_pb2 import TaskPayload, TaskResult
from slotwise.v1.scheduling_pb2 import Eviction, Revocation
from slotwise.v1.task_pb2 import Attempt, OutputChunk
from tests.support.waiting import eventually


class ScriptedFarm(
    bots_pb2_grpc.BotsServicer, attempts_pb2_grpc.AttemptsServicer, admin_pb2_grpc.AdminServicer
):
    """Offers each lease as PENDING until it is completed, and is also the bot's runner."""

    def __init__(self):
        self.offers, self.completed = {}, {}
        self.claims, self.appends, self.reports, self.jobs = [], [], [], []
        self.calls = []
        self.codes = {"claim": [], "append": [], "report": []}
        self.claim_replies_to_lose = 0
        self.runs_until_stopped = False

    def offer(self, name):
        self.offers[name] = bots_pb2.Lease(id=name, state=bots_pb2.PENDING)
        self.offers[name].payload.Pack(TaskPayload(task_id=name))
        return self.offers[name]

    async def completion(self, name):
        return await eventually(lambda: self.completed.get(name))

    async def run(self, attempt):
        self.jobs.append(attempt)
        attempt.output.write(OutputChunk.STDOUT, b"hello")
        if self.runs_until_stopped:
            return (await attempt.stopped()).result()
        return Attempt(state=Attempt.SUCCEEDED, exit_code=0)

    async def FindBackend(self, request, context):
        return admin_pb2.Backend(address=self.address)

    async def CreateBotSession(self, request, context):
        return bots_pb2.BotSession(name="session")

    async def UpdateBotSession(self, request, context):
        await asyncio.sleep(0.01)
        for lease in request.bot_session.leases:
            if lease.state == bots_pb2.COMPLETED:
                self.completed[lease.id] = lease
                self.offers.pop(lease.id, None)
        return bots_pb2.BotSession(leases=self.offers.values())

    async def ReportAndClaim(self, request, context):
        self.calls.append(request)
        reply = attempts_pb2.ReportAndClaimResponse(claim={"tasks": [{}]})
        if request.reports:
            reports = attempts_pb2.ReportResultsRequest(reports=request.reports)
            reply.statuses.extend((await self.ReportResults(reports, context)).statuses)
        if request.claim.claims:
            self.claims.append(request.claim)
            if len(self.claims) <= self.claim_replies_to_lose:
                await context.abort(grpc.StatusCode.UNAVAILABLE)
        for status in self._statuses("claim", request.claim.claims):
            reply.claim.results.add(status=status, attempt=0 if status["code"] else 1)
        return reply

    async def AppendOutput(self, request, context):
        self.appends.append(request)
        return attempts_pb2.AttemptsResponse(statuses=self._statuses("append", request.outputs))

    async def ReportResults(self, request, context):
        self.reports.append(request)
        return attempts_pb2.AttemptsResponse(statuses=self._statuses("report", request.reports))

    def _statuses(self, call, items):
        return [{"code": self.codes[call].pop(0) if self.codes[call] else 0} for _ in items]


@asynccontextmanager
async def serving_a_bot(peer):
    server = grpc.aio.server()
    bots_pb2_grpc.add_BotsServicer_to_server(peer, server)
    attempts_pb2_grpc.add_AttemptsServicer_to_server(peer, server)
    admin_pb2_grpc.add_AdminServicer_to_server(peer, server)
    peer.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    async with open_async_channel(peer.address) as api:
        settings = BotSettings(peer.address, "token", "b")
        peer.bot = BotLoop(settings, api, describe_worker("b", {}, {}), peer)
        running = asyncio.create_task(peer.bot.run())
        yield peer
        running.cancel()
        with suppress(asyncio.CancelledError):
            await running
    await server.stop(None)


@pytest.fixture
async def peer():
    async with serving_a_bot(ScriptedFarm()) as peer:
        yield peer


def internal_error(lease):
    result = TaskResult()
    assert lease.result.Unpack(result)
    return result.bot_internal_error


async def test_short_tasks_share_one_claim_and_one_report_that_carries_their_output(peer):
    for number in range(50):
        peer.offer(str(number))
    await eventually(lambda: len(peer.completed) == 50)
    assert (len(peer.claims), len(peer.appends), len(peer.reports)) == (1, 0, 1)
    assert [report.chunks[0].data for report in peer.reports[0].reports] == [b"hello"] * 50
    assert all(lease.settled and not internal_error(lease) for lease in peer.completed.values())


async def test_a_claim_whose_reply_was_lost_is_repeated_as_it_was_and_runs_once(peer):
    peer.claim_replies_to_lose = 2
    peer.offer("1")
    await peer.completion("1")
    assert peer.claims == [peer.claims[0]] * 3
    assert len(peer.jobs) == 1


async def test_a_refused_claim_runs_nothing(peer):
    peer.codes["claim"] = [code_pb2.FAILED_PRECONDITION]
    peer.offer("1")
    lease = await peer.completion("1")
    assert (peer.jobs, lease.settled) == ([], False)
    assert "refused" in internal_error(lease) and lease.refused


async def test_a_lease_is_completed_only_after_its_result_is_stored(peer):
    peer.codes["report"] = [code_pb2.UNAVAILABLE, code_pb2.RESOURCE_EXHAUSTED]
    peer.offer("1")
    assert (await peer.completion("1")).settled
    assert peer.reports == [peer.reports[0]] * 3


async def test_a_refused_result_leaves_the_lease_unsettled(peer):
    peer.codes["report"] = [code_pb2.FAILED_PRECONDITION]
    peer.offer("1")
    assert not (await peer.completion("1")).settled


async def test_refused_output_stops_the_command_and_is_offered_once_more_as_late(peer):
    peer.runs_until_stopped, peer.codes["append"] = True, [code_pb2.FAILED_PRECONDITION] * 2
    peer.offer("1")
    assert not (await peer.completion("1")).settled
    assert [one.outputs[0].attempt.even_if_late for one in peer.appends] == [False, True]
    assert peer.reports == []


async def test_a_lease_that_the_backend_drops_is_stopped(peer):
    peer.runs_until_stopped = True
    peer.offer("1")
    await eventually(lambda: peer.jobs)
    peer.offers.clear()
    await peer.completion("1")
    assert peer.reports[0].reports[0].result.state == Attempt.BOT_DIED


async def test_a_lease_that_arrives_cancelled_is_not_claimed(peer):
    peer.offer("1").state = bots_pb2.CANCELLED
    lease = await peer.completion("1")
    assert (peer.claims, lease.status.code) == ([], code_pb2.CANCELLED)


async def test_a_foreign_payload_is_given_back(peer):
    peer.offer("1").payload.Pack(Eviction())
    assert "not hold a Slotwise task" in internal_error(await peer.completion("1"))


@pytest.mark.parametrize(
    ("revocation", "state"),
    [
        (Revocation(), Attempt.CANCELLED),
        (Revocation(cause=Revocation.GANG_ENDED), Attempt.CANCELLED),
        (Revocation(cause=Revocation.PEER_LOST), Attempt.BOT_DIED),
        (Revocation(cause=Revocation.EVICTED, eviction=Eviction(for_task="9")), Attempt.EVICTED),
    ],
)
async def test_the_reported_state_follows_the_revocation(peer, revocation, state):
    peer.runs_until_stopped = True
    lease = peer.offer("1")
    await eventually(lambda: peer.jobs)
    lease.MergeFrom(bots_pb2.Lease(state=bots_pb2.CANCELLED, revocation=revocation))
    await peer.completion("1")
    result = peer.reports[0].reports[0].result
    assert (result.state, result.eviction) == (state, revocation.eviction)
