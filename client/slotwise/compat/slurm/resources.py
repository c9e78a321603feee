"""Tasks, nodes, CPUs, memory, GPUs and features, as slots and a resource request."""

import math
import re
from typing import NamedTuple

from slotwise.client import SliceSpec
from slotwise.common.errors import InputError, naming, quoted
from slotwise.common.units import parse_mebibytes
from slotwise.compat.options import Options, last, last_given
from slotwise.compat.slurm.hostlists import MAX_HOSTS, expand_hosts
from slotwise.compat.slurm.ids import split_list
from slotwise.compat.slurm.syntax import count

MEMORY_OPTIONS = ("--mem", "--mem-per-cpu", "--mem-per-gpu")

_MOST_SLOTS_OF_A_HOST = 4096
_MOST_ALTERNATIVES = 16
_WORD = r"[A-Za-z0-9_][A-Za-z0-9_.+-]*"
_LABEL = r"[A-Za-z_][A-Za-z0-9_.]*"


class Gpus(NamedTuple):
    """What a job or a step asks for. At most one of the counts is set."""

    model: str = ""
    per_node: int = 0
    per_task: int = 0
    total: int = 0


class Shape(NamedTuple):
    """How a job's tasks lie on its nodes."""

    tasks: int
    cpus_per_task: int
    tiles: tuple[int, ...]
    """The most tasks on a node, for each way that will do. With none, any way will."""
    spare_tasks: int = 0
    """Room that is reserved only so that the job gets as many nodes as it asked for."""

    @property
    def slots(self) -> int:
        return (self.tasks + self.spare_tasks) * self.cpus_per_task

    @property
    def least_nodes(self) -> int:
        return math.ceil((self.tasks + self.spare_tasks) / max(self.tiles, default=self.tasks))

    @property
    def tasks_by_node(self) -> list[int]:
        """This is empty if the scheduler has a choice."""
        if len(self.tiles) != 1:
            return []
        nodes, tile = self.least_nodes, self.tiles[0]
        if self.spare_tasks:
            return [len(range(node, self.tasks, nodes)) for node in range(nodes)]
        return [min(tile, self.tasks - node * tile) for node in range(nodes)]


class Needs(NamedTuple):
    shape: Shape
    placement: SliceSpec
    mem_limit_mib: int
    exclusive: bool
    takes_whole_node: bool
    gpus_per_node: int


def read_needs(options: Options) -> Needs:
    gpus = read_gpus(options)
    shape = _shape(options, gpus)
    amounts = _other_amounts(options)
    gpus_per_node = 0
    if total := gpus.total or gpus.per_task * shape.tasks:
        if not shape.tiles and total % shape.slots:
            shape = shape._replace(tiles=(shape.tasks,))
        by_tasks = gpus.per_task * max(shape.tiles, default=shape.tasks)
        gpus_per_node = by_tasks or math.ceil(total / shape.least_nodes)
        per_slot = f"gpu={total // shape.slots}/task"
        amounts.append(f"gpu={gpus_per_node}/host" if shape.tiles else per_slot)
    elif gpus_per_node := gpus.per_node:
        amounts.append(f"gpu={gpus_per_node}/host")

    memory = last_given(options, *MEMORY_OPTIONS)
    mebibytes = read_size(options, memory) if memory else 0
    # `--mem=0` asks for all of a node's memory, which leaves none for other jobs.
    exclusive = "--exclusive" in options or bool(memory and not mebibytes)
    takes_whole_node = "--exclusive" in options and shape.tiles == (shape.tasks,)
    if memory == "--mem-per-gpu":
        if not gpus_per_node:
            raise InputError("--mem-per-gpu needs a count of GPUs")
        mebibytes *= gpus_per_node
    if mebibytes:
        amounts.append(f"mem={mebibytes}M/{'task' if memory == '--mem-per-cpu' else 'host'}")
    if memory == "--mem-per-cpu":
        most_slots = max(shape.tiles, default=shape.tasks) * shape.cpus_per_task
        mebibytes = 0 if takes_whole_node else mebibytes * most_slots

    dimensions = [f"gpu_model={gpus.model}"] if gpus.model else []
    most = f",{max(shape.slots, _MOST_SLOTS_OF_A_HOST)}" if takes_whole_node else ""
    placement = SliceSpec(
        slots=f"{shape.slots}{most}",
        request=_request(shape, _conditions(options), amounts),
        dimensions=dimensions,
        # A Slurm job stays pending until a node turns up.
        wait_for_capacity=True,
    )
    return Needs(shape, placement, mebibytes, exclusive, takes_whole_node, gpus_per_node)


