"""bqueues, bhosts and lsload: the pool in LSF's columns."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from slotwise.client.connection import default_pool
from slotwise.common.errors import InputError, quoted
from slotwise.compat.jobs import all_bots
from slotwise.compat.options import Syntax
from slotwise.terminal.connect import connect
from slotwise.terminal.output import print_table
from slotwise.v1.pools_pb2 import Bot, GetPoolUsageRequest, PoolUsage

Named = TypeVar("Named", Bot, PoolUsage.Queue)


def _parse(program: str, words: Sequence[str]) -> tuple[bool, list[str]]:
    """Returns whether to print the headings, and the names to list."""
    options, names = Syntax(program, flags=("-w", "-noheader")).parse_anywhere(words)
    return "-noheader" not in options, names


def _chosen(everything: Iterable[Named], names: list[str], kind: str) -> list[Named]:
    by_name = {one.name: one for one in everything}
    for name in names:
        if name not in by_name:
            raise InputError(f"{quoted(name)}: No such {kind}")
    return [by_name[name] for name in names or by_name]


def bqueues(words: Sequence[str]) -> int:
    """List the queues, or those named, as LSF does. RUN counts slots, and PEND counts jobs."""
    has_headings, names = _parse("bqueues", words)
    with connect() as client:
        usage = client.pools.GetPoolUsage(GetPoolUsageRequest(pool=default_pool()))
    rows = []
    for queue in _chosen(usage.queues, names, "queue"):
        status, used = "Open:Inact" if queue.stopped else "Open:Active", queue.used.get("slots", 0)
        counts = (queue.pending + used, queue.pending, used, 0)
        rows.append((queue.name, 1, status, "-", "-", "-", "-", *counts))
    headings = "QUEUE_NAME PRIO STATUS MAX JL/U JL/P JL/H NJOBS PEND RUN SUSP"
    print_table(headings.split(), rows, has_headings=has_headings)
    return 0


def bhosts(words: Sequence[str]) -> int:
    """List the hosts, or those named, with their slots, as LSF does."""
    has_headings, names = _parse("bhosts", words)
    with connect() as client:
        bots = _chosen(all_bots(client), names, "host")
    rows = []
    for bot in bots:
        slots, used = bot.capacity.get("slots", 0), bot.used.get("slots", 0)
        is_open = bot.state in (Bot.IDLE, Bot.BUSY) and used < slots
        status = "ok" if is_open else "unavail" if bot.state == Bot.OFFLINE else "closed"
        rows.append((bot.name, status, "-", slots, used, used, 0, 0, 0))
    headings = "HOST_NAME STATUS JL/U MAX NJOBS RUN SSUSP USUSP RSV"
    print_table(headings.split(), rows, has_headings=has_headings)
    return 0


def lsload(words: Sequence[str]) -> int:
    """List the hosts, or those named, with their load. tmp, swp and mem are what is unreserved."""
    has_headings, names = _parse("lsload", words)
    with connect() as client:
        bots = _chosen(all_bots(client), names, "host")
    rows = []
    for bot in bots:
        forms = {"r15s": ".1f", "r1m": ".1f", "r15m": ".1f", "ut": ".0%"}
        load = [format(bot.load[name], form) if bot.load else "-" for name, form in forms.items()]
        free = [f"{bot.capacity[name] - bot.used[name]}M" for name in ("tmp", "swp", "mem")]
        status = "unavail" if bot.state == Bot.OFFLINE else "ok"
        rows.append((bot.name, status, *load, "-", "-", "-", *free))
    headings = "HOST_NAME status r15s r1m r15m ut pg ls it tmp swp mem"
    print_table(headings.split(), rows, has_headings=has_headings)
    return 0
