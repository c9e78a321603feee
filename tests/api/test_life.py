"""From enqueue to result, with claims, retries and evictions."""

import asyncio

import pytest
from grpc import StatusCode

from slotwise.v1.scheduling_pb2 import Eviction
from tests.api.support import chunk, placement, refused, requests, state, task
from tests.support.pipeline import payload_of
from tests.support.queueing import queued

FAILED_PRECONDITION = StatusCode.FAILED_PRECONDITION.value[0]


async def test_an_enqueue_answers_with_the_task_its_defaults_and_its_first_try_stored(service):
    alice = await service.user("alice")

    stored = await alice.EnqueueTask(task=task(user="root", state="SUCCEEDED", id="7", exit_code=0))

    assert (stored.id, state(stored), stored.user) == ("1", "PENDING", "alice")
    assert (stored.pool, stored.namespace, stored.queue) == ("default",) * 3
    assert (stored.priority, stored.grace.seconds, stored.retries) == (100, 30, 0)
    assert not stored.HasField("time_limit") and not stored.HasField("exit_code")
    assert not stored.task_to_run.HasField("expire_time")
    reservation_id = stored.task_to_run.reservation.removeprefix("pools/default/reservations/")
    assert await queued(service.pipeline.database) == [("enqueue", reservation_id)]


async def test_an_enqueue_whose_item_cannot_be_stored_leaves_no_task_and_fails_alone(service):
    await service.pipeline.database.run("ALTER TABLE push_queue ADD CHECK (urgency < 1000)")
    priorities = [100, 100, 100, 999, 100]

    calls = [service.submit(priority=priority) for priority in priorities]
    outcomes = await asyncio.gather(*calls, return_exceptions=True)

    assert outcomes.pop(3).code() is StatusCode.INTERNAL
    assert sorted(await service.ids()) == sorted(outcomes)


async def test_the_shard_follows_the_dimensions(service):
    lists = [["a=1", "b=2"], ["b=2", "a=1"], *([f"a={n}"] for n in range(20))]
    shards = [
        (await service.EnqueueTask(task=task(slices=[{"dimensions": one}]))).task_to_run.shard
        for one in lists
    ]
    assert shards[0] == shards[1] and len(set(shards)) > 5


async def test_a_request_id_belongs_to_one_user_and_one_task(service):
    alice, bob = await service.user("alice"), await service.user("bob")
    first = await alice.EnqueueTask(task=task(env={"A": "1", "B": "2"}), request_id="once")
    await service.run(first.id)

    again = await alice.EnqueueTask(task=task(env={"B": "2", "A": "1"}), request_id="once")
    others = await bob.EnqueueTask(task=task(), request_id="once")
    with refused("INVALID_ARGUMENT", "request_id", "different task, 1"):
        await alice.EnqueueTask(task=task(), request_id="once")

    assert (again.id, state(again)) == (first.id, "SUCCEEDED")
    assert await service.ids() == [others.id, first.id]


async def test_a_request_id_that_comes_twice_in_a_batch_makes_one_task(service):
    same, other = ({"task": task(name=name), "request_id": "once"} for name in "ab")

    with refused("INVALID_ARGUMENT", "requests[1].request_id"):
        await service.BatchEnqueueTasks(requests=[other, same], atomic=True)
    results = (await service.BatchEnqueueTasks(requests=[same, other, same])).results

    assert [bool(one.status.code) for one in results] == [False, True, False]
    assert [results[0].id] == [results[2].id] == await service.ids()


async def test_only_the_owner_and_admins_see_the_environment_and_act_on_a_task(service):
    alice, bob = await service.user("alice"), await service.user("bob")
    task_id = (await alice.EnqueueTask(task=task(env={"KEY": "hunter2"}))).id

    for method in (bob.CancelTask, bob.HoldTask, bob.ReleaseTask, bob.MoveTask, bob.RetryTask):
        with refused("PERMISSION_DENIED", saying="only alice or an admin"):
            await method(id=task_id)
    with refused("PERMISSION_DENIED"):
        await bob.StreamOutput(id=task_id).read()
    await service.run(task_id)

    seen = [await bob.GetTask(id=task_id), await bob.WaitTask(id=task_id), await bob.ListTasks()]
    seen.append(await bob.WatchTasks(ids=[task_id]).read())
    assert all("alice" in str(one) and "hunter2" not in str(one) for one in seen)
    assert (await alice.GetTask(id=task_id)).env == (await service.get(task_id)).env != {}


