"""Tasks as people describe them, in Python, on the command line and in task files."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta

from google.protobuf.duration_pb2 import Duration

from slotwise.client.connection import default_pool
from slotwise.client.stamps import stamp_directory
from slotwise.common.errors import FieldError, InputError, quoted
from slotwise.common.units import parse_duration, parse_mebibytes
from slotwise.v1.task_pb2 import Dependency, Slice, Task

Seconds = str | float | timedelta
"""Such as `"1h30m"` or `90`."""
Strings = str | Sequence[str]
PathLike = str | os.PathLike[str]

_TASK_ID = re.compile(r"[0-9]+(\[[0-9]+\])?")
_MAX_NUMBER = 2**31 - 1
_TEXT_FIELDS = ("command", "env", "name", "tags", "array", "after", "after_any", "after_failure")


@dataclass(frozen=True, slots=True, kw_only=True)
class SliceSpec:
    """One way to place a task. It adds to the task's dimensions, and overrides the rest."""

    slots: int | str | None = None
    """A count, or the least and the most, such as `"2,8"`."""
    request: Strings = ()
    """In LSF's resource requirement syntax. Several are merged."""
    dimensions: Strings | Mapping[str, str] = ()
    expire: Seconds | None = None
    wait_for_capacity: bool | None = None


@dataclass(frozen=True, slots=True)
class _Command:
    command: Sequence[str]


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskSpec(_Command):
    """A command and how to run it. Each field is the `slotwise submit` option of that name."""

    name: str = ""
    tags: Strings = ()
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: PathLike = ""
    pool: str = ""
    namespace: str = ""
    queue: str = ""
    priority: int | None = None
    time_limit: Seconds | None = None
    grace: Seconds | None = None
    retries: int = 0
    array: str = ""
    launch: str = ""
    """`first` or `all`."""
    mem_limit: int | str | None = None
    """MiB, or a size such as `"16G"`."""
    exclusive: bool = False
    hold: bool = False

    slots: int | str | None = None
    request: Strings = ()
    dimensions: Strings | Mapping[str, str] = ()
    expire: Seconds | None = None
    wait_for_capacity: bool = False
    slices: Sequence[SliceSpec] = ()

    after: Strings = ()
    """Ids; in a graph, also the names of its other tasks."""
    after_any: Strings = ()
    after_failure: Strings = ()

    inputs: PathLike | Sequence[PathLike] = ()
    collect: Strings = ()
    output: PathLike = ""
    error: PathLike = ""
    merge_streams: bool = False
    no_rerun: bool = False
    """Once started, it is never queued again: an eviction ends it."""


def to_message(spec: TaskSpec) -> Task:
    """The task without its inputs, which must be uploaded first. Raises `FieldError`."""
    if isinstance(spec.command, str) or not spec.command:
        raise FieldError("give the program and its arguments as a list", "command")
    _check_is_text(spec)
    try:
        task = Task(
            command=spec.command,
            name=spec.name,
            env=spec.env,
            submit_dir=working_directory(),
            pool=spec.pool or default_pool(),
            namespace=spec.namespace,
            queue=spec.queue,
            array=spec.array,
            exclusive=spec.exclusive,
            hold=spec.hold,
            no_rerun=spec.no_rerun,
        )
        _add_limits(task, spec)
        _add_slices(task, spec)
        _add_dependencies(task, spec)
        _add_paths(task, spec)
        if spec.tags:
            task.tags.extend(strings(spec.tags))
    except UnicodeError as error:
        given = quoted(getattr(error, "object", ""))
        raise InputError(f"{given} is not UTF-8, as all of a task's text must be") from None
    return task


def _check_is_text(spec: TaskSpec) -> None:
    """Protobuf's own complaint about a number or a Path names neither field nor value."""
    for name in _TEXT_FIELDS:
        value = getattr(spec, name)
        if not value or isinstance(value, str):
            continue
        parts = [*value, *value.values()] if isinstance(value, Mapping) else value
        for part in parts if isinstance(parts, Sequence) else [parts]:
            if not isinstance(part, str):
                raise FieldError(f"{name} takes text, not {part!r:.60}; pass it to str()", name)


