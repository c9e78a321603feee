"""Leases ahead: who is offered them, how a room passes on, and how they come back."""

import asyncio
import random

import pytest
from google.rpc import code_pb2

from slotwise.backend.invariants import check
from slotwise.backend.reservations import ahead
from slotwise.backend.state import lines
from slotwise.dispatch.statuses import was_waiting_its_turn
from slotwise.recording.reader import Recording
from slotwise.recording.replay import Replay
from slotwise.remoteworkers.bots_pb2 import ACTIVE, CANCELLED, COMPLETED, PENDING, Lease
from slotwise.sim.engine import simulate
from slotwise.sim.recorded import read_run
from slotwise.v1.scheduling_pb2 import Revocation
from tests.backend.harness import RESULT, reservation, seconds
from tests.support.waiting import eventually

LICENCE = {"request": "rusage[license=1]"}


@pytest.fixture(autouse=True)
def short_lines(monkeypatch):
    monkeypatch.setattr(ahead, "MAX_DEPTH", 2)
    monkeypatch.setattr(lines, "SHORT_RUNS_NEEDED", 1)


@pytest.fixture
async def backend(launch):
    """Every run is short here, however slow the machine. Each test's recording must replay."""
    backend = await launch(claim_within=3600, ack_timeout=600)
    await backend.apply("resources: {license: {shared: 1}}")
    yield backend
    replay = Replay(Recording(await backend.recording()), verify=True)
    while replay.step():
        pass
    assert replay.difference is None


def done(lease_id):
    return Lease(id=lease_id, state=COMPLETED, result=RESULT, settled=True, succeeded=True)


def given_back(offer):
    return Lease(id=offer.id, state=COMPLETED, given_back=True, offer=offer.offer)


async def tell(bot, *reports):
    """Sends an update that is answered at once. The bot goes on listing what is not over."""
    for report in reports:
        bot.held.pop(report.id, None)
    over = [one for one in reports if one.state == COMPLETED]
    bot.held |= {one.id: one for one in reports if one.state != COMPLETED}
    reply = await bot.update(*over, done("long-gone"))
    return {lease.id: lease for lease in reply.leases}


async def busy(backend, ids="abcd", *, takes=True, **fields):
    """A bot of one slot that has run a short task, and runs the first of `ids`. Also its offers."""
    bot = await backend.join()
    bot.message.takes_leases_ahead = takes
    await backend.create("earlier", **fields)
    await bot.take("earlier")
    await tell(bot, done("earlier"))
    await backend.create_many([reservation(one, **fields) for one in ids])
    offers = await tell(bot, Lease(id=ids[0], state=ACTIVE))
    await tell(bot, *(Lease(id=one.id, state=PENDING) for one in offers.values() if one.behind))
    return bot, offers


def waiting(leases):
    return {one.id: one.behind for one in leases.values() if one.state == PENDING}


def taken_back(leases):
    return [one.id for one in leases.values() if one.revocation.cause == Revocation.TAKEN_BACK]


async def running(backend):
    """The ids of the jobs that have room. Whenever a test asks, the invariants must hold."""
    assert not any((await check(backend.database)).values())
    return await backend.look(lambda s: sorted(one.job.id for one in s.core.jobs() if one.running))


async def test_a_lease_ahead_has_the_room_before_it_and_is_shown_as_pending(backend):
    _, offers = await busy(backend, demand=LICENCE)
    assert waiting(offers) == {"b": "a", "c": "b"}
    assert offers["b"].placement == offers["c"].placement == offers["a"].placement
    assert offers["b"].claim_within.seconds == 3600
    assert [await backend.state(one) for one in "abd"] == ["ACTIVE", "PENDING", "PENDING"]
    assert [await backend.reason(one) for one in "bd"] == ["LINED_UP", "SHARED_RESOURCE"]
    (listed,) = (await backend.pools("ListBots")).bots
    assert (listed.running, listed.used["slots"]) == (1, 1)
    (queue,) = (await backend.pools("GetPoolUsage")).queues
    assert (queue.running, queue.pending) == (1, 3)
    assert (await running(backend), await backend.licences_used()) == (["a"], 1)