async def test_an_older_bot_gets_no_task_with_an_option_that_it_would_ignore(service):
    cases = {
        "": {"env": {"A": "1"}, "umask": 0o22, "submit_env": {"PATH": "/bin"}},
        "prologue": {"prologue": "test -d /data"},
        "stdin_file": {"stdin_file": "in.txt"},
        "links, empty folders or a list in inputs": {"inputs": [{"path": "a", "kind": "FOLDER"}]},
        "a template in an output path": {"stdout_file": {"path": "%{host}.log"}},
    }
    for unknown, options in cases.items():
        reservation = await service.reservation(await service.submit(**options))
        claim = {"payload": payload_of(reservation), "attempt_token": "t" * 16}

        (result,) = (await service.ClaimTasks(bot_id="old", claims=[claim])).results

        if unknown:
            assert result.status.code == FAILED_PRECONDITION
            assert f"old must be upgraded to run a task with {unknown}" in result.status.message
            assert (await service.claim(reservation)).attempt == 1
        else:
            assert result.attempt == 1


async def test_a_claim_needs_the_secret_and_then_gives_the_command(service):
    task_id = await service.submit(env={"A": "1"})
    reservation = await service.reservation(task_id)
    guess = payload_of(reservation)
    guess.claim_secret = "0" * len(guess.claim_secret)

    wrong = await service.ClaimTasks(claims=[{"payload": guess, "attempt_token": "t" * 16}])
    right = await service.claim(reservation)

    assert wrong.results[0].status.code == FAILED_PRECONDITION and not wrong.tasks
    assert (right.attempt, right.task.command, right.task.env) == (1, ["true"], {"A": "1"})
    assert await service.state(task_id) == "RUNNING"


async def test_one_call_reports_and_claims_and_each_item_fails_alone(service):
    first, second = await service.submit(), await service.submit(env={"A": "1"})
    report = {"attempt": await service.start(first), "result": {"state": "SUCCEEDED"}}
    stranger = report | {"attempt": {"task_id": second, "attempt_token": "s" * 16}}
    claim = {"payload": payload_of(await service.reservation(second)), "attempt_token": "t" * 16}
    request = {
        "reports": [stranger, report],
        "claim": {"claims": [claim | {"attempt_token": ""}, claim]},
    }

    reply, again = await service.ReportAndClaim(**request), await service.ReportAndClaim(**request)

    assert [status.code for status in reply.statuses] == [FAILED_PRECONDITION, 0]
    assert [(bool(one.status.code), one.attempt) for one in reply.claim.results] == [
        (True, 0),
        (False, 1),
    ]
    assert reply.claim.tasks[0].env == {"A": "1"} and again.claim == reply.claim
    assert await service.states(first, second) == ["SUCCEEDED", "RUNNING"]
    writers = "SELECT xmin::text FROM task_result UNION SELECT xmin::text FROM task_to_run"
    assert len(await service.pipeline.database.rows(writers)) == 1


async def test_one_of_many_claims_wins_and_only_it_may_be_repeated(service):
    reservation = await service.reservation(await service.submit())

    claims = await asyncio.gather(*(service.claim(reservation) for _ in range(20)))

    (winner,) = [claim for claim in claims if claim.task]
    assert [claim.code for claim in claims].count(FAILED_PRECONDITION) == 19
    assert await service.claim(reservation, winner.ref.attempt_token) == winner
    loser = next(claim for claim in claims if claim.code)
    assert not await service.append(loser.ref, chunk(0, b"x"))
    assert not await service.report(loser.ref)