def strings(value: Strings) -> Sequence[str]:
    return [value] if isinstance(value, str) else value


def is_task_id(text: str) -> bool:
    return _TASK_ID.fullmatch(text) is not None


def working_directory() -> str:
    with suppress(FileNotFoundError):
        return os.getcwd()
    return ""


@contextmanager
def _blaming(*path: str | int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise FieldError(str(error), *path, *getattr(error, "path", ())) from None


def whole_number(number: int, name: str) -> int:
    if not 0 <= number <= _MAX_NUMBER:
        raise FieldError(f"{quoted(number)} is {'negative' if number < 0 else 'too large'}", name)
    return number


def _set_duration(duration: Duration, value: Seconds | None, name: str) -> None:
    if value is None:
        return
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    with _blaming(name):
        seconds = parse_duration(seconds if isinstance(seconds, str) else f"{seconds:f}")
    duration.FromNanoseconds(round(seconds * 1e9))


def _add_limits(task: Task, spec: TaskSpec) -> None:
    _set_duration(task.time_limit, spec.time_limit, "time_limit")
    _set_duration(task.grace, spec.grace, "grace")
    task.retries = whole_number(spec.retries, "retries")
    if spec.priority is not None:
        task.priority = whole_number(spec.priority, "priority")
    if spec.mem_limit is not None:
        with _blaming("mem_limit"):
            task.mem_limit_mib = parse_mebibytes(str(spec.mem_limit))
    if spec.launch:
        launch = {"first": Task.FIRST, "all": Task.ALL}.get(spec.launch.strip().lower())
        if launch is None:
            raise FieldError(f"write first or all, not {quoted(spec.launch)}", "launch")
        task.launch = launch


def _add_slices(task: Task, spec: TaskSpec) -> None:
    shared = Slice()
    _fill_slice(shared, spec)
    for position, own in enumerate(spec.slices):
        task.slices.append(shared)
        with _blaming("slices", position):
            _fill_slice(task.slices[-1], own)
    if not spec.slices and shared.ByteSize():
        task.slices.append(shared)


def _fill_slice(message: Slice, spec: SliceSpec | TaskSpec) -> None:
    if spec.slots is not None:
        message.slots, message.max_slots = _slot_range(str(spec.slots))
    if spec.request:
        message.request = _merged(strings(spec.request))
    if isinstance(spec.dimensions, Mapping):
        message.dimensions.extend(f"{key}={value}" for key, value in spec.dimensions.items())
    elif spec.dimensions:
        message.dimensions.extend(strings(spec.dimensions))
    _set_duration(message.expire, spec.expire, "expire")
    if spec.wait_for_capacity is not None:
        message.wait_for_capacity = spec.wait_for_capacity


def _slot_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:,\s*([0-9]{1,9})\s*)?", text)
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise FieldError(f"{quoted(text)} is not a count like 4, or a range like 2,8", "slots")
    return int(match[1]), int(match[2] or 0)


def _merged(requests: Sequence[str]) -> str:
    if len(requests) == 1:
        return requests[0]
    # The grammar takes longer to load than a whole submit, so only a merge pays for it.
    from slotwise.request.parser import merge_requests

    with _blaming("request"):
        return merge_requests(requests)


def _add_dependencies(task: Task, spec: TaskSpec) -> None:
    for targets, condition in (
        (spec.after, Dependency.SUCCESS),
        (spec.after_any, Dependency.ANY),
        (spec.after_failure, Dependency.FAILURE),
    ):
        for target in strings(targets):
            if is_task_id(target):
                task.after.add(id=target, condition=condition)
            else:
                task.after.add(name=target, condition=condition)


def _add_paths(task: Task, spec: TaskSpec) -> None:
    if spec.cwd:
        task.cwd = os.path.normpath(os.path.join(task.submit_dir, spec.cwd))
    elif not spec.inputs:
        stamp_directory(task.submit_dir_stamp, spec.command)
    if spec.collect:
        task.collect.extend(strings(spec.collect))
    if spec.output:
        task.stdout_file.path = os.fspath(spec.output)
    if spec.error:
        task.stderr_file.path = os.fspath(spec.error)
    task.merge_streams = spec.merge_streams
