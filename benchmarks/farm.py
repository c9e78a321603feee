"""Slotwise as a user gets it: the local farm, with its default settings, through the client."""

import asyncio
import os
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import psycopg

from benchmarks import empty_bot
from benchmarks.postgres import Postgres
from benchmarks.system import cpu_seconds, helper
from slotwise.client.asynchronous import AsyncClient
from slotwise.common.home import Home, LocalFarm, read_json
from slotwise.local.config import Config
from slotwise.local.processes import live_pids
from slotwise.v1.task_pb2 import Task

SLOTWISE = str(Path(sys.executable).with_name("slotwise"))
EMPTY_BOT_SLOTS = 3000

_PLAIN = Task(command=["true"])
_MARKED = Task(command=["true"], name=empty_bot.MARK)


class Farm:
    def __init__(self, home: Home, env: dict[str, str], postgres: Postgres) -> None:
        self.starts: asyncio.Queue[float] = asyncio.Queue()
        self.env = env
        self.home = home
        self.backlog_ends_at = 0
        """The last key of the tasks that are meant to stay pending."""
        self._other_pids = {"postgres": postgres.pid}
        self._stack = AsyncExitStack()
        self._idle_callers: list[AsyncClient] = []

    async def _open(self) -> None:
        self._addresses = farm = LocalFarm(**read_json(self.home.farm))
        self.client = await self._stack.enter_async_context(AsyncClient(farm.server, farm.token))
        self._database = await self._stack.enter_async_context(
            await psycopg.AsyncConnection.connect(farm.database_url, autocommit=True)
        )

    async def add_empty_bots(self, count: int, slots: int) -> None:
        env = self.env | {
            "SLOTWISE_SERVER": self._addresses.server,
            "SLOTWISE_TOKEN": Config.load(self.home).tokens["bot"],
            "SLOTWISE_LOG_LEVEL": "error",
        }
        self._other_pids["bot"] = await self._stack.enter_async_context(
            helper(empty_bot.__name__, count, slots, starts=self.starts, env=env)
        )
        while await self.value("SELECT count(session) FROM bot") < count:
            await asyncio.sleep(0.1)

    async def client_of(self, user: str) -> AsyncClient:
        """A client for somebody other than the farm's owner."""
        create = [SLOTWISE, "token", "create", user]
        token = subprocess.check_output(create, env=self.env, stderr=subprocess.DEVNULL, text=True)
        client = AsyncClient(self._addresses.server, token.strip())
        return await self._stack.enter_async_context(client)

    async def value(self, query: str, *parameters: object) -> Any:
        cursor = await self._database.execute(query.encode(), parameters)
        return (await cursor.fetchall())[0][0]

    def pids(self) -> dict[str, int]:
        return live_pids(self.home) | self._other_pids

    def cpu_seconds(self) -> dict[str, float]:
        """So far, by role. A real bot's includes its commands'."""
        spent = {role: cpu_seconds(pid) for role, pid in self.pids().items()}
        return spent | {"client": cpu_seconds(os.getpid(), with_descendants=False)}

    async def submit(self, *, marked: bool = False) -> None:
        """Each caller has a connection to itself, so no two calls can share a message."""
        if self._idle_callers:
            caller = self._idle_callers.pop()
        else:
            caller = AsyncClient(self._addresses.server, self._addresses.token)
            self._stack.push_async_callback(caller.close)
        await caller.enqueue(_MARKED if marked else _PLAIN)
        self._idle_callers.append(caller)

    async def submit_batch(self, count: int) -> None:
        await self.client.submit_many([_PLAIN] * count)

    async def is_drained(self) -> bool:
        newest = await self.value("SELECT max(key) FROM task_to_run")
        return (newest or 0) <= self.backlog_ends_at

    async def succeeded(self) -> int:
        query = "SELECT count(*) FROM task_result WHERE key > %s AND state = 'SUCCEEDED'"
        return await self.value(f"{query} AND array_counts IS NULL", self.backlog_ends_at)


@asynccontextmanager
async def running_farm(
    postgres: Postgres, *, real_slots: int = 0, **settings: str
) -> AsyncIterator[Farm]:
    """With no bot, unless it is to have a real one."""
    with postgres.fresh_database() as url, tempfile.TemporaryDirectory() as folder:
        env = {name: text for name, text in os.environ.items() if not name.startswith("SLOTWISE_")}
        env |= {"SLOTWISE_HOME": folder, "SLOTWISE_DATABASE_URL": url, **settings}
        bot = ["--slots", str(real_slots)] if real_slots else ["--no-bot"]
        subprocess.run([SLOTWISE, "up", *bot], env=env, check=True, capture_output=True)
        try:
            farm = Farm(Home(Path(folder)), env, postgres)
            async with farm._stack:
                await farm._open()
                yield farm
        finally:
            subprocess.run([SLOTWISE, "down"], env=env, check=True, capture_output=True)


@asynccontextmanager
async def farm_with_empty_bot(postgres: Postgres, **settings: str) -> AsyncIterator[Farm]:
    async with running_farm(postgres, real_slots=0, **settings) as farm:
        await farm.add_empty_bots(1, EMPTY_BOT_SLOTS)
        yield farm