def read_nodes(options: Options) -> tuple[int, int]:
    """Returns the least and the most that `--nodes` allows, or zeros."""
    if "--nodes" not in options:
        return 0, 0
    match = re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", text := last(options, "--nodes"))
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise InputError(f"--nodes takes a count like 2 or a range like 2-4, not {quoted(text)}")
    return int(match[1]), int(match[2] or match[1])


def read_hosts(options: Options, name: str) -> list[str]:
    with naming(name):
        hosts = list(dict.fromkeys(expand_hosts(last(options, name))))
        for host in hosts:
            if not re.fullmatch(r"[\w.@:+-]+", host):
                raise InputError(f"{quoted(host)} is not a node's name")
    return hosts


def read_size(options: Options, name: str) -> int:
    with naming(name):
        return parse_mebibytes(last(options, name))


def read_gpus(options: Options) -> Gpus:
    asked = [
        ("per_node", item.removeprefix("gpu").removeprefix(":"))
        for item in _generic_resources(options)
        if item.partition(":")[0] == "gpu"
    ]
    if len(asked) > 1:
        raise InputError("--gres may name one kind of GPU")
    kinds = {"--gpus-per-node": "per_node", "--gpus": "total", "--gpus-per-task": "per_task"}
    asked += [(kind, last(options, name)) for name, kind in kinds.items() if name in options]
    gpus = Gpus()
    for kind, text in asked:
        match = re.fullmatch(rf"(?:(?![0-9]+$)({_WORD})(?::|$))?([0-9]{{0,6}})", text)
        if not match:
            raise InputError(f"{quoted(text)} is not a count of GPUs like 2 or a100:2")
        # Where several agree, as they must, the count for each node says the most.
        counts = [int(match[2] or 1) * (kind == one) for one in Gpus._fields[1:]]
        gpus = Gpus(match[1] or gpus.model, *(gpus[1:] if gpus.per_node else counts))
    return gpus if any(gpus[1:]) else Gpus()


def _generic_resources(options: Options) -> list[str]:
    items = split_list([last(options, "--gres")])
    return [re.sub(r"^gres[:/]", "", item) for item in items if item.lower() != "none"]


def _other_amounts(options: Options) -> list[str]:
    others = [item for item in _generic_resources(options) if item.partition(":")[0] != "gpu"]
    licences = split_list([last(options, "--licenses")])
    amounts = [f"tmp={read_size(options, '--tmp')}M/host"] if "--tmp" in options else []
    for name, items, scope in (("--gres", others, "host"), ("--licenses", licences, "job")):
        for item in items:
            if not (match := re.fullmatch(rf"({_LABEL})(?:@[\w.-]+)?(?::([0-9]+[KMGT]?))?", item)):
                raise InputError(f"{name}: {quoted(item)} is not NAME or NAME:COUNT")
            amounts.append(f"{match[1]}={match[2] or 1}/{scope}")
    return amounts


