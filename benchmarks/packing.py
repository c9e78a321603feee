"""Measures how much of a farm's GPUs get allocated: `python -m benchmarks.packing NODES PODS`.

The files are from Alibaba's GPU cluster trace of 2023. The tasks are shuffled, and topped up with
random draws until they ask for 130% of the GPUs. They arrive one at a time in the simulator, none
ends, and one that does not fit is passed over. A slot is a thousandth of a core.
"""

import argparse
import csv
import gzip
import random
import statistics
from pathlib import Path

from slotwise.common.units import GPU, PARTS_PER_GPU, from_count
from slotwise.farmfile.model import SLOTS, Farm
from slotwise.recording.narrator import Line
from slotwise.scheduler.events import Host, Job, Shape, Snapshot
from slotwise.scheduler.model.bite import Bite
from slotwise.sim.engine import simulate
from slotwise.sim.workload import Task, Workload

_DEMAND = 1.3
_GOAL_PERCENT = 95.39
_FARM = Farm.model_validate({"queues": {"default": {"strategy": "best_effort"}}})


def allocated_percent(hosts: list[Host], pods: list[Bite], seed: int) -> float:
    rng, capacity = random.Random(seed), sum(h.resources[GPU] for h in hosts) * PARTS_PER_GPU
    bites, asked = rng.sample(pods, len(pods)), sum(pod.gpus for pod in pods)
    while asked < _DEMAND * capacity:
        bites.append(rng.choice(pods))
        asked += bites[-1].gpus
    tasks = [
        Task(Job(str(at), _shape(bite), str(at), queued_at_ms=at), at, runs_ms=2 * len(bites))
        for at, bite in enumerate(bites)
    ]
    started = []

    def note(line: Line) -> None:
        if line["event"] == "start":
            started.append(bites[int(line["task"])])

    simulate(Workload(Snapshot(_FARM, tuple(hosts)), tasks, cycles_ms=range(len(tasks))), tell=note)
    return 100 * sum(bite.gpus for bite in started) / capacity


def _shape(bite: Bite) -> Shape:
    usage = f"rusage[mem={bite.mem}/host:gpu={from_count(GPU, bite.gpus)}]"
    return Shape(f"{usage} span[hosts=1]", bite.slots, bite.slots)


def _rows(path: Path) -> list[dict[str, str]]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        return list(csv.DictReader(file))


def _host(row: dict[str, str]) -> Host:
    columns = {SLOTS: "cpu_milli", "mem": "memory_mib", GPU: "gpu"}
    return Host(row["sn"], {resource: int(row[name]) for resource, name in columns.items()})


def _pod(row: dict[str, str]) -> Bite:
    gpus = int(row["num_gpu"]) * int(row["gpu_milli"])
    return Bite(gpus, max(1, int(row["cpu_milli"])), int(row["memory_mib"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", type=Path, help="openb_node_list_gpu_node.csv, or its .gz")
    parser.add_argument("pods", type=Path, help="openb_pod_list_default.csv, or its .gz")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], metavar="N")
    options = parser.parse_args()
    hosts, pods = list(map(_host, _rows(options.nodes))), list(map(_pod, _rows(options.pods)))
    percents = []
    for seed in options.seeds:
        percents.append(allocated_percent(hosts, pods, seed))
        print(f"Seed {seed}: {percents[-1]:.2f}% of the GPUs allocated", flush=True)
    mean = statistics.mean(percents)
    verdict = "met" if mean >= _GOAL_PERCENT else "MISSED"
    print(f"Mean: {mean:.2f}%; goal {_GOAL_PERCENT}% or more: {verdict}")


if __name__ == "__main__":
    main()
