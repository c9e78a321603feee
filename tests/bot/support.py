"""Helpers for the bot's tests."""

import asyncio
import os
import signal
import sys
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta

import psutil
import pytest

from slotwise.bot.attempt import ClaimedAttempt
from slotwise.bot.output import OutputBudget, OutputQueue
from slotwise.bot.running.startup import open_runner
from slotwise.bot.settings import BotSettings
from slotwise.common.channels import open_async_channel
from slotwise.local.config import user_name
from slotwise.v1.scheduling_pb2 import Placement
from slotwise.v1.task_pb2 import Attempt, OutputChunk, Task
from tests.support.waiting import eventually

TOKEN = "the-bots-secret-token"

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


def sh(script):
    return ["sh", "-c", script]


def python(script):
    return [sys.executable, "-S", "-c", script]


def seconds(count):
    return timedelta(seconds=count)


def placed(slots=1, **resources):
    return Placement(
        allocation={"hosts": [{"host": "a", "resources": {"slots": slots, **resources}}]}
    )


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def numbers_in(path, count=1):
    """The numbers that commands wrote to the file, once there are enough."""
    text = path.read_text() if path.exists() else ""
    found = [int(word) for word in text.split()] if text.endswith("\n") else []
    return found if len(found) >= count else None


def until_exists(path):
    """A line of shell."""
    return f"until [ -e {path} ]; do sleep 0.02; done"


def take(output):
    chunks = output.offer()
    output.confirm()
    return chunks


def take_all(output):
    chunks = []
    while output.unsent_bytes:
        chunks += take(output)
    return chunks


def stream_of(chunks, stream):
    return b"".join(chunk.data for chunk in chunks if chunk.stream == stream)


@dataclass
class Ran:
    result: Attempt
    stdout: bytes
    stderr: bytes


class Host:
    """The bot's process half alone, with no farm."""

    def __init__(self, runner):
        self.runner = runner

    def start(self, command, task_id="12", placement=None, budget=None, **fields):
        output = OutputQueue(budget or OutputBudget(), 0, lambda: None)
        task = Task(command=command, **fields)
        attempt = ClaimedAttempt(
            task, task_id, "attempt-token", 1, placement or Placement(), output
        )
        return attempt, asyncio.create_task(self._finish(attempt))

    async def run(self, command, **options):
        return await self.start(command, **options)[1]

    async def _finish(self, attempt):
        result = await self.runner.run(attempt)
        chunks = take_all(attempt.output)
        attempt.close()
        return Ran(
            result, stream_of(chunks, OutputChunk.STDOUT), stream_of(chunks, OutputChunk.STDERR)
        )


@asynccontextmanager
async def open_host(work_dir, user=None, **options):
    # A channel connects only when it is called, and these tests move no files.
    options.setdefault("trusted", ("*",))
    settings = BotSettings(
        "127.0.0.1:0", TOKEN, "host", user=user or user_name(), work_dir=work_dir, **options
    )
    async with open_async_channel(settings.server) as api, open_runner(settings, api) as runner:
        yield Host(runner)


async def kill_and_wait(pid):
    os.kill(pid, signal.SIGKILL)
    await eventually(lambda: not is_running(pid))
