"""Logs in the Standard Workload Format of the Parallel Workloads Archive."""

import gzip
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from slotwise.common.errors import InputError, quoted
from slotwise.common.units import MAX_DURATION_SECONDS
from slotwise.farmfile.model import DEFAULT, SLOTS, Farm
from slotwise.request.model import MAX_SLOTS
from slotwise.scheduler.events import Host, Job, Shape, Snapshot
from slotwise.sim.workload import MAX_TASKS, Task, Workload, milliseconds

MAX_LINE_LENGTH = 10_000
MAX_LINES = 2 * MAX_TASKS
_FIELDS = 18
_PART_STATUSES = (2, 3, 4)
"""A line with one of these is one part of a job that was swapped out or checkpointed."""
_MAX_PROCS = re.compile(r";\s*MaxProcs\s*:\s*(\S*)", re.IGNORECASE)


class _Entry(NamedTuple):
    number: str
    submit_seconds: float
    run_seconds: float
    width: int
    limit_seconds: float
    user: str
    is_part: bool


class _Jobs:
    """A log's jobs. One that ran in parts has a line for each, and usually one for the whole."""

    def __init__(self) -> None:
        self._whole: list[_Entry] = []
        self._whole_numbers: set[str] = set()
        self._joined: dict[str, _Entry] = {}
        """By number, the sum of the parts of each job that has no line for the whole."""

    def __len__(self) -> int:
        return len(self._whole) + len(self._joined)

    def add(self, entry: _Entry) -> None:
        number = entry.number
        if entry.is_part and number in self._whole_numbers:
            return
        if entry.is_part and (first := self._joined.get(number)):
            seconds = max(first.run_seconds, 0) + max(entry.run_seconds, 0)
            self._joined[number] = first._replace(run_seconds=min(seconds, MAX_DURATION_SECONDS))
        elif entry.submit_seconds < 0:
            raise InputError("field 2, the submit time, is missing")
        elif entry.is_part:
            self._joined[number] = entry
        else:
            self._joined.pop(number, None)
            self._whole_numbers.add(number)
            self._whole.append(entry)

    def entries(self) -> list[_Entry]:
        return [*self._whole, *self._joined.values()]


def is_swf(path: Path) -> bool:
    return path.name.lower().endswith((".swf", ".swf.gz"))


def load_swf(path: Path, farm: Farm | None = None) -> Workload:
    """One host with `MaxProcs` slots, and every job in the default queue."""
    farm = farm or Farm()
    slots, jobs = 0, _Jobs()
    for number, line in _lines(path):
        try:
            if match := _MAX_PROCS.match(line):
                slots = _machine_size(match[1])
            elif line and not line.startswith(";"):
                jobs.add(_entry(line))
            if len(jobs) > MAX_TASKS or number > MAX_LINES:
                raise InputError(f"a log may have at most {MAX_TASKS:,} jobs")
        except InputError as error:
            raise InputError(f"line {number}: {error}") from None
    if not slots:
        raise InputError("the log does not give the machine's size; add a line '; MaxProcs: N'")
    entries = jobs.entries()
    skipped = Counter(cause for entry in entries if (cause := _skip_cause(entry, slots)))
    kept = [entry for entry in entries if not _skip_cause(entry, slots)]
    kept.sort(key=lambda entry: entry.submit_seconds)
    start = Snapshot(farm, (Host("machine", {SLOTS: slots}),))
    return Workload(start, list(_tasks(kept, farm)), skipped=skipped)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    opener = gzip.open if path.name.lower().endswith(".gz") else open
    number = 0
    try:
        # Only comments hold anything but ASCII, and a damaged number fails to parse anyway.
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            while line := file.readline(MAX_LINE_LENGTH + 1):
                number += 1
                if len(line) > MAX_LINE_LENGTH:
                    raise InputError(f"line {number}: over {MAX_LINE_LENGTH:,} characters long")
                yield number, line.strip()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"line {number + 1}: the gzip data is damaged ({error})") from None


def _machine_size(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= int(text) <= MAX_SLOTS:
        raise InputError(f"MaxProcs takes a number from 1 to {MAX_SLOTS:,}, not {quoted(text)}")
    return int(text)


def _entry(line: str) -> _Entry:
    fields = line.partition(";")[0].split()
    if len(fields) < _FIELDS:
        raise InputError(f"a job has {_FIELDS} numbers with spaces between, not {len(fields)}")
    values = [_number(position, text) for position, text in enumerate(fields, 1)]
    width = values[7] if values[7] > 0 else values[4]
    if not width.is_integer():
        raise InputError(f"a job can't use {width} processors")
    user, is_part = f"{values[11]:.15g}", values[10] in _PART_STATUSES
    return _Entry(fields[0], values[1], values[3], int(width), values[8], user, is_part)


def _number(position: int, text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        raise InputError(f"field {position}, {quoted(text)}, is not a number") from None
    if not abs(value) <= (MAX_DURATION_SECONDS if position in (2, 4, 9) else 2**63):
        raise InputError(f"field {position}, {quoted(text)}, is out of range")
    return value


def _skip_cause(entry: _Entry, slots: int) -> str | None:
    if entry.run_seconds <= 0:
        return "no run time"
    if entry.width <= 0:
        return "no width"
    return "wider than the machine" if entry.width > slots else None


def _tasks(entries: list[_Entry], farm: Farm) -> Iterator[Task]:
    queue = farm.queues[farm.require_queue(DEFAULT, DEFAULT)]
    shapes: dict[Shape, Shape] = {}
    for sequence, entry in enumerate(entries):
        limit = entry.limit_seconds if entry.limit_seconds > 0 else queue.implied_time_limit
        limit_ms = milliseconds(limit and min(limit, queue.max_time_limit or limit))
        shape = Shape(
            min_slots=entry.width, max_slots=entry.width, user=entry.user, time_limit_ms=limit_ms
        )
        at_ms, runs_ms = milliseconds(entry.submit_seconds), milliseconds(entry.run_seconds)
        shape = shapes.setdefault(shape, shape)
        job = Job(str(sequence), shape, entry.number, queue.default_priority, at_ms, sequence)
        expires_ms = at_ms + milliseconds(queue.default_expire) if queue.default_expire else None
        yield Task(job, at_ms, min(runs_ms, limit_ms or runs_ms), withdrawn_at_ms=expires_ms)
