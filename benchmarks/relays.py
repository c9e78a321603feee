"""Relays, from the client through one API to a real bot."""

import asyncio
import statistics
import time
from collections.abc import AsyncIterator

from benchmarks.farm import running_farm
from benchmarks.figures import Figure
from benchmarks.postgres import Postgres
from slotwise.client import AsyncClient, Task, Terminal

_KEYSTROKES = 500
_BYTES = 500 * 10**6
_BLOCK = bytes(10**6)


async def relays(postgres: Postgres, count: int) -> AsyncIterator[Figure]:
    measures = {
        _echo_ms: Figure("A keystroke's echo, 99th percentile", [], "ms", at_most=20),
        _output_rate: Figure("exec, output", [], "MB/s", at_least=50),
        _input_rate: Figure("exec, input", [], "MB/s", at_least=50),
    }
    async with running_farm(postgres, real_slots=1) as farm:
        client = farm.client
        task_id = await client.submit(["sleep", "3600"])
        while (await client.get(task_id)).state != Task.RUNNING:
            await asyncio.sleep(0.05)
        for measure, figure in measures.items():
            figure.runs.extend([await measure(client, task_id) for _ in range(count)])
            yield figure
        await client.cancel(task_id)


async def _echo_ms(client: AsyncClient, task_id: str) -> float:
    """The program does the echoing, as a shell or an editor would."""
    command = ["sh", "-c", "stty raw -echo; printf ready; exec cat"]
    seconds = []
    async with await client.exec(task_id, command, terminal=Terminal()) as relay:
        await relay.read()
        for _ in range(_KEYSTROKES):
            await asyncio.sleep(0.01)
            began = time.monotonic()
            await relay.write(b"k")
            echo = await relay.read()
            seconds.append(time.monotonic() - began)
            assert echo and echo.data == b"k"
    return statistics.quantiles(seconds, n=100, method="inclusive")[-1] * 1000


async def _output_rate(client: AsyncClient, task_id: str) -> float:
    began = time.monotonic()
    async with await client.exec(task_id, ["head", "-c", str(_BYTES), "/dev/zero"]) as relay:
        assert sum([len(piece.data) async for piece in relay]) == _BYTES
    return _BYTES / 1e6 / (time.monotonic() - began)


async def _input_rate(client: AsyncClient, task_id: str) -> float:
    began = time.monotonic()
    async with await client.exec(task_id, ["wc", "-c"]) as relay:
        for _ in range(_BYTES // len(_BLOCK)):
            await relay.write(_BLOCK)
        assert int((await relay.communicate())[0]) == _BYTES
    return _BYTES / 1e6 / (time.monotonic() - began)
