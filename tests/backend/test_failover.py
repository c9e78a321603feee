"""Leaders that stop, die, freeze or lose their database."""

import asyncio
import os
import signal
import subprocess
import sys
import time

import psycopg
import pytest
from google.rpc import code_pb2
from psycopg.conninfo import conninfo_to_dict

from slotwise.backend.leader.election import Candidate, DeposedError, Term
from slotwise.db.bulk import Writes
from slotwise.db.notifications import Listener
from slotwise.db.statements import Statement
from slotwise.remoteworkers import bots_pb2
from slotwise.server.roll_call import Presence
from tests.backend.harness import Client, Running, code_of, free_address, reservation, seconds
from tests.support.sql import AdHocDatabase
from tests.support.waiting import eventually

FOR_EVER = seconds(10**8)
SERVE = """
from slotwise.backend.main import serve
from slotwise.backend.settings import BackendSettings
from slotwise.common.process import run_role
run_role("backend", lambda stop: serve(BackendSettings.load(), stop))
"""


@pytest.fixture
async def spawn(empty_url):
    """Starts a leader in a process of its own."""
    started = []

    async def start(address=None, leader_timeout="10m"):
        client = Client(address or free_address())
        settings = {"DATABASE_URL": empty_url, "LISTEN": client.address, "POLL_GAP": "10m"}
        settings["LEADER_TIMEOUT"] = leader_timeout
        environment = os.environ | {f"SLOTWISE_{name}": value for name, value in settings.items()}
        process = subprocess.Popen([sys.executable, "-c", SERVE], env=environment)
        started.append((process, client))
        await eventually(client.is_serving)
        return process, client

    yield start
    for process, client in started:
        process.kill()
        process.wait()
        await client.close()


async def busy_bot(backend):
    bot = await backend.join()
    await backend.create_many([reservation("running"), reservation("queued")])
    await bot.take("running")
    return bot


async def assert_nothing_was_lost(bot, backend):
    bot.client = backend
    assert (await bot.check_in())["running"].state == bots_pb2.ACTIVE
    assert [lease.id for lease in (await bot.complete("running")).leases] == ["queued"]
    assert (await backend.get("running")).status.code == code_pb2.OK


async def test_a_standby_refuses_calls_and_takes_over_at_once_after_sigterm(spawn, launch):
    process, leader = await spawn()
    standby = await launch(leading=False, leader_timeout=600)
    assert not await standby.is_serving()
    assert await code_of(standby.get("running")) == "UNAVAILABLE"
    bot = await busy_bot(leader)
    poll = bot.update()
    await bot.check_in()
    await poll
    process.terminate()
    await eventually(standby.is_serving)
    assert await asyncio.to_thread(process.wait) == 0
    assert await standby.database.rows("SELECT address FROM leader") == [(standby.address,)]
    await assert_nothing_was_lost(bot, standby)


@pytest.mark.parametrize("turns", range(4))
async def test_a_standby_stops_even_if_it_is_woken_at_that_moment(backend, empty_url, turns):
    standby = await Running(empty_url).start(leading=False)
    await eventually(lambda: standby.backend._pools_changed._waiters)
    closing = asyncio.create_task(standby.stop())
    for _ in range(turns):
        await asyncio.sleep(0)
    standby.backend._pools_changed.set()
    await asyncio.wait([closing], timeout=30)
    assert closing.done()
    await standby.close()


async def test_a_killed_leader_that_restarts_on_its_address_leads_at_once(spawn, launch):
    process, leader = await spawn()
    bot = await busy_bot(leader)
    process.kill()
    process.wait()
    await assert_nothing_was_lost(bot, await launch(advertise=leader.address, leader_timeout=600))


async def test_a_frozen_leader_is_replaced_and_on_waking_says_nothing_stale(spawn, launch):
    process, leader = await spawn(leader_timeout="5s")
    bot = await busy_bot(leader)
    process.send_signal(signal.SIGSTOP)
    successor = await launch()
    await assert_nothing_was_lost(bot, successor)
    await bot.report("queued")
    process.send_signal(signal.SIGCONT)
    bot.client = leader
    assert await code_of(bot.check_in()) == "UNAVAILABLE"
    assert await code_of(leader.create("stale")) == "UNAVAILABLE"
    assert await code_of(successor.get("stale")) == "NOT_FOUND"