async def test_a_bot_that_does_not_ask_gets_none(backend):
    _, offers = await busy(backend, takes=False)
    assert list(offers) == ["a"]


async def test_a_shape_that_was_not_seen_to_be_short_gets_none(backend, monkeypatch):
    monkeypatch.setattr(lines, "SHORT_RUNS_NEEDED", 2)
    bot, offers = await busy(backend)
    assert list(offers) == ["a"]
    assert waiting(await tell(bot, done("a"))) == {"b": "", "c": "b", "d": "c"}


def test_a_long_run_or_a_pause_ends_a_shapes_pace():
    paces = lines.Paces(short_ms=500)
    for now_ms, ran_ms in (100, 10), (200, 30):
        paces.add("shape", ran_ms, now_ms)
    assert [paces.mean_ms("shape", now_ms) for now_ms in (699, 700)] == [20, None]
    paces.add("shape", 500, 300)
    assert paces.mean_ms("shape", 300) is None


async def test_one_that_would_soon_expire_stays_in_the_queue(backend):
    _, offers = await busy(backend, queuing_timeout=seconds(1800))
    assert list(offers) == ["a"]


async def test_the_room_passes_along_whatever_the_order_of_the_update(backend):
    bot, _ = await busy(backend, "abcde")
    await tell(bot, Lease(id="b", state=ACTIVE))
    assert await running(backend) == ["a"]
    for _ in range(2):
        offers = await tell(bot, Lease(id="c", state=ACTIVE), done("b"), done("a"))
        assert waiting(offers) == {"d": "c", "e": "d"}
        assert (await running(backend), await backend.state("c")) == (["c"], "ACTIVE")
    await tell(bot, *map(done, "edc"))
    assert (await running(backend), await backend.reconciled()) == ([], [])

    recording, told = Recording(await backend.recording()), []
    replay = Replay(recording)
    replay.narrate(told.append)
    replay.seek(10**6)
    assert [line["task"] for line in told if line["event"] == "start"] == ["earlier", *"abcde"]
    what_if = []
    simulate(read_run(recording).workload, tell=what_if.append)
    assert [line["task"] for line in what_if if line["event"] == "start"] == ["earlier", *"abcde"]


async def test_the_room_is_kept_for_an_offer_whose_reply_was_lost(backend):
    bot, _ = await busy(backend, "ab")
    del bot.held["b"]
    await tell(bot, done("a"))
    await backend.create("other", demand={"user": "bo"})
    assert waiting(await tell(bot)) == {"b": "a"}
    assert await running(backend) == ["b"]


async def test_those_whose_claims_were_refused_are_not_recorded_as_runs(backend):
    bot, _ = await busy(backend, "abc")
    refusals = [Lease(id=one, state=COMPLETED, result=RESULT, refused=True) for one in "abc"]
    await tell(bot, *refusals)
    run = read_run(Recording(await backend.recording()))
    assert {
        task.job.id: task.finishes for task, tally in run.tally.tasks.items() if tally.started
    } == {"earlier": True, "a": False}
    assert await running(backend) == []


async def test_one_that_is_given_back_waits_in_its_old_place(backend):
    bot, offers = await busy(backend)
    await tell(bot, given_back(offers["b"]), given_back(offers["c"]))
    assert (await backend.state("b"), await backend.reason("b")) == ("PENDING", "HOST_RESOURCES")
    assert await backend.count("reservation WHERE placement IS NOT NULL") == 1
    assert waiting(await tell(bot, done("a"))) == {"b": "", "c": "b", "d": "c"}
    # A late copy of the first update gives back neither of the new offers.
    await bot.update(given_back(offers["b"]), given_back(offers["c"]))
    assert waiting(await tell(bot)) == {"b": "", "c": "b", "d": "c"}
    assert (await running(backend), await backend.reconciled()) == (["b"], [])


async def test_the_room_stays_taken_until_all_of_a_broken_line_is_back(backend):
    bot, offers = await busy(backend)
    await tell(bot, done("a"))
    del bot.held["c"]
    again = await tell(bot, given_back(offers["b"]))
    assert (again["c"].state, again["c"].claim_within.ToSeconds()) == (PENDING, 0)
    assert await running(backend) == ["c"]
    await backend.restart()
    assert await running(backend) == ["c"]
    assert waiting(await tell(bot, given_back(again["c"]))) == {"b": ""}


