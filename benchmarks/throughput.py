"""Empty tasks and real commands, beside the peers. The systems take turns, run after run."""

import importlib.util
import subprocess
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import NamedTuple

from benchmarks.farm import Farm, farm_with_empty_bot, running_farm
from benchmarks.figures import Figure, ratio
from benchmarks.peers import slurm
from benchmarks.postgres import Postgres
from benchmarks.system import CALLERS, System, idle_delay_ms, in_batches, singly, tasks_per_second
from slotwise.v1.task_pb2 import Task

SINGLY, BATCHED, DELAY = "One a call", "Batches of 1,000", "Submit to start"
COMMANDS = "Real commands"
WORK = {SINGLY: (8000, singly), BATCHED: (50_000, in_batches)}
"""How many tasks a run has, and how they are submitted."""

_UNITS = {SINGLY: "tasks/s", BATCHED: "tasks/s", DELAY: "ms"}
_ARRAY_SIZE = 10_000
_MANY_SLOTS = 64


class Contender(NamedTuple):
    name: str
    start: Callable[[], AbstractAsyncContextManager[System]] | None
    """None if it is not installed."""
    singles: int = WORK[SINGLY][0]
    batched: int = WORK[BATCHED][0]
    delays: int = 50


def _contenders(postgres: Postgres) -> list[Contender]:
    pgqueuers, start_dbos = [None, None], None
    if importlib.util.find_spec("pgqueuer"):
        from benchmarks.peers import pgqueuer

        pgqueuers = [partial(pgqueuer.running, postgres, workers) for workers in (1, 2)]
    if importlib.util.find_spec("dbos"):
        from benchmarks.peers import dbos

        start_dbos = partial(dbos.running, postgres)
    return [
        Contender("Slotwise", partial(farm_with_empty_bot, postgres)),
        Contender("PgQueuer, one worker", pgqueuers[0]),
        Contender("PgQueuer, two workers", pgqueuers[1]),
        Contender("DBOS", start_dbos, 1500, 2000, 30),
        Contender("Slurm", slurm.running if slurm.is_installed() else None, 200, 200, 5),
    ]


class Runs:
    """Each figure's runs so far, and where Slotwise's CPU time went in the latest."""

    def __init__(self) -> None:
        self.values: defaultdict[str, list[float]] = defaultdict(list)
        self._profiles: dict[str, str] = {}

    async def time(
        self,
        name: str,
        system: System,
        count: int,
        submit_all: Callable[[System, int], Awaitable[None]],
    ) -> None:
        before = system.cpu_seconds() if isinstance(system, Farm) else {}
        self.values[name].append(await tasks_per_second(system, count, submit_all))
        if isinstance(system, Farm):
            spent = {role: now - before[role] for role, now in system.cpu_seconds().items()}
            each = ", ".join(
                f"{role} {seconds / count * 1e6:.0f}" for role, seconds in spent.items()
            )
            self._profiles[name] = f"CPU µs a task: {each}"

    async def time_all_work(self, label: str, farm: Farm) -> None:
        await warm_up(farm)
        for work, (count, submit_all) in WORK.items():
            await self.time(f"{work}: {label}", farm, count, submit_all)

    def compare(self, label: str, base: str, at_least: float) -> Iterator[Figure]:
        for work in WORK:
            figures = self.figure(f"{work}: {label}"), self.figure(f"{work}: {base}")
            yield from figures
            yield ratio(f"{work}, {label} to {base}", *figures, at_least=at_least)

    def figure(self, name: str, unit: str = "tasks/s") -> Figure:
        note = self._profiles.get(name, "") if self.values[name] else "missing: not installed"
        return Figure(name, self.values[name], unit, note)


async def warm_up(system: System) -> None:
    await tasks_per_second(system, 5 * CALLERS, singly)


async def empty_tasks(postgres: Postgres, count: int) -> AsyncIterator[Figure]:
    runs, contenders = Runs(), _contenders(postgres)
    for name, start, singles, batched, delays in contenders * count:
        if start:
            async with start() as system:
                await warm_up(system)
                runs.values[f"{DELAY}: {name}"].append(await idle_delay_ms(system, delays))
                await runs.time(f"{SINGLY}: {name}", system, singles, singly)
                await runs.time(f"{BATCHED}: {name}", system, batched, in_batches)
    goals = {SINGLY: {"at_least": 1.0}, BATCHED: {"at_least": 0.4}, DELAY: {"at_most": 3.0}}
    for work, unit in _UNITS.items():
        figures = {one.name: runs.figure(f"{work}: {one.name}", unit) for one in contenders}
        for figure in figures.values():
            yield figure
        ours = figures["Slotwise"]
        peers = [one for name, one in figures.items() if "PgQueuer" in name and one.runs]
        better = (min if work == DELAY else max)(peers, key=lambda one: one.value, default=None)
        yield ratio(f"{work}, to the better PgQueuer", ours, better, **goals[work])


async def recording(postgres: Postgres, count: int) -> AsyncIterator[Figure]:
    """Three times the runs, since the cost is far smaller than the noise of one."""
    runs = Runs()
    for setting in ("on", "off") * 3 * count:
        async with farm_with_empty_bot(postgres, SLOTWISE_RECORDING=setting) as farm:
            await runs.time_all_work(f"recording {setting}", farm)
    for figure in runs.compare("recording on", "recording off", at_least=0.9):
        yield figure


async def _submit_array(farm: Farm, count: int) -> None:
    await farm.client.enqueue(Task(command=["true"], array=f"1-{count}", submit_dir="/"))


def _xargs_per_second() -> float:
    began = time.monotonic()
    subprocess.run(["xargs", "-n1", f"-P{CALLERS}", "true"], input=b"x\n" * _ARRAY_SIZE, check=True)
    return _ARRAY_SIZE / (time.monotonic() - began)


async def real_commands(postgres: Postgres, count: int) -> AsyncIterator[Figure]:
    runs, xargs = Runs(), f"{COMMANDS}: xargs"
    names = {slots: f"{COMMANDS}: Slotwise, {slots} slots" for slots in (CALLERS, _MANY_SLOTS)}
    for _ in range(count):
        runs.values[xargs].append(_xargs_per_second())
        for slots, name in names.items():
            async with running_farm(postgres, real_slots=slots) as farm:
                await tasks_per_second(farm, 10 * slots, _submit_array)
                await runs.time(name, farm, _ARRAY_SIZE, _submit_array)
    yield runs.figure(xargs)
    for slots, name in names.items():
        yield (ours := runs.figure(name))
        yield ratio(f"{COMMANDS}, {slots} slots, to xargs", ours, runs.figure(xargs), at_least=0.7)


async def isolation(postgres: Postgres, count: int) -> AsyncIterator[Figure]:
    """Another user's commands on the local farm, beside its owner's, which are not isolated.

    They have a sandbox, and under root an account too. There are three times the runs, since the
    cost is smaller than the noise of one.
    """
    runs = Runs()
    plain, isolated = f"{COMMANDS}: the farm's owner", f"{COMMANDS}: another user, isolated"
    async with running_farm(postgres, real_slots=CALLERS) as farm:
        clients = {plain: farm.client, isolated: await farm.client_of("guest")}
        for name in [plain, isolated] * 3 * count:
            farm.client = clients[name]
            await tasks_per_second(farm, 10 * CALLERS, _submit_array)
            await runs.time(name, farm, _ARRAY_SIZE, _submit_array)
    figures = runs.figure(isolated), runs.figure(plain)
    for figure in (*figures, ratio(f"{COMMANDS}, isolated to not", *figures, at_least=0.9)):
        yield figure