async def test_a_leader_that_has_not_noticed_a_takeover_can_commit_nothing(launch):
    old = await launch(leader_timeout=600)
    new = await launch(advertise=old.address)
    assert await code_of(old.create("stale", match_timeout=FOR_EVER)) == "UNAVAILABLE"
    assert await new.count("reservation") == 0
    assert await new.is_serving()


async def test_a_leader_whose_database_goes_silent_turns_its_callers_away(launch, empty_url):
    backend = await launch(leader_timeout=1)
    with psycopg.connect(empty_url) as blocker:
        blocker.execute("LOCK leader")
        assert await code_of(backend.create("held", match_timeout=FOR_EVER)) == "UNAVAILABLE"
    await eventually(backend.is_serving)


async def test_a_takeover_waits_for_a_commit_that_has_passed_its_check(empty_url):
    database = AdHocDatabase(empty_url)
    term = await Candidate(database, "default", "a", 600).try_to_lead()

    async def blocked(count):
        waits = """
            SELECT FROM pg_stat_activity
            WHERE wait_event_type = 'Lock' AND datname = current_database()
        """
        return len(await database.rows(waits)) == count

    with psycopg.connect(empty_url, autocommit=True) as blocker:
        blocker.execute("SELECT pg_advisory_lock(1)")
        writes = Writes()
        # A statement's parts run last first, so this stops after the check.
        writes.add(Statement("UPDATE pool SET farm_text = 'old' || pg_advisory_xact_lock(1)::text"))
        commit = asyncio.create_task(term.commit(writes))
        await eventually(lambda: blocked(1))
        takeover = asyncio.create_task(Candidate(database, "default", "a", 600).try_to_lead())
        await eventually(lambda: blocked(2))
    assert (await takeover).epoch == term.epoch + 1
    assert await database.rows("SELECT farm_text FROM pool") == [("old",)]
    await commit
    with pytest.raises(DeposedError):
        await term.commit(Writes())
    await database.close()


async def test_a_standby_notices_a_dead_leader_though_the_databases_clock_stepped_back(empty_url):
    database = AdHocDatabase(empty_url)
    await Candidate(database, "default", "dead", 600).try_to_lead()
    standby = Candidate(database, "default", "standby", 0.2)
    assert await standby.try_to_lead() is None
    await eventually(standby.try_to_lead)
    await database.close()


def test_a_terms_clock_follows_the_database_forward_and_never_back():
    term = Term(None, "default", 1, 6)
    term.advance_to(10**12)
    term.advance_to(10**12 - 600_000)
    assert 10**12 <= term.now_ms() < 10**12 + 600_000


async def test_a_failed_commit_is_forgotten_and_memory_is_rebuilt(backend):
    bot = await busy_bot(backend)
    await backend.database.run(
        "ALTER TABLE ended_reservation ADD CONSTRAINT fails "
        "CHECK (pg_terminate_backend(pg_backend_pid()) AND pg_sleep(60) IS NULL)"
    )
    try:
        assert await code_of(backend.cancel("queued")) == "UNAVAILABLE"
    finally:
        await backend.database.run("ALTER TABLE ended_reservation DROP CONSTRAINT fails")
    await eventually(backend.is_serving)
    await assert_nothing_was_lost(bot, backend)


async def test_an_outage_longer_than_the_session_timeout_loses_no_session(launch, postgres_url):
    backend = await launch(session_timeout=6, leader_timeout=4, online_window=6)
    bot = await busy_bot(backend)
    name = conninfo_to_dict(backend.settings.database_url)["dbname"]
    with psycopg.connect(postgres_url, autocommit=True) as admin:
        admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        try:
            admin.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [name]
            )
            await eventually(lambda: backend.backend.current.active is None)
            assert await code_of(bot.check_in()) == "UNAVAILABLE"
            await asyncio.sleep(6)
        finally:
            admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    await eventually(backend.is_serving)
    await assert_nothing_was_lost(bot, backend)