async def test_the_result_decides_the_final_state_which_never_changes(service):
    for outcome, exit_code in ("SUCCEEDED", 0), ("FAILED", 7), ("TIMED_OUT", 143):
        task_id = await service.submit()
        ref = await service.start(task_id, bot="w1")
        assert await service.report(ref, outcome, exit_code=exit_code)
        ended = await service.get(task_id)

        assert not await service.report(ref, "BOT_DIED")

        assert await service.get(task_id) == ended
        (attempt,) = ended.attempts
        assert (state(ended), ended.exit_code) == (outcome, exit_code)
        assert (attempt.number, attempt.bot, state(attempt)) == (1, "w1", outcome)
        times = ended.create_time, attempt.start_time, attempt.end_time
        assert 0 < times[0].ToNanoseconds() < times[1].ToNanoseconds() < times[2].ToNanoseconds()
        assert not ended.HasField("task_to_run")


async def test_retries_cover_a_failure_a_time_out_and_a_lost_bot_and_prefer_another_bot(service):
    task_id = await service.submit(retries=3, slices=[{"expire": {"seconds": 600}}])
    outcomes, tries = ["FAILED", "TIMED_OUT", "BOT_DIED", "BOT_DIED"], []

    for number, outcome in enumerate(outcomes):
        tries.append((await service.get(task_id)).task_to_run)
        avoided = (await service.reservation(task_id)).demand.avoid_bots
        assert avoided == [f"w{earlier}" for earlier in range(number)]
        await service.run(task_id, outcome, bot=f"w{number}")

    ended = await service.get(task_id)
    assert state(ended) == "BOT_DIED"
    assert [(one.number, state(one)) for one in ended.attempts] == list(enumerate(outcomes, 1))
    assert len({one.id for one in tries}) == len({one.reservation for one in tries}) == 4
    expiries = [one.expire_time.ToNanoseconds() for one in tries]
    assert expiries == sorted(set(expiries))


async def test_a_replaced_attempt_can_neither_write_nor_claim(service):
    task_id = await service.submit(retries=1)
    old_reservation = await service.reservation(task_id)
    old = await service.start(task_id)
    await service.report(old, "BOT_DIED")

    for _ in "pending", "running":
        assert not await service.append(old, chunk(0, b"late"))
        assert not await service.report(old, chunks=[chunk(0, b"late")])
        assert (await service.claim(old_reservation, old.attempt_token)).code
        new = await service.claim(await service.reservation(task_id), "the second token")

    assert await service.report(new.ref, "FAILED", [chunk(0, b"second")], exit_code=2)
    assert await service.output(task_id, attempt=1) == b""
    assert await service.output(task_id) == b"second"
    assert (await service.get(task_id)).exit_code == 2


async def test_an_eviction_spends_no_retry_whatever_the_exit_code(service):
    task_id = await service.submit()
    eviction = Eviction(cause="PREEMPTED", for_task="9")

    for _ in range(5):
        await service.run(task_id, "EVICTED", exit_code=0, eviction=eviction)
    waiting = await service.get(task_id)
    await service.run(task_id)

    assert state(waiting) == "PENDING" and not waiting.HasField("exit_code")
    assert [one.eviction for one in waiting.attempts] == [eviction] * 5
    assert await service.state(task_id) == "SUCCEEDED"


async def test_a_command_that_never_started_is_tried_three_more_times_without_a_retry(service):
    task_id = await service.submit()
    for _ in range(4):
        assert await service.state(task_id) == "PENDING"
        await service.run(task_id, "SETUP_FAILED", message="no room")

    ended = await service.get(task_id)
    assert (state(ended), ended.message) == ("BOT_DIED", "no room")


async def claimed_gang(service, **fields):
    task_id = await service.submit(**fields)
    reservation = await service.reservation(task_id)
    claims = [await service.claim(reservation, placement=placement(n, "a", "b")) for n in (0, 1)]
    return task_id, *(claim.ref for claim in claims)


