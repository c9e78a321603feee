"""Which of a job's nodes, CPUs and GPUs each task of a step gets."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from slotwise.common.errors import InputError, quoted
from slotwise.compat.options import Options, last, last_given
from slotwise.compat.slurm.resources import Gpus, read_gpus, read_hosts, read_nodes
from slotwise.compat.slurm.syntax import count


class Node(NamedTuple):
    """One of a job's hosts, with the positions of the CPUs and GPUs that a step may take."""

    rank: int
    name: str
    cpus: Sequence[int]
    gpus: Sequence[int]


class Share(NamedTuple):
    """A step's part of one node. The node has only what the step takes."""

    node: Node
    tasks: list[int]


class Request(NamedTuple):
    tasks: int
    cpus_per_task: int
    least_nodes: int
    most_nodes: int
    most_per_node: int
    gpus: Gpus
    is_cyclic: bool
    overcommits: bool


def usable_nodes(options: Options, nodes: Sequence[Node]) -> list[Node]:
    wanted, unwanted = read_hosts(options, "--nodelist"), read_hosts(options, "--exclude")
    if strangers := set(wanted) - {node.name for node in nodes}:
        raise InputError(f"--nodelist: {quoted(min(strangers))} is not one of this job's nodes")
    return [
        node
        for node in nodes[count(options, "--relative", least=0) :]
        if node.name not in unwanted and (not wanted or node.name in wanted)
    ]


def read_request(options: Options, env: Mapping[str, str], nodes: Sequence[Node]) -> Request:
    """Reads a step's options. `env` has the job's variables, which stand in for missing ones."""

    def inherited(name: str) -> int:
        return count({name: [env[name]]} if env.get(name) else {}, name)

    least, most = read_nodes(options)
    if "--nodelist" in options and not least:
        least = most = len(nodes)
    spread = min(most, len(nodes)) or len(nodes)
    per_node = count(options, "--ntasks-per-node")
    tasks = count(options, "--ntasks") or per_node * spread
    if least and not tasks:
        tasks = inherited("SLURM_NTASKS_PER_NODE") * spread
    tasks = tasks or inherited("SLURM_NTASKS") or spread
    if not last_given(options, "--gres", "--gpus", "--gpus-per-node", "--gpus-per-task"):
        options = options | {"--gpus-per-task": [env.get("SLURM_GPUS_PER_TASK", "0")]}
    distribution = last(options, "--distribution") or env.get("SLURM_DISTRIBUTION", "block")
    across_nodes = distribution.partition(":")[0].partition(",")[0].lower()
    if across_nodes not in ("block", "cyclic", "*"):
        raise InputError(f"--distribution={across_nodes} is not supported; use block or cyclic")
    request = Request(
        tasks=tasks,
        cpus_per_task=count(options, "--cpus-per-task") or inherited("SRUN_CPUS_PER_TASK"),
        least_nodes=min(least, tasks),
        most_nodes=min(spread, tasks),
        most_per_node=per_node or tasks,
        gpus=read_gpus(options),
        is_cyclic=across_nodes == "cyclic",
        overcommits="--overcommit" in options or "SLURM_OVERCOMMIT" in env,
    )
    if request.cpus_per_task:
        return request
    as_in_job = request._replace(cpus_per_task=inherited("SLURM_CPUS_PER_TASK") or 1)
    return as_in_job if lay_out(as_in_job, nodes) else request._replace(cpus_per_task=1)


def lay_out(request: Request, nodes: Sequence[Node]) -> list[Share]:
    """Deals the tasks out evenly over the roomiest nodes. Returns nothing if they do not fit."""
    gpus = request.gpus
    gpus_per_node = gpus.per_node or math.ceil(gpus.total / (request.most_nodes or 1))

    def room(node: Node) -> int:
        by_cpus = request.tasks if request.overcommits else len(node.cpus) // request.cpus_per_task
        by_gpus = len(node.gpus) // gpus.per_task if gpus.per_task else request.tasks
        fits = len(node.gpus) >= gpus_per_node
        return min(by_cpus, by_gpus, request.most_per_node) if fits else 0

    roomiest = sorted(filter(room, nodes), key=room, reverse=True)
    chosen = sorted(roomiest[: request.most_nodes])
    rooms = list(map(room, chosen))
    if len(chosen) < request.least_nodes or sum(rooms) < request.tasks:
        return []
    dealt = (at for turn in range(max(rooms)) for at, size in enumerate(rooms) if size > turn)
    places = list(itertools.islice(dealt, request.tasks))
    tasks: list[list[int]] = [[] for _ in chosen]
    for task, at in enumerate(places if request.is_cyclic else sorted(places)):
        tasks[at].append(task)
    return [
        Share(
            node._replace(
                cpus=() if request.overcommits else node.cpus[: len(own) * request.cpus_per_task],
                gpus=node.gpus[: gpus_per_node or len(own) * gpus.per_task],
            ),
            own,
        )
        for node, own in zip(chosen, tasks, strict=True)
    ]
