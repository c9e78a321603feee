"""`bjobs -l`: a job's history, in the sentences that tools search."""

from collections.abc import Iterator

from google.protobuf.timestamp_pb2 import Timestamp

from slotwise.client import Task, has_ended, succeeded
from slotwise.common.errors import printable
from slotwise.compat.lsf.fields import field_text
from slotwise.terminal.output import local_time

_HEADLINE = {
    "Job Name": "job_name",
    "User": "user",
    "Project": "proj_name",
    "Job Group": "job_group",
    "Status": "stat",
    "Queue": "queue",
    "Command": "command",
}
_SUBMISSION = {
    "CWD": "sub_cwd",
    "Output File": "output_file",
    "Error File": "error_file",
    "Requested Resources": "combined_resreq",
}
_SECTIONS = {
    "RUNLIMIT": ("runtimelimit", "{} min"),
    "MEMLIMIT": ("memlimit", "{}"),
    "PENDING REASONS:": ("pend_reason", "{};"),
    "MEMORY USAGE:": ("max_mem", "MAX MEM: {};"),
}


def detail_lines(task: Task) -> Iterator[str]:
    yield f"Job <{task.id}>{_facts(task, _HEADLINE)}"
    submitted = f"Submitted from host <{field_text(task, 'from_host')}>"
    yield _event(task.create_time, f"{submitted}{_facts(task, _SUBMISSION)};")
    if hosts := field_text(task, "exec_host"):
        yield _event(task.start_time, f"Started on <{hosts.replace(':', '> <')}>;")
    if has_ended(task):
        yield from _ending(task)
    for heading, (field, form) in _SECTIONS.items():
        if text := field_text(task, field):
            yield f"\n {heading}\n {form.format(text)}"


def _ending(task: Task) -> Iterator[str]:
    code, cpu = task.exit_code, field_text(task, "cpu_used").removesuffix(" second(s)")
    failure = f"Exited with exit code {code}." if code else "Exited."
    used = f" The CPU time used is {cpu} seconds." if cpu else ""
    yield _event(task.end_time, ("Done successfully." if succeeded(task) else failure) + used)
    if not succeeded(task):
        reason = field_text(task, "exit_reason") or printable(task.message)
        yield _event(task.end_time, f"Completed <exit>{f'; {reason}' if reason else ''}.")


def _facts(task: Task, fields: dict[str, str]) -> str:
    texts = ((label, field_text(task, field)) for label, field in fields.items())
    return "".join(f", {label} <{text}>" for label, text in texts if text)


def _event(moment: Timestamp, text: str) -> str:
    return f"{local_time(moment):%a %b %e %H:%M:%S}: {text}"
