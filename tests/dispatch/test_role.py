"""The worker as a whole."""

import os
import signal
import subprocess
import sys

import pytest
from grpc import StatusCode
from prometheus_client import REGISTRY
from structlog.testing import capture_logs

from slotwise.common.errors import InputError
from slotwise.dispatch import dispatcher, follow_ups
from slotwise.dispatch.settings import WorkerSettings
from slotwise.pushqueue.store.dead_letters import list_dead_letters
from slotwise.v1.admin_pb2 import RetryDeadLetterRequest
from slotwise.v1.task_pb2 import Attempt, Dependency
from tests.support.queueing import queued
from tests.support.waiting import eventually


def counted(**labels):
    return REGISTRY.get_sample_value("slotwise_push_items_total", labels) or 0


async def test_outcomes_are_counted_and_warnings_are_rationed(pipeline):
    failed = {"handler": "enqueue", "outcome": "transient", "code": "INTERNAL"}
    created = {"handler": "enqueue", "outcome": "ok", "code": "OK"}
    before = counted(**failed), counted(**created)
    ids = [await pipeline.submit() for _ in range(3)]
    pipeline.backend.force = lambda verb, name: StatusCode.INTERNAL

    with capture_logs() as logs:
        await pipeline.step()
        pipeline.backend.force = lambda verb, name: None
        await pipeline.step()

    assert (counted(**failed), counted(**created)) == (before[0] + 3, before[1] + 3)
    assert [(log["log_level"], log["task_id"]) for log in logs] == [("warning", ids[0])]


async def test_a_refused_task_leaves_a_dead_letter_whose_retry_submits_it_again(pipeline):
    pipeline.backend.force = lambda verb, name: StatusCode.PERMISSION_DENIED
    with capture_logs() as logs:
        async with pipeline.working():
            task_id = await pipeline.submit()
            (letter,) = await eventually(lambda: list_dead_letters(pipeline.database, 9))
            pipeline.backend.force = lambda verb, name: None
            request = RetryDeadLetterRequest(id=letter.id)
            reply = await pipeline.admin.RetryDeadLetter(request, metadata=pipeline.metadata)
            await eventually(lambda: pipeline.backend.of(reply.new_task_id))

    assert (letter.task_id, letter.error) == (task_id, "PERMISSION_DENIED: as scripted")
    assert [log["task_id"] for log in logs if log["log_level"] == "error"] == [task_id]


async def test_a_handler_that_runs_out_of_time_is_tried_again(pipeline, monkeypatch):
    monkeypatch.setattr(dispatcher, "HANDLER_SECONDS", 0.05)
    pipeline.backend.thawed.clear()
    await pipeline.submit()

    assert await pipeline.step() == ["transient"]


async def test_follow_ups_that_miss_their_turn_get_the_next(pipeline, monkeypatch):
    monkeypatch.setattr(follow_ups, "_TURN_SECONDS", 0)
    first, reservation = await pipeline.place()
    arrays = [await pipeline.submit(array="1", after=[Dependency(id=first)]) for _ in range(3)]
    await pipeline.report(await pipeline.claim(reservation))

    assert await pipeline.step() == ["ok"]
    # The arrays are woken in one commit. Then each needs a turn to make its elements.
    assert await pipeline.step() == ["ok", "ok", "ok"]
    assert await pipeline.step() == ["ok", "untried", "untried"]
    async with pipeline.working():
        await eventually(lambda: all(pipeline.backend.of(f"{one}[1]") for one in arrays))


async def test_skipping_and_cancelling_arrays_needs_no_backend(pipeline):
    first, reservation = await pipeline.place()
    skipped = await pipeline.submit(array="1-600", after=[Dependency(id=first)])
    cancelled = await pipeline.submit(array="1-600")
    await pipeline.call("CancelTask", cancelled)
    await pipeline.report(await pipeline.claim(reservation), Attempt.FAILED)

    await pipeline.drain(closed_lanes=["default"])

    assert await pipeline.state(skipped) == "SKIPPED"
    assert await pipeline.state(cancelled) == "CANCELLED"


@pytest.fixture
def start_worker(pipeline):
    """Starts the role as a process of its own."""
    processes = []
    program = (
        "from functools import partial\n"
        "from slotwise.common.process import run_role\n"
        "from slotwise.dispatch.main import WorkerSettings, serve\n"
        "run_role('worker', partial(serve, WorkerSettings.load()))"
    )

    def start(**changes):
        settings = pipeline.settings.model_dump(exclude_defaults=True) | changes
        variables = {f"SLOTWISE_{name.upper()}": value for name, value in settings.items()}
        processes.append(
            subprocess.Popen([sys.executable, "-c", program], env=os.environ | variables)
        )
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


async def test_a_frozen_workers_items_wait_only_for_the_lease(pipeline, start_worker):
    pipeline.backend.thawed.clear()
    await pipeline.submit()
    worker = start_worker(queue_lease="500ms")
    await eventually(lambda: pipeline.backend.calls_begun)
    worker.send_signal(signal.SIGSTOP)
    pipeline.backend.thawed.set()

    assert await eventually(pipeline.step) == ["ok"]
    assert await queued(pipeline.database) == []


async def test_sigterm_gives_back_the_items_under_way_and_exits_cleanly(pipeline, start_worker):
    pipeline.backend.thawed.clear()
    await pipeline.submit()
    worker = start_worker(queue_lease="1h")
    await eventually(lambda: pipeline.backend.calls_begun)

    worker.terminate()

    await eventually(lambda: worker.poll() is not None)
    assert worker.returncode == 0
    pipeline.backend.thawed.set()
    assert await pipeline.step() == ["ok"]


@pytest.mark.parametrize("typed", ["0", "90", "3m"])
def test_a_retention_that_would_delete_everything_is_refused(typed):
    with pytest.raises(InputError, match=r"SLOTWISE_RETENTION.*90d"):
        WorkerSettings.load(database_url="unused", token="unused", retention=typed)


def test_tasks_are_kept_for_90_days_by_default():
    assert WorkerSettings.load(database_url="unused", token="unused").retention == 90 * 86400
