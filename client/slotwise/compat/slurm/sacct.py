"""sacct: jobs past and present, each with a line for its batch script."""

import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from slotwise.common.errors import InputError, naming, printable, quoted
from slotwise.compat.options import Options, Syntax, last, last_given
from slotwise.compat.slurm import jobs
from slotwise.compat.slurm.jobs import Job
from slotwise.compat.slurm.syntax import short_names
from slotwise.compat.slurm.times import long_duration, moment_text, parse_moment
from slotwise.terminal.connect import connect

SYNTAX = Syntax(
    "sacct",
    flags=(
        *("--allocations", "--noheader", "--parsable", "--parsable2", "--brief", "--allusers"),
        *("--helpformat", "--array", "--allclusters", "--duplicates", "--noconvert", "--local"),
    ),
    valued=(
        *("--format", "--jobs", "--user", "--name", "--state", "--starttime", "--endtime"),
        *("--partition", "--account", "--nodelist", "--qos", "--clusters", "--delimiter"),
        "--units",
    ),
    aliases=short_names("X:allocations n:noheader p:parsable P:parsable2 b:brief a:allusers j:jobs")
    | short_names("e:helpformat o:format u:user s:state S:starttime E:endtime r:partition q:qos")
    | short_names("A:account N:nodelist M:clusters L:allclusters D:duplicates")
    | {"--fields": "--format", "--accounts": "--account", "--uid": "--user"},
    refused={"--json": "`slotwise ls --json` gives JSON"},
)

_USUAL = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_BRIEF = "JobID,State,ExitCode"
_UNITS = "KMGTP"


class _Field(NamedTuple):
    name: str
    width: int
    """Below zero, it is aligned to the left."""
    of_job: Callable[[Job], object]
    of_batch: Callable[[Job], object] | None = None
    """For the batch script's line, if that differs."""


def _blank(job: Job) -> str:
    return ""


def _state(job: Job) -> str:
    """A job that is on its way out has already been cancelled or requeued."""
    if job.state == "COMPLETING":
        return "CANCELLED" if job.task.cancel_requested else "REQUEUED"
    return job.state


def _exit_code(job: Job) -> str:
    return "0:0" if job.state in ("CANCELLED", "TIMEOUT") and job.exit[1] else job.exit_text


def _batch_state(job: Job) -> str:
    return "CANCELLED" if job.exit[1] and job.state != "OUT_OF_MEMORY" else _state(job)


def _batch_cpus(job: Job) -> int:
    return sum(host.resources["slots"] for host in job.attempt.allocation.hosts[:1])


def _limit(job: Job) -> str:
    return long_duration(job.limit_seconds) if job.limit_seconds else "UNLIMITED"


def _cpu_time(job: Job) -> str:
    seconds, thousandths = divmod(job.attempt.cpu_time.ToMilliseconds(), 1000)
    text = long_duration(seconds)
    return f"{text[3:]}.{thousandths:03}" if thousandths and seconds < 3600 else text


def _memory(job: Job) -> str:
    mebibytes = job.allocated("mem") or job.task.mem_limit_mib * int(job.nodes)
    return jobs.size_text(mebibytes) if mebibytes else ""


def _submitted(job: Job) -> str:
    return moment_text(job.task.create_time.seconds, "")