async def test_they_are_taken_back_for_a_free_bot_unless_the_claim_was_sent(backend):
    bot, offers = await busy(backend, "abc")
    free = await backend.join("b2", slots=2)
    assert taken_back(await tell(bot)) == ["b", "c"]
    assert not await free.check_in()
    leases = await tell(bot, done("a"), Lease(id="b", state=ACTIVE), given_back(offers["c"]))
    assert [(one.id, one.state) for one in leases.values()] == [("b", ACTIVE)]
    assert waiting(await free.check_in()) == {"c": ""}


@pytest.mark.parametrize(
    "change",
    [
        lambda backend: backend.create("urgent", demand=LICENCE, priority=1),
        lambda backend: backend.pools("DrainBot", bot="b1"),
        lambda backend: backend.pools("StopQueue", queue="default"),
        lambda backend: backend.pools("SetSharedCount", resource="license", count=0),
        lambda backend: backend.apply("resources: {license: {shared: 1}}\nqueues: {other: {}}"),
    ],
)
async def test_they_are_taken_back_when_the_room_is_no_longer_theirs(backend, change):
    bot, _ = await busy(backend, demand=LICENCE, priority=100)
    await backend.create("later", priority=200)
    assert taken_back(await tell(bot)) == []
    await change(backend)
    assert taken_back(await tell(bot)) == ["b", "c"]


@pytest.mark.parametrize(("one", "other"), [("b", "c"), ("c", "b")])
async def test_one_that_is_cancelled_ends_and_the_rest_are_taken_back(backend, one, other):
    bot, offers = await busy(backend)
    assert await backend.cancel(one) == "CANCELLING"
    leases = await tell(bot)
    assert (leases[one].state, leases[one].revocation.cause) == (CANCELLED, Revocation.CANCELLED)
    assert taken_back(leases) == [other]
    await tell(bot, given_back(offers[one]))
    assert await backend.state(one) == "CANCELLED"
    await backend.restart()
    assert (await running(backend), await backend.reconciled()) == (["a"], [])


async def test_a_drains_deadline_evicts_only_what_was_claimed(backend):
    bot, offers = await busy(backend)
    await backend.pools("DrainBot", bot="b1", deadline=seconds(0))
    await bot.revocation("a")
    assert (await tell(bot))["b"].revocation.cause == Revocation.EVICTED
    await backend.cancel("c")
    await tell(bot, done("a"), given_back(offers["b"]), given_back(offers["c"]))
    assert [await backend.state(one) for one in "abc"] == ["COMPLETED", "PENDING", "CANCELLED"]


async def test_a_new_leader_finds_the_line_and_who_has_the_room(backend):
    bot, _ = await busy(backend, demand=LICENCE)
    await tell(bot, done("a"), Lease(id="b", state=ACTIVE))
    await backend.restart()
    assert (await running(backend), await backend.reason("c")) == (["b"], "LINED_UP")
    assert taken_back(await tell(bot)) == ["c"]
    await tell(bot, done("b"), Lease(id="c", state=ACTIVE))
    assert (await running(backend), await backend.licences_used()) == (["c"], 1)


async def test_a_lost_bots_line_is_reconciled_and_keeps_its_licence(backend):
    await busy(backend, demand=LICENCE)
    backend.settings.__dict__["session_timeout"] = 0.05
    await backend.restart()
    await eventually(lambda: backend.look(lambda state: not state.bots["b1"].session))
    ended = [await backend.get(one) for one in "abc"]
    assert [one.status.code for one in ended] == [code_pb2.ABORTED] * 3
    assert list(map(was_waiting_its_turn, ended)) == [False, True, True]
    assert (await running(backend), await backend.licences_used()) == (["a"], 1)
    assert [one.bot_lost for one in (await backend.pools("ListWork")).items] == [True, False]
    assert sorted(await backend.reconciled()) == ["a", "b", "c"]


