"""bjobs: tasks in the columns that LSF scripts parse."""

import itertools
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import grpc
from google.protobuf.timestamp_pb2 import Timestamp

from slotwise.client import Client, SlotwiseError, Task, has_ended, task_filter
from slotwise.client.tasks import is_array
from slotwise.common.errors import InputError, did_you_mean, printable, quoted
from slotwise.common.ids import array_index, parse_task_id
from slotwise.compat.lsf import LSF
from slotwise.compat.lsf.jobs import (
    HOST_TAG,
    PROJECT_TAG,
    UNFINISHED,
    expand_id,
    find_jobs,
)
from slotwise.compat.lsf.options import Options, Syntax, last
from slotwise.terminal.connect import connect
from slotwise.terminal.describe import command_line, detail, shortened
from slotwise.terminal.output import local_time, print_json, say

SYNTAX = Syntax(
    "bjobs",
    flags=("-a", "-d", "-p", "-r", "-s", "-w", "-noheader", "-json"),
    valued=("-u", "-q", "-J", "-P", "-o"),
    lookalikes=("-Jd",),
    hints={"-l": "`slotwise show ID` has the details", "-A": "`slotwise ls` sums up arrays"},
)

_STATS_BY_FLAG = {"-d": ("DONE", "EXIT"), "-p": ("PEND", "PSUSP"), "-r": ("RUN",), "-s": ("PSUSP",)}
_NONE_FOUND = {
    "-a": "",
    "-d": "recently finished ",
    "-p": "pending ",
    "-r": "running ",
    "-s": "suspended ",
}
_WIDTHS = {
    "jobid": 7,
    "user": 7,
    "stat": 5,
    "queue": 10,
    "from_host": 11,
    "exec_host": 11,
    "job_name": 10,
    "submit_time": 0,
}


def _stat(task: Task) -> str:
    if has_ended(task):
        return "DONE" if task.state == Task.SUCCEEDED else "EXIT"
    if task.suspended:
        return "USUSP"
    return "RUN" if task.state == Task.RUNNING else "PSUSP" if task.hold else "PEND"


def _tag(task: Task, prefix: str) -> str:
    return next((tag.removeprefix(prefix) for tag in task.tags if tag.startswith(prefix)), "")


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


_FIELDS: dict[str, Callable[[Task], object]] = {
    "jobid": lambda task: task.id.partition("[")[0],
    "jobindex": lambda task: array_index(parse_task_id(task.id)) or 0,
    "stat": _stat,
    "user": lambda task: task.user,
    "queue": lambda task: task.queue,
    "job_name": _job_name,
    "proj_name": lambda task: _tag(task, PROJECT_TAG) or "default",
    "from_host": lambda task: _tag(task, HOST_TAG),
    "exec_host": _exec_host,
    "first_host": lambda task: next(iter(_slots_by_host(task)), ""),
    "slots": lambda task: sum(_slots_by_host(task).values()) or "",
    "submit_time": lambda task: _time(task.create_time),
    "start_time": lambda task: _time(task.start_time),
    "finish_time": lambda task: _time(task.end_time),
    "run_time": _run_time,
    "exit_code": lambda task: task.exit_code or "",
    "exit_reason": lambda task: task.message,
    "pend_reason": lambda task: detail(task) if _stat(task) in _STATS_BY_FLAG["-p"] else "",
    "command": command_line,
}
_ALIASES = {
    "id": "jobid",
    "name": "job_name",
    "project": "proj_name",
    "proj": "proj_name",
    "cmd": "command",
}


class _Column(NamedTuple):
    field: str
    width: int = 0
    """Negative to align on the right."""

    def fit(self, text: str) -> str:
        if self.width < 0:
            return text[: -self.width].rjust(-self.width)
        return text[: self.width or None].ljust(self.width)


