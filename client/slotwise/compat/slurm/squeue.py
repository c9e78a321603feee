"""squeue: the jobs that are unfinished, or have only just ended."""

import os
import time
from collections.abc import Sequence

from slotwise.common.errors import InputError
from slotwise.compat.options import Syntax, last
from slotwise.compat.slurm import jobs
from slotwise.compat.slurm.formats import Field, read_format, sorted_by
from slotwise.compat.slurm.ids import INVALID_ID, require_tasks, split_list
from slotwise.compat.slurm.jobs import Job
from slotwise.compat.slurm.syntax import short_names
from slotwise.compat.slurm.times import moment_text, short_duration
from slotwise.terminal.connect import connect

SYNTAX = Syntax(
    "squeue",
    flags=("--noheader", "--long", "--array", "--me", "--start", "--all", "--local", "--noconvert"),
    valued=(
        *("--format", "--Format", "--states", "--sort", "--user", "--name", "--partition"),
        *("--account", "--nodelist", "--qos", "--clusters"),
    ),
    optional=("--jobs",),
    aliases=short_names("h:noheader l:long r:array a:all o:format O:Format t:states S:sort j:jobs")
    | short_names("u:user n:name p:partition A:account w:nodelist q:qos M:clusters")
    | {"--users": "--user"},
    refused={"--json": "`slotwise ls --json` gives JSON"},
)

_USUAL = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
_START = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R"
_NULL = "(null)"


def _limit(job: Job, less_seconds: int = 0) -> str:
    seconds = job.limit_seconds
    return short_duration(max(0, seconds - less_seconds)) if seconds else "UNLIMITED"


def _hosts_or_reason(job: Job) -> str:
    has_reason = job.state in ("PENDING", "FAILED", "TIMEOUT", "OUT_OF_MEMORY", "DEADLINE")
    return f"({job.reason})" if has_reason else job.host_list


def _start(job: Job) -> str:
    return moment_text(job.attempt.start_time.seconds or job.task.begin_time.seconds, "N/A")


FIELDS: list[Field[Job]] = [
    Field("i", "jobarrayid", "JOBID", lambda job: job.id),
    Field("A", "jobid", "JOBID", lambda job: job.number),
    Field("F", "arrayjobid", "ARRAY_JOB_ID", lambda job: job.array_id),
    Field("K", "arraytaskid", "ARRAY_TASK_ID", lambda job: job.index or "N/A"),
    Field("j", "name", "NAME", lambda job: job.task.name or _NULL),
    Field("u", "username", "USER", lambda job: job.task.user),
    Field("a", "account", "ACCOUNT", lambda job: job.task.project or _NULL),
    Field("P", "partition", "PARTITION", lambda job: job.task.queue),
    Field("q", "qos", "QOS", lambda job: job.label("qos") or "normal"),
    Field("k", "comment", "COMMENT", lambda job: job.label("comment") or _NULL),
    Field("w", "wckey", "WCKEY", lambda job: job.label("wckey") or _NULL),
    Field("f", "feature", "FEATURES", lambda job: job.label("constraint") or _NULL),
    Field("b", "tres-per-node gres", "TRES_PER_NODE", lambda job: job.label("gres") or "N/A"),
    Field("t", "statecompact", "ST", lambda job: jobs.SHORT_STATES[job.state]),
    Field("T", "state", "STATE", lambda job: job.state),
    Field("r", "reason", "REASON", lambda job: job.reason),
    Field("R", "reasonlist", "NODELIST(REASON)", _hosts_or_reason),
    Field("N", "nodelist", "NODELIST", lambda job: job.host_list),
    Field("B", "batchhost", "EXEC_HOST", lambda job: job.attempt.bot or "n/a"),
    Field("Y", "schednodes", "SCHEDNODES", lambda job: _NULL),
    Field("D", "numnodes", "NODES", lambda job: job.nodes),
    Field("C", "numcpus", "CPUS", lambda job: job.cpus),
    Field("m", "minmemory", "MIN_MEMORY", lambda job: jobs.size_text(job.task.mem_limit_mib)),
    Field("M", "timeused", "TIME", lambda job: short_duration(job.elapsed_seconds)),
    Field("l", "timelimit", "TIME_LIMIT", _limit),
    Field("L", "timeleft", "TIME_LEFT", lambda job: _limit(job, job.elapsed_seconds)),
    Field("V", "submittime", "SUBMIT_TIME", lambda j: moment_text(j.task.create_time.seconds, "")),
    Field("S", "starttime", "START_TIME", _start),
    Field("e", "endtime", "END_TIME", lambda job: moment_text(job.end_seconds, "N/A")),
    Field("E", "dependency", "DEPENDENCY", lambda job: job.label("dependency") or _NULL),
    Field("Q", "prioritylong", "PRIORITY", lambda job: 10**9 - job.task.priority),
    Field("p", "priority", "PRIORITY", lambda job: f"{1 - job.task.priority / 10**9:.14f}"),
    Field("Z", "workdir", "WORK_DIR", lambda job: job.folder),
    Field("o", "command", "COMMAND", lambda job: job.label("command") or _NULL),
    Field("", "numtasks", "TASKS", lambda job: job.label("ntasks") or 1),
    Field("", "exit_code", "EXIT_CODE", lambda job: job.exit[0] << 8 | job.exit[1]),
    Field("", "tres-alloc tres", "TRES_ALLOC", lambda job: job.resources),
    Field("", "cluster", "CLUSTER", lambda job: job.task.pool),
]


def squeue(words: Sequence[str]) -> int:
    """List jobs as Slurm does, with -j -u -n -p -t -A -w to choose, and -o or -O to format."""
    options, arguments = SYNTAX.parse_anywhere(words)
    if arguments and "--jobs" not in options:
        raise InputError(f"Unrecognized option: {arguments[0]}")
    ids = split_list([*options.get("--jobs", []), *arguments])
    usual = os.environ.get("SQUEUE_FORMAT", _USUAL)
    default = _START if "--start" in options else _LONG if "--long" in options else usual
    shape = read_format(options, FIELDS, default)
    usual_states = {"PENDING"} if "--start" in options else jobs.UNFINISHED_STATES
    states = jobs.read_states(options, "--states") or usual_states
    seconds = 0 if states <= jobs.UNFINISHED_STATES else jobs.REMEMBERED_SECONDS
    with connect() as client:
        found = jobs.find_jobs(
            client, options, ids, ended_within_seconds=seconds, folds="--array" not in options
        )
        if len(ids) == 1 and not found:
            ended = require_tasks(client, ids[0])[0].end_time.seconds
            if 0 < ended < time.time() - jobs.REMEMBERED_SECONDS:
                raise InputError(f"{INVALID_ID}: {ids[0]}")
    found = sorted_by(found, last(options, "--sort") or "P,T", FIELDS)
    has_headings = "--noheader" not in options
    if has_headings and "--long" in options:
        print(time.strftime("%a %b %d %H:%M:%S %Y"))
    shape.print((job for job in found if job.state in states), has_headings=has_headings)
    return 0
