"""Leases ahead, mostly against a scripted farm whose commands end when the test says so."""

import asyncio
from collections import defaultdict
from itertools import pairwise

import pytest
from google.rpc import code_pb2

from slotwise.bot.protocol import health, pacing
from slotwise.remoteworkers import bots_pb2
from slotwise.v1.scheduling_pb2 import Revocation
from slotwise.v1.task_pb2 import Attempt, Task
from tests.bot.bench import Bench
from tests.bot.support import numbers_in, sh
from tests.bot.test_protocol import ScriptedFarm, serving_a_bot
from tests.support.waiting import eventually


class LineFarm(ScriptedFarm):
    def __init__(self):
        super().__init__()
        self.results = defaultdict(asyncio.Future)
        self.started, self.updates = [], []
        self.on_completed = {}
        self.takes_reports = asyncio.Event()

    def ahead(self, name, behind, seconds=600):
        lease = self.offer(name)
        lease.behind, lease.offer = behind, 7
        lease.claim_within.FromNanoseconds(round(seconds * 1e9))

    async def line_up(self, names):
        """Offers the leases, each behind the one before, and waits until the first runs."""
        self.offer(names[0])
        for before, name in pairwise(names):
            self.ahead(name, before)
        await self.has_started(names[0])

    def revoke(self, name, cause=Revocation.CANCELLED):
        self.offers[name].MergeFrom(
            bots_pb2.Lease(state=bots_pb2.CANCELLED, revocation={"cause": cause})
        )

    def end(self, names, state=Attempt.SUCCEEDED, **fields):
        for name in names:
            self.results[name].set_result(Attempt(state=state, **fields))

    async def has_started(self, name):
        await eventually(lambda: name in self.started)

    async def listed(self):
        """Returns the leases' states in an update that the bot makes after its next reply."""
        count = len(self.updates)
        await eventually(lambda: len(self.updates) > count + 2)
        return {one.id: bots_pb2.LeaseState.Name(one.state) for one in self.updates[-1].leases}

    async def gets_back(self, names):
        for name in names:
            completion = await self.completion(name)
            assert completion.given_back and completion.offer == 7
        claimed = {one.payload.task_id for request in self.claims for one in request.claims}
        assert not claimed & set(names)

    async def run(self, attempt):
        name, result = attempt.task_id, self.results[attempt.task_id]
        self.jobs.append(attempt)
        self.started.append(name)
        attempt.on_stop = lambda stop: result.done() or result.set_result(stop.result())
        return await result

    async def UpdateBotSession(self, request, context):
        self.updates.append(request.bot_session)
        reply = await super().UpdateBotSession(request, context)
        for name in self.on_completed.keys() & self.completed.keys():
            self.on_completed.pop(name)()
            reply = bots_pb2.BotSession(leases=self.offers.values())
        return reply

    async def ReportResults(self, request, context):
        if request.ByteSize() > 10_000:
            await self.takes_reports.wait()
        return await super().ReportResults(request, context)


@pytest.fixture
async def peer():
    async with serving_a_bot(LineFarm()) as peer:
        yield peer
        peer.takes_reports.set()


def contents(call):
    reported = "".join(one.attempt.task_id for one in call.reports)
    return reported, "".join(one.payload.task_id for one in call.claim.claims)


async def test_each_lease_is_claimed_in_the_call_that_reports_the_one_before(peer):
    peer.ahead("c", "b")
    peer.ahead("b", "a")
    peer.offer("a")
    await peer.has_started("a")
    assert await peer.listed() == {"a": "ACTIVE", "b": "PENDING", "c": "PENDING"}
    peer.end("a")
    assert (await peer.completion("a")).settled
    assert await peer.listed() == {"b": "ACTIVE", "c": "PENDING"}
    peer.end("bc")
    assert not (await peer.completion("c")).given_back
    assert list(map(contents, peer.calls)) == [("", "a"), ("a", "b"), ("b", "c"), ("c", "")]
    assert all(update.takes_leases_ahead for update in peer.updates)


async def test_a_lease_behind_one_that_the_same_reply_drops_starts_at_once(peer, monkeypatch):
    # A reply that is cancelled would leave the bot to learn of the drop from a later one.
    monkeypatch.setattr(pacing, "_REPLY_SECONDS", 600)
    peer.on_completed["a"] = lambda: (peer.ahead("b", "a"), peer.ahead("c", "b"))
    peer.end("a")
    peer.offer("a")
    await peer.has_started("b")
    assert await peer.listed() == {"b": "ACTIVE", "c": "PENDING"}


async def test_a_refused_claim_passes_the_room_on(peer):
    await peer.line_up("abc")
    peer.codes["claim"] = [code_pb2.FAILED_PRECONDITION]
    peer.end("a")
    await peer.has_started("c")
    assert peer.started == ["a", "c"]
    assert not (await peer.completion("b")).given_back


