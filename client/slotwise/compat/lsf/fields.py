"""The fields of `bjobs -o`: what LSF would say about a task."""

import time
from collections.abc import Callable

from google.protobuf.timestamp_pb2 import Timestamp

from slotwise.client import Task, has_ended
from slotwise.common.errors import printable
from slotwise.common.ids import array_index, parse_task_id
from slotwise.compat.lsf.jobs import GROUP_TAG, HOST_TAG, PROJECT_TAG
from slotwise.compat.lsf.report import exit_reason
from slotwise.terminal.describe import command_line, detail, shortened
from slotwise.terminal.output import local_time
from slotwise.v1.task_pb2 import Attempt


def stat(task: Task) -> str:
    if has_ended(task):
        return "DONE" if task.state == Task.SUCCEEDED else "EXIT"
    if task.suspended:
        return "USUSP"
    return "RUN" if task.state == Task.RUNNING else "PSUSP" if task.hold else "PEND"


def _tag(task: Task, prefix: str) -> str:
    return next(
        (tag.removeprefix(prefix) for tag in reversed(task.tags) if tag.startswith(prefix)), ""
    )


def _slots_by_host(task: Task) -> dict[str, int]:
    if not task.attempts or task.state in (Task.WAITING, Task.PENDING):
        return {}
    attempt = task.attempts[-1]
    hosts = attempt.allocation.hosts
    return {host.host: host.resources.get("slots", 1) for host in hosts} or {attempt.bot: 1}


def _exec_host(task: Task) -> str:
    counts = _slots_by_host(task).items()
    return ":".join(f"{slots}*{host}" if slots > 1 else host for host, slots in counts)


def _job_name(task: Task) -> str:
    _, bracket, index = task.id.partition("[")
    return (task.name or shortened(command_line(task), 200)) + bracket + index


def _time(moment: Timestamp) -> str:
    return f"{local_time(moment):%b %e %H:%M}" if moment.seconds else ""


def _run_time(task: Task) -> str:
    if not task.attempts:
        return "0 second(s)"
    last = task.attempts[-1]
    end = last.end_time.seconds or int(time.time())
    return f"{max(0, end - last.start_time.seconds)} second(s)"


def _last_attempt(task: Task) -> Attempt:
    return task.attempts[-1] if task.attempts else Attempt()


def _max_mem(task: Task) -> str:
    peak_bytes = _last_attempt(task).peak_memory_bytes
    return f"{-(-peak_bytes // 2**20)} Mbytes" if peak_bytes else ""


def _cpu_used(task: Task) -> str:
    attempt = _last_attempt(task)
    seconds = attempt.cpu_time.ToMilliseconds() / 1000
    return f"{seconds:.1f} second(s)" if attempt.HasField("cpu_time") else ""


def _command(task: Task) -> str:
    is_line = task.command[:2] == ["/bin/sh", "-c"] and len(task.command) == 3
    return task.command[2] if is_line else command_line(task)


FIELDS: dict[str, Callable[[Task], object]] = {
    "jobid": lambda task: task.id.partition("[")[0],
    "jobindex": lambda task: array_index(parse_task_id(task.id)) or 0,
    "stat": stat,
    "user": lambda task: task.user,
    "queue": lambda task: task.queue,
    "job_name": _job_name,
    "proj_name": lambda task: task.project or _tag(task, PROJECT_TAG) or "default",
    "job_group": lambda task: _tag(task, GROUP_TAG),
    "from_host": lambda task: _tag(task, HOST_TAG),
    "exec_host": _exec_host,
    "first_host": lambda task: next(iter(_slots_by_host(task)), ""),
    "nexec_host": lambda task: len(_slots_by_host(task)) or "",
    "slots": lambda task: sum(_slots_by_host(task).values()) or "",
    "nalloc_slot": lambda task: sum(_slots_by_host(task).values()),
    "nreq_slot": lambda task: task.slices[0].slots or 1,
    "combined_resreq": lambda task: task.slices[0].request,
    "submit_time": lambda task: _time(task.create_time),
    "start_time": lambda task: _time(task.start_time),
    "finish_time": lambda task: _time(task.end_time),
    "run_time": _run_time,
    "cpu_used": _cpu_used,
    "max_mem": _max_mem,
    "memlimit": lambda task: f"{task.mem_limit_mib} M" if task.mem_limit_mib else "",
    "runtimelimit": lambda task: round(task.time_limit.seconds / 60, 1) or "",
    "exit_code": lambda task: task.exit_code or "",
    "exit_reason": exit_reason,
    "pend_reason": lambda task: detail(task) if stat(task) in ("PEND", "PSUSP") else "",
    # These two hold what was typed after `bkill -C` and `bstop -C`, which is not kept.
    "kill_reason": lambda task: "",
    "suspend_reason": lambda task: "",
    "command": _command,
    "sub_cwd": lambda task: task.submit_dir,
    "output_file": lambda task: task.stdout_file.path,
    "error_file": lambda task: task.stderr_file.path,
}
ALIASES = {
    "id": "jobid",
    "name": "job_name",
    "project": "proj_name",
    "proj": "proj_name",
    "group": "job_group",
    "cmd": "command",
    "cresreq": "combined_resreq",
    "rtlimit": "runtimelimit",
}


def field_text(task: Task, field: str) -> str:
    return printable(str(FIELDS[field](task)))