async def test_the_last_claim_of_a_gang_releases_the_command_to_all(service):
    task_id = await service.submit()
    reservation = await service.reservation(task_id)

    def claim(rank, token):
        return service.claim(reservation, token * 16, placement(rank, "a", "b", "c"))

    early = [await claim(2, "c"), await claim(0, "a"), await claim(0, "a")]
    assert [(one.code, one.attempt, one.task) for one in early] == [(0, 0, None)] * 3
    assert (await claim(0, "x")).code and (await claim(3, "x")).code
    assert (await service.claim(reservation, placement=placement(1, "a", "b"))).code
    assert not await service.report(early[1].ref)
    assert await service.state(task_id) == "PENDING"

    released = [await claim(1, "b"), await claim(0, "a"), await claim(2, "c")]
    assert [(one.attempt, one.task.command) for one in released] == [(1, ["true"])] * 3
    (attempt,) = (await service.get(task_id)).attempts
    assert (attempt.bot, len(attempt.allocation.hosts)) == ("a", 3)


async def test_a_gang_stays_reapable_until_its_last_claim(service):
    task_id = await service.submit(slices=[{}, {}])
    first = await service.reservation(task_id)
    await service.claim(first, placement=placement(0, "a", "b"))

    assert await service.expire(first)

    assert (await service.claim(first, placement=placement(1, "a", "b"))).code
    second = await service.reservation(task_id)
    assert not (await service.claim(second, placement=placement(1, "a", "b"))).attempt
    assert (await service.claim(second, placement=placement(0, "a", "b"))).attempt == 1


@pytest.mark.parametrize(
    ("outcomes", "attempt_state", "task_state"),
    [
        (("SUCCEEDED", "SUCCEEDED"), "SUCCEEDED", "SUCCEEDED"),
        (("CANCELLED", "FAILED"), "FAILED", "FAILED"),
        (("FAILED", "EVICTED"), "EVICTED", "PENDING"),
        (("SETUP_FAILED", "CANCELLED"), "BOT_DIED", "BOT_DIED"),
    ],
)
async def test_a_gang_that_runs_everywhere_ends_with_its_last_report(
    service, outcomes, attempt_state, task_state
):
    task_id, first, second = await claimed_gang(service, launch="ALL")

    await service.report(first, outcomes[0])
    await service.report(first, outcomes[0])
    assert await service.state(task_id) == "RUNNING"
    await service.report(second, outcomes[1])

    ended = await service.get(task_id)
    assert (state(ended.attempts[0]), state(ended)) == (attempt_state, task_state)


async def test_a_gang_whose_holder_was_stopped_is_evicted_when_its_command_ends(service):
    task_id, runner, holder = await claimed_gang(service)

    await service.report(holder, "EVICTED")
    assert await service.state(task_id) == "RUNNING"
    await service.report(runner, "CANCELLED")

    again = await service.get(task_id)
    assert (state(again), state(again.attempts[0])) == ("PENDING", "EVICTED")


async def test_a_wait_gives_the_task_at_its_end_or_as_it_stands_at_the_timeout(service):
    task_id = await service.submit()
    endless = service.WaitTask(id=task_id)

    assert state(await service.WaitTask(id=task_id, timeout={"nanos": 10**7})) == "PENDING"
    await service.run(task_id, "FAILED", exit_code=3)

    assert (await endless).exit_code == 3


async def test_a_watch_sends_each_task_once_as_it_ends_and_then_closes(service):
    batch = await service.BatchEnqueueTasks(requests=requests(task(), task(), task()))
    ids = [one.id for one in batch.results]
    await service.run(ids[1])
    replies = aiter(service.WatchTasks(ids=[*ids, ids[0]]))

    assert [one.id for one in (await anext(replies)).tasks] == [ids[1]]
    for task_id in ids[2], ids[0]:
        await service.run(task_id)
        assert [one.id for one in (await anext(replies)).tasks] == [task_id]
    assert await anext(replies, None) is None
