"""sinfo: queues as partitions, and bots as nodes. Every partition has every node."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from slotwise.client import Client
from slotwise.client.connection import default_pool
from slotwise.common.errors import InputError
from slotwise.common.ids import DEFAULT
from slotwise.compat.jobs import all_bots, read_farm
from slotwise.compat.options import Syntax, last, last_given
from slotwise.compat.slurm.formats import Field, read_format, sorted_by
from slotwise.compat.slurm.hostlists import compress_hosts, expand_hosts
from slotwise.compat.slurm.jobs import listed
from slotwise.compat.slurm.syntax import short_names
from slotwise.compat.slurm.times import short_duration
from slotwise.terminal.connect import connect
from slotwise.v1.pools_pb2 import Bot, GetPoolUsageRequest

SYNTAX = Syntax(
    "sinfo",
    flags=("--all", "--noheader", "--Node", "--long", "--summarize", "--exact", "--responding"),
    valued=("--format", "--Format", "--partition", "--nodes", "--states", "--sort"),
    aliases=short_names("a:all h:noheader N:Node l:long s:summarize e:exact r:responding o:format")
    | short_names("O:Format p:partition n:nodes t:states S:sort"),
    refused={"--json": "`slotwise bots --json` gives JSON"},
)

_USUAL = "%#P %.5a %.10l %.6D %.6t %N"
_FORMATS = {
    "--long": "%#P %.5a %.10l %.6D %.11T %N",
    "--summarize": "%#P %.5a %.10l %.16F %N",
    "--Node": "%#N  %.6D %.9P %6t",
}
_SHORT_STATES = {"allocated": "alloc", "mixed": "mix", "draining": "drng", "drained": "drain"}
_OUT_OF_SERVICE = {
    Bot.DRAINING: "draining",
    Bot.DRAINED: "drained",
    Bot.UNHEALTHY: "drained",
    Bot.OFFLINE: "down",
}
_SUMS = ("D", "N", "C", "F", "A")
"""The letters of the fields that cover all the nodes of a line, and so never split it."""


class Partition(NamedTuple):
    name: str
    is_up: bool
    max_seconds: float | None
    default_seconds: float | None


class _Line(NamedTuple):
    partition: Partition
    bots: list[Bot]


def read_partitions(client: Client) -> list[Partition]:
    usage = client.pools.GetPoolUsage(GetPoolUsageRequest(pool=default_pool()))
    stopped = {queue.name for queue in usage.queues if queue.stopped}
    return [
        Partition(name, name not in stopped, queue.max_time_limit, queue.default_time_limit)
        for name, queue in read_farm(client).queues.items()
    ]


def node_state(bot: Bot) -> str:
    used = bot.used.get("slots", 0)
    usual = "idle" if not used else "mixed" if used < bot.capacity["slots"] else "allocated"
    return _OUT_OF_SERVICE.get(bot.state, usual)


def features(bot: Bot) -> str:
    """What `--constraint` can name."""
    pairs = [dimension.partition("=") for dimension in bot.dimensions]
    words = (
        word
        for key, _, values in pairs
        for word in (values.split("|") if key in ("feature", "gpu_model") else [key])
        if key != "id"
    )
    return ",".join(dict.fromkeys(words)) or "(null)"


def generic_resources(bot: Bot) -> str:
    return f"gpu:{count}" if (count := bot.capacity.get("gpu")) else "(null)"


def _of_first(read: Callable[[Bot], object]) -> Callable[[_Line], object]:
    return lambda line: read(line.bots[0]) if line.bots else "n/a"


def _short_state(bot: Bot) -> str:
    return _SHORT_STATES.get(node_state(bot), node_state(bot))


def _time(seconds: float | None, unset: str) -> str:
    return short_duration(seconds) if seconds else unset


def _cpu_counts(line: _Line) -> str:
    total = sum(bot.capacity["slots"] for bot in line.bots)
    used = sum(bot.used["slots"] for bot in line.bots)
    serving = (bot for bot in line.bots if bot.state not in _OUT_OF_SERVICE)
    idle = sum(bot.capacity["slots"] - bot.used["slots"] for bot in serving)
    return f"{used}/{idle}/{total - used - idle}/{total}"


def _node_counts(line: _Line) -> str:
    total, idle = len(line.bots), sum(node_state(bot) == "idle" for bot in line.bots)
    used = sum(bool(bot.used["slots"]) for bot in line.bots)
    return f"{used}/{idle}/{total - used - idle}/{total}"


def _starred(line: _Line) -> str:
    return line.partition.name + "*" * (line.partition.name == DEFAULT)


_FIELDS: list[Field[_Line]] = [
    Field("P", "partition", "PARTITION", _starred),
    Field("R", "partitionname", "PARTITION", lambda line: line.partition.name),
    Field("a", "available", "AVAIL", lambda line: "up" if line.partition.is_up else "down"),
    Field("l", "time", "TIMELIMIT", lambda line: _time(line.partition.max_seconds, "infinite")),
    Field("L", "defaulttime", "DEFAULTTIME", lambda x: _time(x.partition.default_seconds, "n/a")),
    Field("p", "prioritytier", "PRIO_TIER", lambda line: 1),
    Field("D", "nodes", "NODES", lambda line: len(line.bots)),
    Field("N", "nodelist", "NODELIST", lambda line: compress_hosts(b.name for b in line.bots)),
    Field("C", "cpusstate", "CPUS(A/I/O/T)", _cpu_counts),
    Field("F", "nodeaiot", "NODES(A/I/O/T)", _node_counts),
    Field("A", "nodeai", "NODES(A/I)", lambda line: _node_counts(line).rsplit("/", 2)[0]),
    Field("n", "nodehost", "HOSTNAMES", _of_first(lambda bot: bot.name)),
    Field("t", "statecompact", "STATE", _of_first(_short_state)),
    Field("T", "statelong", "STATE", _of_first(node_state)),
    Field("c", "cpus", "CPUS", _of_first(lambda bot: bot.capacity["slots"])),
    Field("m", "memory", "MEMORY", _of_first(lambda bot: bot.capacity["mem"])),
    Field("e", "freemem", "FREE_MEM", _of_first(lambda bot: bot.capacity["mem"] - bot.used["mem"])),
    Field("d", "disk", "TMP_DISK", _of_first(lambda bot: bot.capacity["tmp"])),
    Field("O", "cpusload", "CPU_LOAD", _of_first(lambda bot: f"{bot.load['r1m']:.2f}")),
    Field("G", "gres", "GRES", _of_first(generic_resources)),
    Field("f", "features", "AVAIL_FEATURES", _of_first(features)),
    Field("E", "reason", "REASON", _of_first(lambda bot: bot.message or "none")),
]


def sinfo(words: Sequence[str]) -> int:
    """List the partitions and their nodes as Slurm does, with -o or -O to format."""
    options, arguments = SYNTAX.parse_anywhere(words)
    if arguments:
        raise InputError(f"Unrecognized option: {arguments[0]}")
    style = last_given(options, "--Node") or last_given(options, *_FORMATS)
    shape = read_format(options, _FIELDS, _FORMATS.get(style, _USUAL))
    with connect() as client:
        partitions, bots = read_partitions(client), list(all_bots(client))
    if names := listed(options, "--partition"):
        partitions = [one for one in partitions if one.name in names]
    if hosts := set(expand_hosts(last(options, "--nodes"))):
        bots = [bot for bot in bots if bot.name in hosts]
    if states := {state.lower() for state in listed(options, "--states")}:
        bots = [bot for bot in bots if states & {"all", node_state(bot), _short_state(bot)}]
    if "--responding" in options:
        bots = [bot for bot in bots if bot.state != Bot.OFFLINE]
    telling = [column.field for column in shape.columns if column.field.letter not in _SUMS]
    groups: dict[tuple[object, ...], tuple[Partition, dict[str, Bot]]] = {}
    for partition in partitions:
        for own in [[bot] for bot in bots] or [[]] * (not hosts and not states):
            key = [field.value(_Line(partition, own)) for field in telling]
            key += [(partition.name, bot.name) for bot in own if "--Node" in options]
            groups.setdefault(tuple(key), (partition, {}))[1].update({b.name: b for b in own})
    lines = [_Line(partition, list(own.values())) for partition, own in groups.values()]
    order = last(options, "--sort") or "N" * ("--Node" in options)
    has_headings = "--noheader" not in options
    if has_headings and "--long" in options:
        print(time.strftime("%a %b %d %H:%M:%S %Y"))
    shape.print(sorted_by(lines, order, _FIELDS), has_headings=has_headings)
    return 0
