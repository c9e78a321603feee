"""Calls that race through two API processes."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest

from slotwise.common.task_versions import TASK_VERSION
from slotwise.v1.payload_pb2 import TaskPayload
from tests.api.support import connected, state, task
from tests.support.waiting import wait_until


@pytest.fixture
def apis(own_farm, api):
    with ExitStack() as stack:
        addresses = [role.address for role in own_farm.all("api")]
        yield [stack.enter_context(connected(one, own_farm.admin_token)) for one in addresses]


def at_once(*calls):
    gate = threading.Barrier(len(calls))

    def run(call):
        gate.wait()
        return call()

    with ThreadPoolExecutor(len(calls)) as threads:
        return list(threads.map(run, calls))


def test_fifty_enqueues_with_one_request_id_make_one_task(apis):
    for name in "first", "second", "third":
        calls = [
            partial(api.EnqueueTask, task=task(name=name, hold=True), request_id=name)
            for api in apis * 25
        ]
        (task_id,) = {stored.id for stored in at_once(*calls)}
        assert [one.id for one in apis[0].ListTasks(filter={"name": name}).tasks] == [task_id]


def test_batches_with_the_same_request_ids_in_opposite_orders_agree(apis):
    batch = [{"task": task(name="both", hold=True), "request_id": f"both {n}"} for n in range(400)]

    forward, backward = at_once(
        partial(apis[0].BatchEnqueueTasks, requests=batch),
        partial(apis[1].BatchEnqueueTasks, requests=batch[::-1]),
    )

    assert list(forward.results) == backward.results[::-1]
    listed = apis[0].ListTasks(filter={"name": "both"}, page_size=1000).tasks
    assert sorted(one.id for one in listed) == sorted(one.id for one in forward.results)


def test_exactly_one_of_claim_cancel_and_expire_wins(own_farm, apis):
    unplaceable = task(slices=[{"dimensions": ["os=none"], "wait_for_capacity": True}])
    for order in list(itertools.permutations(range(3))) * 5:
        stored = apis[0].EnqueueTask(task=unplaceable)
        to_run = {"task_to_run_shard": stored.task_to_run.shard}
        to_run |= {"task_to_run_id": stored.task_to_run.id, "task_id": stored.id}
        ((secret,),) = own_farm.sql(
            "SELECT secret FROM task_to_run WHERE reservation_id = %s",
            stored.task_to_run.reservation.rpartition("/")[2],
        )
        claim = {"payload": TaskPayload(claim_secret=secret, **to_run), "attempt_token": "t" * 16}
        calls = [
            lambda api, claim=claim: api.ClaimTasks(
                bot_id="racer", claims=[claim], task_version=TASK_VERSION
            ),
            lambda api, stored=stored: api.CancelTask(id=stored.id),
            lambda api, to_run=to_run: api.ExpireSlice(reason="EXPIRED", **to_run),
        ]

        replies = at_once(*(partial(calls[n], apis[at % 2]) for at, n in enumerate(order)))

        claimed, cancelled, expired = (replies[order.index(n)] for n in range(3))
        if claimed.tasks:
            ref = {"task_id": stored.id, "attempt_token": "t" * 16}
            apis[0].ReportResults(reports=[{"attempt": ref, "result": {"state": "CANCELLED"}}])
        ended = apis[1].GetTask(id=stored.id)
        outcome = bool(claimed.tasks), expired.expired, bool(cancelled.notes)
        assert (*outcome, state(ended), len(ended.attempts)) in {
            (True, False, False, "CANCELLED", 1),
            (False, False, False, "CANCELLED", 0),
            (False, True, True, "EXPIRED", 0),
        }


def test_a_dependant_that_arrives_as_its_task_ends_is_never_left_waiting(apis):
    dependants = []
    for _ in range(20):
        first = apis[0].EnqueueTask(task=task(hold=True)).id
        _, dependant = at_once(
            partial(apis[0].CancelTask, id=first),
            partial(apis[1].EnqueueTask, task=task(after=[{"id": first}])),
        )
        dependants.append(dependant.id)

    ended = [apis[0].WaitTask(id=one, timeout={"seconds": 60}) for one in dependants]
    assert {state(one) for one in ended} == {"SKIPPED"}


def test_a_task_whose_first_slice_matches_no_bot_runs_on_its_second(api):
    stored = api.EnqueueTask(task=task(slices=[{"dimensions": ["os=Plan9"]}, {}]))
    assert state(api.WaitTask(id=stored.id)) == "SUCCEEDED"


def test_a_cancel_reaches_a_bot_with_no_free_slot(apis):
    busy = apis[0].EnqueueTask(task=task(command=["sh", "-c", "echo up; exec sleep 600"])).id
    next(apis[1].StreamOutput(id=busy, follow=True))
    queued = apis[0].EnqueueTask(task=task()).id
    wait_until(lambda: apis[0].GetTask(id=queued).pending_reason.reason != "DISPATCHING")
    assert state(apis[0].GetTask(id=queued)) == "PENDING"

    apis[1].CancelTask(id=busy)

    ended = apis[0].WaitTask(id=busy)
    assert (state(ended), ended.exit_code) == ("CANCELLED", 143)
    assert state(apis[0].WaitTask(id=queued)) == "SUCCEEDED"
