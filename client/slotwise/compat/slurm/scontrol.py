"""scontrol: showing things, and holding, requeueing or changing jobs."""

import os
import signal
from collections.abc import Callable, Sequence
from functools import partial

from slotwise.client import Client, Task
from slotwise.client.connection import default_pool
from slotwise.common.errors import InputError, naming, printable, quoted
from slotwise.compat.jobs import all_bots
from slotwise.compat.options import Syntax
from slotwise.compat.slurm import jobs, records
from slotwise.compat.slurm.hostlists import compress_hosts, expand_hosts
from slotwise.compat.slurm.ids import INVALID_ID, require_tasks, split_list
from slotwise.compat.slurm.sinfo import read_partitions
from slotwise.compat.slurm.syntax import short_names
from slotwise.compat.slurm.times import parse_limit
from slotwise.terminal.connect import connect

SYNTAX = Syntax(
    "scontrol",
    flags=("--oneliner", "--details", "--all", "--quiet"),
    aliases=short_names("o:oneliner d:details a:all Q:quiet"),
)

_ACTIONS: dict[str, Callable[[Client, str], Task]] = {
    "hold": Client.hold,
    "uhold": Client.hold,
    "release": Client.release,
    "suspend": Client.suspend,
    "resume": Client.resume,
    "requeue": Client.requeue,
    "requeuehold": partial(Client.requeue, hold=True),
}
_FOR_EVER = float(2**40)


def scontrol(words: Sequence[str]) -> int:
    """`show` jobs, nodes, partitions or hostnames; hold, release, requeue or `update` jobs."""
    options, arguments = SYNTAX.parse_anywhere(words)
    verb, *rest = arguments or [""]
    verb = verb.lower()
    if verb == "show" and rest:
        what, _, name = rest[0].partition("=")
        _show(what.lower(), [name] if name else rest[1:], on_one_line="--oneliner" in options)
    elif verb == "update":
        _update(rest)
    elif verb in _ACTIONS and rest:
        if verb.startswith("requeue") and "SLURM_JOB_ID" in os.environ:
            # A job that requeues itself must hear that this worked before the eviction ends us.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with connect() as client:
            for text in split_list(word.rpartition("=")[2] for word in rest):
                for task in require_tasks(client, text):
                    _ACTIONS[verb](client, task.id)
    elif verb == "ping":
        with connect() as client:
            client.user_name()
            print(f"Slurmctld(primary) at {client.connection.server} is UP")
    else:
        known = f"show, update, ping, {', '.join(_ACTIONS)}"
        raise InputError(f"scontrol does not support {quoted(' '.join(arguments))}; it has {known}")
    return 0


def _show(what: str, names: list[str], *, on_one_line: bool) -> None:
    if what in ("hostname", "hostnames"):
        if not (hosts := expand_hosts(",".join(names) or os.environ.get("SLURM_JOB_NODELIST", ""))):
            raise InputError("host list is empty")
        print("\n".join(hosts))
    elif what in ("hostlist", "hostlistsorted"):
        hosts = expand_hosts(",".join(names))
        hosts.sort(key=lambda host: (host.rstrip("0123456789"), len(host), host) * ("sort" in what))
        print(compress_hosts(hosts))
    elif what in ("conf", "config"):
        for name, value in records.settings(default_pool()).items():
            print(f"{name:23} = {value}")
    else:
        with connect() as client:
            found = _records(client, what.removesuffix("s"), names)
        for record in found:
            lines = (" ".join(f"{key}={value}" for key, value in one.items()) for one in record)
            text = (" " if on_one_line else "\n   ").join(map(printable, lines))
            print(text if on_one_line else f"{text}\n")


def _records(client: Client, what: str, names: list[str]) -> list[records.Record]:
    if what in ("job", "jobid"):
        seconds = _FOR_EVER if names else jobs.REMEMBERED_SECONDS
        found = jobs.find_jobs(client, {}, split_list(names), ended_within_seconds=seconds)
        if names and not found:
            raise InputError(INVALID_ID)
        if not found:
            print("No jobs in the system")
        return list(map(records.job_record, found))
    if what == "node":
        by_name = {bot.name: records.node_record(bot) for bot in all_bots(client)}
    elif what in ("part", "partition"):
        bots = list(all_bots(client))
        by_name = {one.name: records.partition_record(one, bots) for one in read_partitions(client)}
    else:
        raise InputError(f"scontrol does not support showing {quoted(what)}")
    wanted = expand_hosts(",".join(names)) or list(by_name)
    if unknown := set(wanted) - by_name.keys():
        raise InputError(f"{what.capitalize()} {quoted(min(unknown))} not found")
    return [by_name[name] for name in wanted]


def _update(words: list[str]) -> None:
    if len(words) > 1 and words[0].lower() in ("job", "jobid"):
        words = [f"jobid={words[1]}", *words[2:]]
    settings = {key.lower(): value for key, _, value in (word.partition("=") for word in words)}
    ids = settings.pop("jobid", "") or settings.pop("job", "")
    limit, queue = settings.pop("timelimit", ""), settings.pop("partition", "")
    if settings or not ids or not (limit or queue):
        unknown = f"does not support {quoted(min(settings))}; it " if settings else ""
        raise InputError(f"scontrol update {unknown}takes JobId, with TimeLimit or Partition")
    with connect() as client:
        for task in (task for text in split_list([ids]) for task in require_tasks(client, text)):
            client.move(task.id, queue=queue, time_limit=_new_limit(task, limit) if limit else None)


def _new_limit(task: Task, text: str) -> int:
    sign = {"+": 1, "-": -1}.get(text[0])
    with naming("TimeLimit"):
        seconds = parse_limit(text[1:] if sign else text)
        if not seconds or (sign and not task.time_limit.seconds):
            raise InputError("a job's limit can be set, but not lifted, and none can't be adjusted")
    return task.time_limit.seconds + sign * seconds if sign else seconds