def bjobs(words: Sequence[str]) -> int:
    """List jobs as LSF does. The options are -a -d -p -r -s -w -u -q -J -P -o -noheader -json."""
    options, arguments = SYNTAX.parse_anywhere(words)
    ids = [task_id for text in arguments if text != "0" for task_id in expand_id(text)]
    if "-json" in options and "-o" not in options:
        raise InputError("-json needs -o, to say which fields")
    columns, delimiter = _parse_format(last(options, "-o")) if "-o" in options else ([], "")
    stats = {stat for flag, named in _STATS_BY_FLAG.items() if flag in options for stat in named}
    with_finished = bool(ids) or "-a" in options or "-d" in options
    queue = "" if ids else last(options, "-q")
    with connect() as client:
        jobs = list(_by_id(client, ids)) if ids else _by_filter(client, options, with_finished)
        tasks = (
            task
            for task in _with_elements(client, jobs, queue, with_finished)
            if not stats or "-a" in options or _stat(task) in stats
        )
        first = list(itertools.islice(tasks, 1))
        if "-json" in options:
            _print_records(itertools.chain(first, tasks), columns)
        elif first:
            _print_lines(itertools.chain(first, tasks), columns, delimiter, options)
        elif not ids:
            say(_none_found(options))
    return LSF.failure_code if ids and not jobs else 0


def _by_id(client: Client, ids: list[str]) -> Iterator[Task]:
    for task_id in ids:
        try:
            yield client.get(task_id)
        except SlotwiseError as error:
            if error.code != grpc.StatusCode.NOT_FOUND:
                raise
            say(f"Job <{task_id}> is not found")


def _by_filter(client: Client, options: Options, with_finished: bool) -> list[Task]:
    user, name, queue, project = (last(options, option) for option in ("-u", "-J", "-q", "-P"))
    return find_jobs(
        client, user=user, name=name, queue=queue, project=project, with_finished=with_finished
    )


def _with_elements(
    client: Client, jobs: list[Task], queue: str, with_finished: bool
) -> Iterator[Task]:
    states = () if with_finished else UNFINISHED
    for job in jobs:
        elements = task_filter(array=job.id, states=states, queue=queue)
        yield from client.list_tasks(elements) if is_array(job) else [job]


def _none_found(options: Options) -> str:
    if "-J" in options:
        return f"Job <{last(options, '-J')}> is not found"
    kind = next((kind for flag, kind in _NONE_FOUND.items() if flag in options), "unfinished ")
    return f"No {kind}job found"


def _parse_format(text: str) -> tuple[list[_Column], str]:
    """The columns and delimiter of a format such as `jobid stat: queue:10 delimiter=','`."""
    columns, delimiter = [], " "
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError(f"-o: {str(error).lower()}") from None
    for word in words:
        if word.lower().startswith("delimiter="):
            delimiter = word.partition("=")[2]
            continue
        name, colon, width = word.lower().partition(":")
        field = _ALIASES.get(name, name)
        digits = width.removeprefix("-")
        if field not in _FIELDS or (digits and not (digits.isdecimal() and len(digits) <= 4)):
            raise InputError(f"-o does not support {quoted(word)}{did_you_mean(name, _FIELDS)}")
        size = int(digits or _WIDTHS.get(field, 0)) if colon else 0
        columns.append(_Column(field, -size if width.startswith("-") else size))
    if not columns:
        raise InputError("-o needs at least one field")
    return columns, delimiter


def _value(task: Task, field: str) -> str:
    return printable(str(_FIELDS[field](task)))


def _print_records(tasks: Iterable[Task], columns: list[_Column]) -> None:
    records = [{one.field.upper(): _value(task, one.field) for one in columns} for task in tasks]
    print_json({"COMMAND": "bjobs", "JOBS": len(records), "RECORDS": records})


def _print_lines(
    tasks: Iterable[Task], columns: list[_Column], delimiter: str, options: Options
) -> None:
    if "-noheader" not in options:
        headings = [one.fit(one.field.upper()) for one in columns]
        standard = " ".join(field.upper().ljust(width) for field, width in _WIDTHS.items())
        print(delimiter.join(headings) if columns else standard)
    for task in tasks:
        if columns:
            print(delimiter.join(one.fit(_value(task, one.field) or "-") for one in columns))
            continue
        print(
            " ".join(_cell(task, field, "-w" in options).ljust(_WIDTHS[field]) for field in _WIDTHS)
        )
        if "-p" in options and (reason := _value(task, "pend_reason")):
            print(f" {reason};")


def _cell(task: Task, field: str, is_wide: bool) -> str:
    text, width = _value(task, field), _WIDTHS[field]
    if not text:
        return "" if field == "exec_host" and not is_wide else "-"
    if is_wide or field in ("jobid", "submit_time") or len(text) <= width:
        return text
    return f"*{text[1 - width :]}" if field == "job_name" else text[:width]
