"""bjobs: tasks in the columns that LSF scripts parse."""

import itertools
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from slotwise.client import Client, Task
from slotwise.client.tasks import is_array
from slotwise.common.errors import InputError, did_you_mean, quoted
from slotwise.compat.jobs import UNFINISHED, find_job
from slotwise.compat.lsf import LSF
from slotwise.compat.lsf.details import detail_lines
from slotwise.compat.lsf.fields import ALIASES, FIELDS, field_text, stat
from slotwise.compat.lsf.jobs import FILTERS, chosen_elements, expand_id, find_jobs
from slotwise.compat.options import Options, Syntax, last
from slotwise.terminal.connect import connect
from slotwise.terminal.output import print_json, print_table, say

SYNTAX = Syntax(
    "bjobs",
    flags=("-a", "-d", "-p", "-r", "-s", "-w", "-l", "-A", "-X", "-noheader", "-json"),
    valued=(*FILTERS, "-m", "-o"),
    aliases={"-UF": "-l"},
    refused=dict.fromkeys(("-Jd", "-app", "-aps", "-gpu", "-sla", "-ss", "-sum", "-psum"), ""),
)

_STATS_BY_FLAG = {
    "-d": ("DONE", "EXIT"),
    "-p": ("PEND", "PSUSP"),
    "-r": ("RUN",),
    "-s": ("PSUSP", "USUSP"),
}
_NONE_FOUND = {
    "-a": "",
    "-d": "recently finished ",
    "-p": "pending ",
    "-r": "running ",
    "-s": "suspended ",
}
# PSI/J 0.9 raises on any reason that is not empty, and then never learns that its jobs have ended.
_FIELDS_THAT_PSIJ_READS = ["jobid", "stat", "exit_reason", "kill_reason", "suspend_reason"]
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


class _Column(NamedTuple):
    field: str
    width: int = 0
    """Negative to align on the right."""

    def fit(self, text: str) -> str:
        if self.width < 0:
            return text[: -self.width].rjust(-self.width)
        return text[: self.width or None].ljust(self.width)


def bjobs(words: Sequence[str]) -> int:
    """List jobs as LSF does: -a -d -p -r -s -u -q -J -P -g -m -w -l -A -o -noheader -json."""
    options, arguments = SYNTAX.parse_anywhere(words)
    ids = [task_id for text in arguments if text != "0" for task_id in expand_id(text)]
    if "-json" in options and "-o" not in options:
        raise InputError("-json needs -o, to say which fields")
    columns, delimiter = _parse_format(last(options, "-o")) if "-o" in options else ([], "")
    stats = {one for flag, named in _STATS_BY_FLAG.items() if flag in options for one in named}
    with_finished = bool(ids) or "-a" in options or "-d" in options
    with connect() as client:
        by_id = {task_id: find_job(client, task_id) for task_id in ids}
        missing = [task_id for task_id, job in by_id.items() if not job]
        jobs = [job for job in by_id.values() if job]
        if not ids:
            jobs = find_jobs(client, options, with_finished=with_finished)
        tasks: Iterator[Task] = (
            task
            for task in _with_elements(client, jobs, {} if ids else options, with_finished)
            if not stats or "-a" in options or stat(task) in stats
        )
        if "-json" in options:
            _print_records(tasks, columns, missing)
            return 0
        if "-A" in options:
            tasks = filter(is_array, jobs)
        if first := next(tasks, None):
            _print_tasks(itertools.chain([first], tasks), columns, delimiter, options)
        elif not ids:
            say(_none_found(options))
    for task_id in missing:
        say(f"Job <{task_id}> is not found")
    return LSF.failure_code if ids and not jobs else 0


def _with_elements(
    client: Client, jobs: list[Task], options: Options, with_finished: bool
) -> Iterator[Task]:
    states = () if with_finished else UNFINISHED
    for job in jobs:
        yield from chosen_elements(client, job, options, states) if is_array(job) else [job]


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
        field = ALIASES.get(name, name)
        digits = width.removeprefix("-")
        if field not in FIELDS or (digits and not (digits.isdecimal() and len(digits) <= 4)):
            raise InputError(f"-o does not support {quoted(word)}{did_you_mean(name, FIELDS)}")
        size = int(digits or _WIDTHS.get(field, 0)) if colon else 0
        columns.append(_Column(field, -size if width.startswith("-") else size))
    if not columns:
        raise InputError("-o needs at least one field")
    return columns, delimiter


def _print_records(tasks: Iterable[Task], columns: list[_Column], missing: list[str]) -> None:
    records = [
        {one.field.upper(): field_text(task, one.field) for one in columns} for task in tasks
    ]
    if [one.field for one in columns] == _FIELDS_THAT_PSIJ_READS:
        records = [record | {"EXIT_REASON": ""} for record in records]
    records += [{"JOBID": one, "ERROR": f"Job <{one}> is not found"} for one in missing]
    print_json({"COMMAND": "bjobs", "JOBS": len(records), "RECORDS": records})


def _print_tasks(
    tasks: Iterable[Task], columns: list[_Column], delimiter: str, options: Options
) -> None:
    if "-A" in options:
        headings = "JOBID ARRAY_SPEC OWNER NJOBS PEND DONE RUN EXIT SSUSP USUSP PSUSP"
        rows = map(_array_summary, tasks)
        print_table(headings.split(), rows, has_headings="-noheader" not in options)
    elif "-l" in options:
        for position, task in enumerate(tasks):
            print("-" * 78 if position else "", *detail_lines(task), sep="\n")
    else:
        _print_lines(tasks, columns, delimiter, options)


def _array_summary(array: Task) -> Sequence[object]:
    counts, suspended = array.array_counts, array.suspended_elements
    total, done, running = sum(counts.values()), counts["SUCCEEDED"], counts["RUNNING"]
    waiting = counts["WAITING"] + counts["PENDING"]
    held = counts["WAITING"] * array.hold
    failed = total - done - running - waiting
    numbers = (total, waiting - held, done, running - suspended, failed, 0, suspended, held)
    return array.id, f"{array.name}[{array.array}]", array.user, *numbers


def _print_lines(
    tasks: Iterable[Task], columns: list[_Column], delimiter: str, options: Options
) -> None:
    if "-noheader" not in options:
        headings = [one.fit(one.field.upper()) for one in columns]
        standard = " ".join(field.upper().ljust(width) for field, width in _WIDTHS.items())
        print(delimiter.join(headings) if columns else standard)
    for task in tasks:
        if columns:
            print(delimiter.join(one.fit(field_text(task, one.field) or "-") for one in columns))
            continue
        print(
            " ".join(_cell(task, field, "-w" in options).ljust(_WIDTHS[field]) for field in _WIDTHS)
        )
        if "-p" in options and (reason := field_text(task, "pend_reason")):
            print(f" {reason};")


def _cell(task: Task, field: str, is_wide: bool) -> str:
    text, width = field_text(task, field), _WIDTHS[field]
    if not text:
        return "" if field == "exec_host" and not is_wide else "-"
    if is_wide or field in ("jobid", "submit_time") or len(text) <= width:
        return text
    return f"*{text[1 - width :]}" if field == "job_name" else text[:width]
