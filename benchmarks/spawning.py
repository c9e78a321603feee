"""The CPU time that a bot's runner and keepers spend on one command, with no farm around them."""

import asyncio
import os
import resource
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from pathlib import Path

import psutil

from benchmarks.figures import Figure
from benchmarks.postgres import Postgres
from benchmarks.system import CALLERS
from slotwise.bot.attempt import AttemptRunner, ClaimedAttempt
from slotwise.bot.output import OutputBudget, OutputQueue
from slotwise.bot.running.startup import open_runner
from slotwise.bot.settings import BotSettings
from slotwise.common.channels import open_async_channel
from slotwise.local.config import user_name
from slotwise.v1.scheduling_pb2 import Allocation, HostAllocation, Placement
from slotwise.v1.task_pb2 import Attempt, Task

_COMMANDS = 2000
_HOST = HostAllocation(host="host", resources={"slots": 1})


async def spawning(_: Postgres, count: int) -> AsyncIterator[Figure]:
    runs: defaultdict[str, list[float]] = defaultdict(list)
    submitters = {"trusted": user_name(), "isolated": "guest"}
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        # The channel is never called, since these commands have no files.
        settings = BotSettings(
            "127.0.0.1:0", "unused-token", _HOST.host, user=user_name(), work_dir=Path(folder)
        )
        async with open_async_channel(settings.server) as api, open_runner(settings, api) as runner:
            for _run in range(count):
                runs["xargs, in all"].append(_xargs_seconds())
                for kind, submitter in submitters.items():
                    await _run_commands(runner, submitter, 10 * CALLERS)
                    bot, keepers = time.process_time(), _keepers_seconds()
                    spent = {"commands": await _run_commands(runner, submitter, _COMMANDS)}
                    spent["bot"] = time.process_time() - bot
                    spent["keepers"] = _keepers_seconds() - keepers
                    for part, seconds in (*spent.items(), ("in all", sum(spent.values()))):
                        runs[f"{kind}, {part}"].append(seconds)
    for name, values in runs.items():
        yield Figure(
            f"CPU for one command: {name}", [one / _COMMANDS * 1e6 for one in values], "µs"
        )


async def _run_commands(runner: AttemptRunner, submitter: str, count: int) -> float:
    """Runs an array of `true`, and returns the CPU seconds of the commands themselves."""
    task = Task(command=["true"], submit_dir="/", user=submitter)
    placement, budget = Placement(allocation=Allocation(hosts=[_HOST])), OutputBudget()
    indices = iter(range(count))

    async def fill_slot() -> float:
        seconds = 0.0
        for index in indices:
            output = OutputQueue(budget, 0, lambda: None)
            attempt = ClaimedAttempt(task, f"1[{index}]", "token", 1, placement, output)
            result = await runner.run(attempt)
            attempt.close()
            assert result.state == Attempt.SUCCEEDED, result
            seconds += result.cpu_time.nanos / 1e9
        return seconds

    return sum(await asyncio.gather(*(fill_slot() for _ in range(CALLERS))))


def _keepers_seconds() -> float:
    """The times in /proc/PID/stat are too coarse for this."""
    children = psutil.Process().children(recursive=True)
    keepers = [one.pid for one in children if "keeper.main" in " ".join(one.cmdline())]
    return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in keepers) / 1e9


def _xargs_seconds() -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(["xargs", "-n1", f"-P{CALLERS}", "true"], input=b"x\n" * _COMMANDS, check=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