_FIELDS = [
    _Field("JobID", -12, lambda job: job.id, lambda job: f"{job.id}.batch"),
    _Field("JobIDRaw", -12, lambda job: job.number, lambda job: f"{job.number}.batch"),
    _Field("JobName", 10, lambda job: job.task.name, lambda job: "batch"),
    _Field("Partition", 10, lambda job: job.task.queue, _blank),
    _Field("Account", 10, lambda job: job.task.project),
    _Field("AllocCPUS", 10, lambda job: job.cpus, _batch_cpus),
    _Field("AllocNodes", 10, lambda job: len(job.hosts), lambda job: 1),
    _Field("AllocTRES", 10, lambda job: job.resources if job.hosts else ""),
    _Field("State", 10, _state, _batch_state),
    _Field("Start", 19, lambda job: moment_text(job.attempt.start_time.seconds, "Unknown")),
    _Field("Submit", 19, _submitted),
    _Field("End", 19, lambda job: moment_text(job.task.end_time.seconds, "Unknown")),
    _Field("Elapsed", 10, lambda job: long_duration(job.elapsed_seconds)),
    _Field("ElapsedRaw", 10, lambda job: job.elapsed_seconds),
    _Field("Eligible", 19, _submitted),
    _Field("ExitCode", 8, _exit_code, lambda job: job.exit_text),
    _Field("DerivedExitCode", 15, _exit_code, _blank),
    _Field("Timelimit", 10, _limit, _blank),
    _Field("TimelimitRaw", 12, lambda job: job.limit_seconds // 60 or "UNLIMITED", _blank),
    _Field("TotalCPU", 10, _cpu_time),
    _Field("CPUTime", 10, lambda job: long_duration(job.elapsed_seconds * job.cpus)),
    _Field("CPUTimeRAW", 10, lambda job: job.elapsed_seconds * job.cpus),
    _Field("MaxRSS", 10, _blank, lambda job: f"{job.attempt.peak_memory_bytes >> 10}K"),
    _Field("ReqMem", 10, _memory, _blank),
    _Field("ReqCPUS", 8, lambda job: job.cpus, _batch_cpus),
    _Field("ReqTRES", 10, lambda job: job.resources, _blank),
    _Field("NCPUS", 10, lambda job: job.cpus, _batch_cpus),
    _Field("NNodes", 8, lambda job: job.nodes, lambda job: 1),
    _Field("NTasks", 8, _blank, lambda job: 1),
    _Field("NodeList", 15, lambda job: job.host_list or "None assigned", lambda j: j.attempt.bot),
    _Field("User", 9, lambda job: job.task.user, _blank),
    _Field("Cluster", 10, lambda job: job.task.pool),
    _Field("Comment", 14, lambda job: job.label("comment"), _blank),
    _Field("Constraints", 19, lambda job: job.label("constraint"), _blank),
    _Field("QOS", 10, lambda job: job.label("qos") or "normal", _blank),
    _Field("WCKey", 10, lambda job: job.label("wckey"), _blank),
    _Field("WorkDir", 20, lambda job: job.folder, _blank),
    _Field("Reason", 22, lambda job: job.reason if job.state == "PENDING" else "None", _blank),
    # These are not measured. Slurm too leaves them empty when it gathers no such figures.
    *(_Field(name, 10, _blank) for name in ("AveRSS", "AveCPU", "MaxVMSize", "AveVMSize")),
    *(_Field(name, 12, _blank) for name in ("MaxDiskRead", "MaxDiskWrite", "UserCPU", "SystemCPU")),
]


def sacct(words: Sequence[str]) -> int:
    """List your jobs since midnight, or those that -j, -S and --name choose, as Slurm does."""
    options, arguments = SYNTAX.parse_anywhere(words)
    if arguments:
        raise InputError(f"Unknown arguments: {' '.join(arguments)}")
    if "--helpformat" in options:
        print("\n".join(sorted(field.name for field in _FIELDS)))
        return 0
    usual = _BRIEF if "--brief" in options else os.environ.get("SACCT_FORMAT", _USUAL)
    fields = [_field(item) for item in jobs.listed(options, "--format") or usual.split(",")]
    unit = last(options, "--units").upper()
    if unit not in ("", *_UNITS):
        raise InputError(f"--units takes one of {_UNITS}")
    rows = list(_rows(_find(options), fields, options, unit))
    headings = [] if "--noheader" in options else [[field.name for field in fields]]
    if style := last_given(options, "--parsable", "--parsable2"):
        delimiter = options.get("--delimiter", ["|"])[-1]
        for row in headings + rows:
            print(delimiter.join(row) + delimiter * (style == "--parsable"))
        return 0
    if headings:
        print("".join(_cell(field.name[: abs(field.width)], field) for field in fields))
        print("".join(_cell("-" * abs(field.width), field) for field in fields))
    for row in rows:
        print("".join(map(_cell, row, fields)))
    return 0


def _field(item: str) -> _Field:
    """A name may be cut short, and the first that fits is meant."""
    if match := re.fullmatch(r"(\w+)(?:%(-?[0-9]{1,4}))?", item.strip()):
        for field in _FIELDS:
            if field.name.lower().startswith(match[1].lower()):
                return field._replace(width=int(match[2] or 0) or field.width)
    raise InputError(f"Invalid field requested: {quoted(item)}")


def _find(options: Options) -> list[Job]:
    ids, states = jobs.listed(options, "--jobs"), jobs.read_states(options, "--state")
    if "--jobs" in options and not ids:
        raise InputError("--jobs needs an id")
    if not (ids or last_given(options, "--user", "--allusers")):
        options = options | {"--me": [""]}
    midnight = parse_moment("today", datetime.now()).timestamp()
    start = _moment(options, "--starttime") or (1 if ids else midnight)
    end = _moment(options, "--endtime") or float("inf")
    with connect() as client:
        found = jobs.find_jobs(
            client,
            options,
            ids,
            ended_within_seconds=max(1, time.time() - start),
            folds="--array" not in options,
        )
    # The farm's clock may be ahead of this one, and "now" must not hide a new job.
    ends_now = last(options, "--endtime").lower() == "now"
    return [
        job
        for job in sorted(found, key=lambda job: int(job.array_id))
        if (ends_now or job.task.create_time.seconds <= end)
        and _state(job) in (states or [_state(job)])
    ]


def _moment(options: Options, name: str) -> float:
    if name not in options:
        return 0
    with naming(name):
        return max(1, parse_moment(last(options, name), datetime.now(), is_past=True).timestamp())


def _rows(
    found: list[Job], fields: list[_Field], options: Options, unit: str
) -> Iterator[list[str]]:
    for job in found:
        readers = [[field.of_job for field in fields]]
        if job.attempt.number and not (job.task.interactive or "--allocations" in options):
            readers.append([field.of_batch or field.of_job for field in fields])
        for line in readers:
            yield [
                _in_unit(text, unit) if field.name in ("MaxRSS", "ReqMem") else text
                for field, read in zip(fields, line, strict=True)
                for text in [printable(str(read(job)))]
            ]


def _in_unit(size: str, unit: str) -> str:
    if not (size and unit):
        return size
    amount = int(size[:-1]) * 1024.0 ** (_UNITS.index(size[-1]) - _UNITS.index(unit))
    return f"{amount:.2f}".removesuffix(".00") + unit


def _cell(text: str, field: _Field) -> str:
    width = abs(field.width)
    cut = text if len(text) <= width else text[: width - 1] + "+"
    return (cut.rjust(width) if field.width > 0 else cut.ljust(width)) + " "