async def test_a_late_update_hides_no_lease_ahead_from_the_open_poll(backend):
    bot, _ = await busy(backend)
    current = asyncio.ensure_future(bot.update(hold=True))
    await eventually(lambda: backend.look(lambda state: state.bots["b1"].poll is not None))
    bot.held = {"a": Lease(id="a", state=ACTIVE)}
    await bot.update(hold=True)
    # The bot would stop a command whose lease is missing.
    assert [one.id for one in (await current).leases] == ["a", "b", "c"]


async def test_a_silent_bot_keeps_its_leases_ahead_for_as_long_as_its_session(launch):
    backend = await launch(claim_within=3600, ack_timeout=600, session_timeout=3600)
    bot, _ = await busy(backend)
    await backend.skip(700)
    leases = await tell(bot, done("a"), Lease(id="b", state=ACTIVE))
    assert (leases["b"].state, taken_back(leases)) == (ACTIVE, ["c"])


class CarelessBot:
    """A bot that keeps to the protocol, though its updates come late and its replies get lost."""

    def __init__(self, bot, rng):
        self.bot, self.rng = bot, rng
        self.offers, self.entries, self.sent, self.ran = {}, {}, [], []

    def in_state(self, state):
        return [name for name, entry in self.entries.items() if entry.state == state]

    def behind(self, name):
        return [one for one in self.in_state(PENDING) if self.offers[one].behind == name]

    def give_back(self, name):
        self.entries[name] = given_back(self.offers[name])
        for follower in self.behind(name):
            self.give_back(follower)

    def start(self, name):
        self.entries[name] = Lease(id=name, state=ACTIVE)
        self.ran.append(name)

    def finish(self, name):
        self.entries[name] = done(name)
        for follower in self.behind(name):
            self.start(follower)

    async def poll(self, *, late=False, lost=False):
        if not (late and self.sent):
            self.sent.append(list(self.entries.values()))
        reports = self.rng.choice(self.sent[-4:]) if late else self.sent[-1]
        reply = await self.bot.update(*reports, done("long-gone"))
        if late or lost:
            return
        over = {name: self.entries[name] for name in self.in_state(COMPLETED)}
        for offer in reply.leases:
            if offer.id not in self.entries or over.pop(offer.id, None):
                self.take_in(offer)
            elif offer.state == CANCELLED and offer.id in self.in_state(PENDING):
                self.give_back(offer.id)
        for name in over:
            del self.entries[name]

    def take_in(self, offer):
        self.offers[offer.id], before = offer, self.entries.get(offer.behind)
        if offer.state == PENDING and not offer.behind:
            self.start(offer.id)
        elif not (offer.claim_within.seconds and before) or before.given_back:
            self.give_back(offer.id)
        elif before.state == COMPLETED:
            self.start(offer.id)
        else:
            self.entries[offer.id] = Lease(id=offer.id, state=PENDING)


@pytest.mark.parametrize("seed", range(2))
async def test_no_room_is_given_out_twice_however_polls_go_astray(backend, seed):
    rng, names = random.Random(seed), [f"r{number}" for number in range(40)]
    bots = [CarelessBot(await backend.join(name, slots=2), rng) for name in ("b1", "b2")]
    for each in bots:
        each.bot.message.takes_leases_ahead = True
    await backend.create_many(map(reservation, names))
    restart_at = rng.randrange(100)
    for step in range(2000):
        bot, luck = rng.choice(bots), rng.random()
        if step == restart_at:
            await backend.restart()
        if luck < 0.45 and (active := bot.in_state(ACTIVE)):
            bot.finish(rng.choice(active))
        elif luck < 0.5 and (pending := bot.in_state(PENDING)):
            bot.give_back(rng.choice(pending))
        else:
            await bot.poll(late=rng.random() < 0.25, lost=rng.random() < 0.25)
        assert len(bot.in_state(ACTIVE)) <= 2
        if not await backend.look(lambda state: len(state.reservations)):
            break
    assert sorted(bots[0].ran + bots[1].ran) == sorted(names)
    assert any(offer.behind for each in bots for offer in map(each.offers.get, each.ran))
    assert await backend.reconciled() == []