def _shape(options: Options, gpus: Gpus) -> Shape:
    least, most = read_nodes(options)
    if hosts := read_hosts(options, "--nodelist"):
        if least > len(hosts):
            raise InputError("--nodelist must name at least as many nodes as --nodes asks for")
        least = most = min(most or len(hosts), len(hosts))
    tasks, per_node = count(options, "--ntasks"), count(options, "--ntasks-per-node")
    nodes = least or (math.ceil(tasks / per_node) if tasks and per_node else 1)
    gpu_count = gpus.total or gpus.per_node * nodes
    tasks = tasks or per_node * nodes or count(options, "--ntasks-per-gpu") * gpu_count
    if gpus.per_task and "--gpus" in options:
        tasks = tasks or int(last(options, "--gpus").rpartition(":")[2] or 0) // gpus.per_task
    tasks = tasks or nodes
    for_gpus = count(options, "--cpus-per-gpu") * (gpu_count or gpus.per_task * tasks)
    cpus = count(options, "--cpus-per-task") or math.ceil(for_gpus / tasks) or 1
    if "--overcommit" in options:
        tasks, per_node, least, most = nodes, 0, nodes, nodes
    if per_node and tasks > per_node * (most or tasks):
        raise InputError(f"{tasks} tasks do not fit on {most} nodes with {per_node} on each")
    shape = _tiled(Shape(tasks, cpus, ()), min(least, tasks), min(most, tasks), per_node)
    if shape.least_nodes > MAX_HOSTS:
        raise InputError(f"a job may ask for at most {MAX_HOSTS:,} nodes")
    fewest_tasks = min(shape.tasks_by_node, default=1)
    return shape._replace(
        cpus_per_task=max(cpus, math.ceil(count(options, "--mincpus") / fewest_tasks))
    )


def _tiled(shape: Shape, least_nodes: int, most_nodes: int, per_node: int) -> Shape:
    tasks = shape.tasks
    if not least_nodes:
        tile = min(per_node, tasks) or (tasks if tasks == 1 else 0)
        return shape._replace(tiles=(tile,) if tile else ())
    least_nodes = max(least_nodes, math.ceil(tasks / (per_node or tasks)))
    tiles = dict.fromkeys(math.ceil(tasks / nodes) for nodes in range(least_nodes, most_nodes + 1))
    if exact := [tile for tile in tiles if math.ceil(tasks / tile) >= least_nodes]:
        return shape._replace(tiles=tuple(exact[:_MOST_ALTERNATIVES]))
    tile = math.ceil(tasks / least_nodes)
    return shape._replace(tiles=(tile,), spare_tasks=tile * least_nodes - tasks)


def _conditions(options: Options) -> list[str]:
    conditions = [f'hname!="{host}"' for host in read_hosts(options, "--exclude")]
    if choices := [f'hname=="{host}"' for host in read_hosts(options, "--nodelist")]:
        conditions.append(f"({' || '.join(choices)})")
    if constraint := last(options, "--constraint").replace(" ", ""):
        if not re.fullmatch(r"[\w.+=&,|()-]+", constraint, re.ASCII):
            raise InputError(
                f"--constraint: {quoted(constraint)} is not supported; join features with & and |"
            )
        conditions.append(f"({re.sub(r'[&,]+|[|]+|[^&,|()]+', _term, constraint)})")
    return conditions


def _term(match: re.Match[str]) -> str:
    """A feature is a label, or a value of the label `feature` or `gpu_model`."""
    word = match[0]
    if word[0] in "&,|":
        return " || " if word[0] == "|" else " && "
    label, equals, value = word.partition("=")
    if equals:
        return f'{label}=="{value}"'
    as_label = f"defined({word}) || " if re.fullmatch(_LABEL, word) else ""
    return f'({as_label}feature=="{word}" || gpu_model=="{word}")'


def _request(shape: Shape, conditions: list[str], amounts: list[str]) -> str:
    sections = [f"select[{' && '.join(conditions)}]"] if conditions else []
    sections += [f"rusage[{':'.join(amounts)}]"] if amounts else []
    spans = [
        "span[hosts=1]" if tile == shape.tasks else f"span[ptile={tile * shape.cpus_per_task}]"
        for tile in shape.tiles
    ] or [f"span[block={shape.cpus_per_task}]"]
    ways = [" ".join([*sections, span]) for span in spans]
    return ways[0] if len(ways) == 1 else " || ".join(f"{{{way}}}" for way in ways)