async def test_a_lease_behind_an_unknown_one_is_given_back_with_its_followers(peer):
    peer.ahead("b", "a")
    peer.ahead("c", "b")
    await peer.gets_back("bc")


async def test_a_lease_that_waits_too_long_is_given_back_with_its_followers(peer):
    await peer.line_up("ab")
    peer.ahead("c", "b", seconds=0.01)
    peer.ahead("d", "c")
    await peer.gets_back("cd")
    peer.end("a")
    await peer.has_started("b")


@pytest.mark.parametrize("cause", [Revocation.CANCELLED, Revocation.TAKEN_BACK])
async def test_a_revoked_lease_ahead_is_given_back_with_its_followers(peer, cause):
    await peer.line_up("abcd")
    peer.revoke("c", cause)
    await peer.gets_back("cd")
    assert await peer.listed() == {"a": "ACTIVE", "b": "PENDING"}


async def test_a_lease_that_is_taken_back_before_it_arrives_is_given_back(peer):
    peer.offer("x").offer = 7
    peer.revoke("x", Revocation.TAKEN_BACK)
    peer.on_completed["a"] = lambda: peer.ahead("b", "a", seconds=0)
    peer.end("a")
    peer.offer("a")
    await peer.gets_back("xb")


async def test_the_followers_of_a_revoked_lease_are_given_back(peer):
    await peer.line_up("abc")
    peer.revoke("a")
    peer.ahead("d", "c")
    await peer.gets_back("bcd")


async def test_a_claimed_lease_is_not_taken_back_but_can_be_cancelled(peer):
    await peer.line_up("abc")
    peer.end("a")
    await peer.completion("a")
    peer.revoke("b", Revocation.TAKEN_BACK)
    assert await peer.listed() == {"b": "ACTIVE", "c": "PENDING"}
    peer.revoke("b")
    assert not (await peer.completion("b")).given_back
    assert peer.reports[-1].reports[0].result.state == Attempt.CANCELLED
    await peer.gets_back("c")


async def test_a_draining_bot_gives_back_what_it_has_and_what_is_on_its_way(peer):
    await peer.line_up("abc")
    peer.bot.drain()
    await peer.gets_back("bc")
    peer.ahead("d", "a")
    await peer.gets_back("d")
    assert "a" not in peer.completed


async def test_a_bot_that_turns_unhealthy_gives_back_the_rest(peer, monkeypatch):
    monkeypatch.setattr(health, "MAX_FAILURES_IN_A_ROW", 1)
    await peer.line_up("abc")
    peer.end("a", Attempt.SETUP_FAILED)
    await peer.gets_back("bc")


async def test_a_lease_that_was_given_back_may_be_offered_again_at_once(peer, monkeypatch):
    monkeypatch.setattr(pacing, "_REPLY_SECONDS", 600)
    peer.on_completed["b"] = lambda: peer.offer("b")
    peer.ahead("b", "unknown")
    await peer.has_started("b")


async def test_a_large_report_holds_up_no_claim_and_keeps_no_lease_past_its_time(peer):
    await peer.line_up("a")
    peer.end("a", notices=["n" * 20_000])
    await peer.line_up("x")
    peer.ahead("b", "a", seconds=0.01)
    await peer.gets_back("b")
    peer.ahead("c", "a")
    assert (await peer.listed())["c"] == "PENDING"
    peer.takes_reports.set()
    await peer.has_started("c")


async def test_completions_gather_until_half_of_the_leases_ahead_are_used(peer, monkeypatch):
    monkeypatch.setattr(pacing, "_UNHURRIED_SECONDS", 600)
    await peer.line_up("abcde")
    peer.end("a")
    await peer.has_started("b")
    peer.end("b")
    await peer.completion("a")
    first = next(update for update in peer.updates if update.leases)
    assert [one.id for one in first.leases if one.state == bots_pb2.COMPLETED] == ["a", "b"]


def test_on_a_real_farm_short_tasks_take_over_a_slot_in_turn(make_farm, tmp_path):
    bench = Bench(make_farm(bots=0, settings={"SLOTWISE_CLAIM_WITHIN": "10m"}), tmp_path)
    bench.add_bot(slots=1)
    script = "mkdir slot && echo $SLOTWISE_ARRAY_INDEX >> ran && rmdir slot"

    array = bench.run(sh(script), array="1-40")

    assert array.state == Task.SUCCEEDED
    assert sorted(numbers_in(tmp_path / "ran")) == list(range(1, 41))
    assert len(bench.farm.sql("SELECT key FROM ended_attempt")) == 40
    # With one slot, only a lease ahead can be claimed in the transaction that ends another task.
    assert bench.farm.sql(
        "SELECT 1 FROM task_result AS before JOIN ended_attempt AS next ON next.key <> before.key "
        "AND abs(extract(epoch FROM next.started_at - before.ended_at)) < 0.00001"
    )