async def test_time_without_a_leader_does_not_count_against_a_bot_that_has_left(launch):
    backend = await launch(online_window=60)
    bot = await backend.join()
    bot.message.status = bots_pb2.BOT_TERMINATING
    await bot.update()
    await backend.stop()
    await backend.database.run("UPDATE bot SET last_seen_ms = last_seen_ms - 600000")
    await backend.start()
    await backend.create("r")


async def test_a_new_leader_evicts_nothing_for_want_of_a_bot_that_is_on_its_way(launch):
    backend = await launch(regroup_timeout=600)
    await backend.apply("queues: {default: {preempt: true}}")
    busy = await busy_bot(backend)
    await backend.cancel("queued")
    idle = await backend.join("idle")
    await backend.restart()
    await busy.check_in()
    await backend.create("urgent", priority=1)
    assert list(await idle.check_in()) == ["urgent"]
    assert (await busy.check_in())["running"].state == bots_pb2.ACTIVE


async def test_a_new_leader_does_not_wait_long_for_a_bot_that_never_returns(launch):
    backend = await launch(regroup_timeout=0.3)
    alive, _ = await backend.join("alive"), await backend.join("dead")
    await backend.restart()
    await backend.create("r")
    await alive.take("r")


async def test_timeouts_go_on_after_a_restart(backend):
    await backend.create("queue", match_timeout=FOR_EVER, queuing_timeout=seconds(0.4))
    await backend.create("match", match_timeout=seconds(0.4))
    await backend.restart()
    assert (await backend.ended("queue")).status.code == code_pb2.DEADLINE_EXCEEDED
    assert (await backend.ended("match")).status.code == code_pb2.FAILED_PRECONDITION


async def test_pools_share_a_database_and_nothing_else(launch):
    default, other = await launch(), await launch(pool="other")
    await default.join()
    assert not (await other.pools("ListBots", pool="other")).bots
    assert await code_of(other.create("r")) == "INVALID_ARGUMENT"


def wait_in_a_tick(url, condition):
    """Blocks the leader's loop until the condition holds of its row."""
    deadline = time.monotonic() + 30
    with psycopg.connect(url, autocommit=True) as connection:
        ((start,),) = connection.execute("SELECT now()")
        while not connection.execute(f"SELECT {condition} FROM leader", [start]).fetchone()[0]:
            assert time.monotonic() < deadline
            time.sleep(0.02)


async def test_a_long_tick_costs_neither_the_term_nor_a_bot(launch, empty_url):
    backend = await launch(leader_timeout=4, session_timeout=8)
    bot = await busy_bot(backend)
    leader = backend.backend.current.leader
    await leader.change(lambda _: wait_in_a_tick(empty_url, "expires_at > %s + interval '13s'"))
    await assert_nothing_was_lost(bot, backend)
    assert backend.backend.current.leader is leader


async def test_a_leader_whose_loop_hangs_lets_its_term_run_out(launch, empty_url):
    backend = await launch(leader_timeout=0.2)
    wait_in_a_tick(empty_url, "greatest(expires_at, %s) < now() - interval '1s'")
    await eventually(lambda: backend.database.rows("SELECT 1 FROM leader WHERE epoch > 1"))


async def test_a_new_leader_calls_a_bot_lost_only_while_an_api_could_have_directed_it(launch):
    backend = await launch(session_timeout=1)
    await busy_bot(backend)
    await backend.restart()
    await backend.join("clock", poll=False)
    await eventually(lambda: backend.look(lambda state: not state.bots["clock"].session))
    assert await backend.look(lambda state: state.bots["b1"].session)
    listener = Listener(backend.database.url)
    jobs = Presence(backend.database, listener), listener
    api = [asyncio.create_task(job.run()) for job in jobs]
    assert (await backend.ended("running")).status.code == code_pb2.ABORTED
    for task in api:
        task.cancel()
    await asyncio.wait(api)
