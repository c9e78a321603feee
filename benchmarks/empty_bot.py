"""Bots that go through the whole protocol (lease, claim, result) and start no process.

python -m benchmarks.empty_bot BOTS SLOTS
"""

import asyncio
import os
import sys

from benchmarks.system import announce_start
from slotwise.bot.attempt import ClaimedAttempt
from slotwise.bot.host import describe_worker
from slotwise.bot.protocol.session import BotLoop
from slotwise.bot.settings import BotSettings
from slotwise.common.channels import open_async_channel
from slotwise.common.process import raise_open_file_limit, run_role
from slotwise.v1.task_pb2 import Attempt

MARK = "marked"
_JOINING_AT_ONCE = 50


class EmptyRunner:
    async def run(self, attempt: ClaimedAttempt) -> Attempt:
        if attempt.task.name == MARK:
            announce_start()
        return Attempt(state=Attempt.SUCCEEDED, exit_code=0)

    async def trouble(self) -> None:
        return None


async def serve(stop: asyncio.Event) -> None:
    """Each bot has its own connection to the backend. They share one to the API."""
    count, slots = map(int, sys.argv[1:])
    server, token = os.environ["SLOTWISE_SERVER"], os.environ["SLOTWISE_TOKEN"]
    async with open_async_channel(server) as api, asyncio.TaskGroup() as bots:
        for number in range(count):
            settings = BotSettings(server, token, f"empty-{os.getpid()}-{number}")
            worker = describe_worker(settings.name, {"slots": slots}, {})
            bots.create_task(BotLoop(settings, api, worker, EmptyRunner()).run())
            if number % _JOINING_AT_ONCE == _JOINING_AT_ONCE - 1:
                await asyncio.sleep(0.2)
        print("ready", flush=True)


if __name__ == "__main__":
    raise_open_file_limit()
    run_role("bot", serve)
