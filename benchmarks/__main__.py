"""Measures Slotwise beside its peers. Nothing else should be running."""

import argparse
import functools
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

import uvloop

from benchmarks import (
    calls,
    files,
    neighbours,
    relays,
    scale,
    spawning,
    startup,
    throughput,
    workflows,
)
from benchmarks.chart import chart
from benchmarks.figures import Figure
from benchmarks.long_requests import long_requests
from benchmarks.postgres import Postgres, running_postgres


async def scheduler(module: str, _: Postgres, count: int) -> AsyncIterator[Figure]:
    """Each run has a process of its own, since one row is its memory."""
    figures: dict[str, Figure] = {}
    for _run in range(count):
        lines = subprocess.check_output([sys.executable, "-m", module, "--json"])
        for row in map(json.loads, lines.splitlines()):
            goal = f"goal {row['goal']}" if row["goal"] else ""
            figure = Figure(f"Core: {row['name']}", [], row["unit"], goal)
            figures.setdefault(row["name"], figure).runs.append(row["value"])
    for figure in figures.values():
        yield figure


PARTS = {
    "empty": throughput.empty_tasks,
    "commands": throughput.real_commands,
    "isolation": throughput.isolation,
    "spawning": spawning.spawning,
    "recording": throughput.recording,
    "calls": calls.call_costs,
    "submit": startup.submit_process,
    "core": functools.partial(scheduler, "benchmarks.core"),
    "backlogs": functools.partial(scheduler, "benchmarks.backlogs"),
    "relays": relays.relays,
    "requests": long_requests,
    "bots": scale.many_bots,
    "neighbour": neighbours.heavy_neighbour,
    "graphs": workflows.skipped_graphs,
    "shipping": files.shipping,
    "store": files.log_growth,
    "million": scale.full_database,
}


async def measure(postgres: Postgres, parts: list[str], runs: int) -> list[Figure]:
    settings = ("server_version", "fsync", "synchronous_commit")
    described = ", ".join(f"{name} {postgres.setting(name)}" for name in settings)
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, PostgreSQL: {described}")
    figures = []
    for part in parts:
        print(f"\n{part}", flush=True)
        async for figure in PARTS[part](postgres, runs):
            print(figure, flush=True)
            figures.append(figure)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--runs", type=int, choices=range(1, 100), metavar="N", default=3)
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="also draw the comparison")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, running_postgres(Path(folder)) as postgres:
        figures = uvloop.run(measure(postgres, options.only, options.runs))
    if options.chart:
        options.chart.write_text(chart(figures))


if __name__ == "__main__":
    main()
