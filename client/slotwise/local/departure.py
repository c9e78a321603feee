"""Stopping the local farm's bot ahead of its servers, which can then say how its tasks fared."""

import signal
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from slotwise.bot.files.outbox import Outbox
from slotwise.client.asynchronous import task_filter
from slotwise.client.blocking import Client
from slotwise.client.errors import SlotwiseError
from slotwise.common.home import Home, running_farm
from slotwise.local.config import Config
from slotwise.local.control import signal_supervisor
from slotwise.local.processes import StartedProcess, read_started
from slotwise.v1.task_pb2 import Attempt, Task

_POLL_SECONDS = 0.05
_LOOK_AGAIN_SECONDS = 1.0
_RETRY_SECONDS = 2


class Undelivered(NamedTuple):
    """The ids of tasks whose commands have ended, and whose results the farm does not have."""

    on_disk: set[str]
    in_memory: set[str]
    """Results that the disk was too full to take. Their keepers are still trying."""


def undelivered(home: Home) -> Undelivered:
    outboxes = list(map(Outbox, home.outboxes()))
    return Undelivered(
        {task_id for outbox in outboxes for task_id in outbox.written_ids()},
        {task_id for outbox in outboxes for task_id in outbox.unwritten_ids()},
    )


def stop_bot(
    home: Home, on_wait: Callable[[list[Task] | None], None], *, lets_finish: bool
) -> list[Task] | None:
    """Returns the tasks that this interrupted, or None if the servers could not say.

    `on_wait` is told first which tasks are running, or None if the servers cannot say.
    """
    farm, bot = running_farm(), read_started(home).get("bot")
    if not (farm and bot and bot.process()):
        return []
    name = Config.load(home).bot_name
    signal_supervisor(home, signal.SIGUSR1)
    with Client(
        farm.server, farm.token, tls_ca=farm.tls_ca, retry_seconds=_RETRY_SECONDS
    ) as client:
        running = _running_on(client, name)
        on_wait(running)
        # A bot that only has results to deliver would wait for ever on a farm that can't take them.
        while lets_finish and _has_commands(home, running) and not _exits(bot, _LOOK_AGAIN_SECONDS):
            running = _running_on(client, name)
        signal_supervisor(home, signal.SIGUSR2)
        while home.is_supervised() and not _exits(bot, _POLL_SECONDS):
            pass
        if running is None or bot.process():
            return None
        try:
            return list(filter(_was_evicted, (client.get(task.id) for task in running)))
        except SlotwiseError:
            return None


def _running_on(client: Client, bot_name: str) -> list[Task] | None:
    try:
        return [
            task
            for task in _running(client)
            if any(one.host == bot_name for one in task.attempts[-1].allocation.hosts)
        ]
    except SlotwiseError:
        return None


def _running(client: Client, array: str = "") -> Iterator[Task]:
    for task in client.list_tasks(task_filter(states="running", array=array)):
        if task.array_counts:
            yield from _running(client, task.id)
        elif task.attempts:
            yield task


def _has_commands(home: Home, running: list[Task] | None) -> bool:
    """Whether the bot may be running a task. With none listed, it may be claiming one."""
    return not running or not {task.id for task in running} <= set().union(*undelivered(home))


def _exits(bot: StartedProcess, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while bot.process():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _was_evicted(task: Task) -> bool:
    """Whether this bot's attempt was interrupted. Another bot may have begun the next."""
    ended = [attempt for attempt in task.attempts if attempt.state != Attempt.RUNNING]
    return bool(ended) and ended[-1].state == Attempt.EVICTED
