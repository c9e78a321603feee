"""Checks on a submitted task that need nothing but the task. Each refusal names its field."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from slotwise.common import files
from slotwise.common.arrays import parse_array
from slotwise.common.dimensions import BOT_KEY, parse_dimension
from slotwise.common.errors import InputError, quoted
from slotwise.common.ids import MAX_ARRAY_INDEX, parse_task_id
from slotwise.common.inputs import check_entries
from slotwise.common.scripts import MAX_SCRIPT_BYTES, SCRIPT_WORD
from slotwise.common.signals import signal_name
from slotwise.common.units import MAX_AMOUNT
from slotwise.request.grammar import MAX_REQUEST_LENGTH
from slotwise.request.model import MAX_SLOTS
from slotwise.server.checks import check_count, check_duration, check_start_time
from slotwise.server.errors import invalid, reading
from slotwise.tasks.checks import (
    MAX_PRIORITY,
    check_range,
    check_tags,
    check_text,
    check_time_limit,
)
from slotwise.tasks.store.abridging import OUTPUT_FIELDS
from slotwise.tasks.submit.scratch_rules import check_scratch_options
from slotwise.v1.task_pb2 import (
    Dependency,
    DirectoryStamp,
    Endings,
    File,
    Slice,
    StreamFile,
    Task,
    Template,
    WarningSignal,
)

MAX_TASK_BYTES = 4 * 2**20
MAX_SLICES = 8
MAX_DIMENSIONS = 64
# With the longest request, a reservation then still fits the backend's limit.
MAX_DIMENSIONS_BYTES = 64 * 2**10
MAX_RETRIES = 1000
MAX_TEMPLATES = 64
MAX_RECIPIENTS = 8
MAX_DEPENDENCIES = 10_000
MAX_PATH_LENGTH = 4096
_MAX_EXIT_CODE = 255
MAX_HOOK_LENGTH = 30_000


def check_command(command: Sequence[str], has_script: bool) -> None:
    """Every check that reads the command. The others are skipped if only the command is new."""
    if not command or not command[0]:
        raise invalid("task.command", "it must name a program")
    try:
        check_text("".join(command), MAX_TASK_BYTES)
    except InputError as error:
        raise invalid("task.command", str(error)) from None
    if has_script and SCRIPT_WORD not in command:
        raise invalid("task.script", f"the command must have the word {SCRIPT_WORD}, for its path")


def check_task(task: Task) -> None:
    """Refuses a task that is not valid, and clears the fields that only the service may set."""
    check_command(task.command, bool(task.script))
    # To drop an option of another version would run the task in a way that nobody asked for.
    if unknown := UnknownFieldSet(task):
        raise invalid(
            "task",
            f"this server does not know its field {unknown[0].field_number}; "
            "use the same version of Slotwise as the farm",
        )
    task.DiscardUnknownFields()
    for field, value in task.ListFields():
        if field.number in OUTPUT_FIELDS:
            task.ClearField(field.name)  # type: ignore[arg-type]
        elif field.name != "command":
            try:
                _CHECKS.get(field.name, _any_option)(value)
            except InputError as error:
                raise invalid(f"task.{field.name}", str(error)) from None
    if task.interactive or task.tty:
        _check_interactive(task)
        task.no_rerun = True
    if task.no_rerun and task.retries:
        raise invalid("task.retries", "a task that may not run again cannot have retries")
    if task.HasField("retry_on") and not task.retries:
        raise invalid("task.retry_on", "it chooses what is retried, so it needs retries")
    if task.notify_on and not task.notify:
        raise invalid("task.notify_on", "it needs a channel to notify")
    if task.singleton and not task.name:
        raise invalid("task.singleton", "it needs a name, by which to find the tasks to wait for")
    if task.stdin_file and (task.interactive or task.tty):
        raise invalid("task.stdin_file", "an interactive task reads its client's stdin")
    check_scratch_options(task)
    if task.merge_streams and task.stderr_file.path:
        raise invalid("task.stderr_file", "with merged streams, there is no stderr to write to it")


def _check_interactive(task: Task) -> None:
    for field in ("array", "retries"):
        if getattr(task, field):
            raise invalid(f"task.{field}", "an interactive task runs once, as its input comes once")
    for field in ("stdout_file", "stderr_file"):
        if task.tty and getattr(task, field).path:
            raise invalid(f"task.{field}", "what is written to a terminal is never stored")


def _any_option(value: object) -> None:
    """The check of an option that has none of its own. `MAX_TASK_BYTES` bounds its size."""
    if isinstance(value, int | float | bytes):
        return
    if isinstance(value, str):
        check_text(value, MAX_TASK_BYTES)
    elif isinstance(value, Duration):
        check_duration(value)
    elif isinstance(value, Message):
        _any_option([inner for _, inner in value.ListFields()])
    elif isinstance(value, Iterable):
        for item in value.items() if isinstance(value, Mapping) else value:
            _any_option(item)


def _path(text: str) -> None:
    check_text(text, MAX_PATH_LENGTH)


def _environment(env: dict[str, str]) -> None:
    for name, value in env.items():
        if not name or "=" in name:
            raise InputError(f"{quoted(name)} can't be the name of a variable")
        check_text(name + value, MAX_TASK_BYTES)


def _templates(templates: dict[str, Template]) -> None:
    check_count(list(templates), MAX_TEMPLATES)
    _environment(dict.fromkeys(templates, ""))
    for name, template in templates.items():
        check_text(name + template.text + template.separator, MAX_PATH_LENGTH)
        if template.repeat not in Template.Repeat.values():
            raise InputError("the repeat must be ONCE, EACH_HOST or EACH_SLOT")


def _warning_signal(warning: WarningSignal) -> None:
    _any_option(warning)
    warning.name = signal_name(warning.name)
    if warning.name in ("KILL", "STOP"):
        raise InputError(f"{warning.name} can't be caught, so it is no warning")


def _endings(endings: Endings) -> None:
    if not endings.ListFields():
        raise InputError("it must name an ending")
    check_count(endings.exit_codes, _MAX_EXIT_CODE)
    if not all(1 <= code <= _MAX_EXIT_CODE for code in endings.exit_codes):
        raise InputError(f"an exit code must be from 1 to {_MAX_EXIT_CODE}")


def _array(text: str) -> None:
    if max(part[-1] for part in parse_array(text).ranges) > MAX_ARRAY_INDEX:
        raise InputError(f"an index may be at most {MAX_ARRAY_INDEX:,}")


def _launch(launch: int) -> None:
    if launch not in Task.Launch.values():
        raise InputError("it must be FIRST or ALL")


def _dimensions(dimensions: Sequence[str]) -> None:
    check_count(dimensions, MAX_DIMENSIONS)
    if len("".join(dimensions).encode()) > MAX_DIMENSIONS_BYTES:
        raise InputError(f"together they are over the limit of {MAX_DIMENSIONS_BYTES >> 10} KiB")
    bots = set()
    for dimension in dimensions:
        check_text(dimension, MAX_DIMENSIONS_BYTES)
        key, values = parse_dimension(dimension)
        if key == BOT_KEY:
            bots.update(values)
    if len(bots) > 1:
        raise InputError(f"the key {BOT_KEY} names one bot, not several")


def _slices(slices: Sequence[Slice]) -> None:
    check_count(slices, MAX_SLICES)
    for position, part in enumerate(slices):
        for field, value in part.ListFields():
            if check := _SLICE_CHECKS.get(field.name):
                with reading(f"task.slices[{position}].{field.name}"):
                    check(value)


def _dependencies(after: Sequence[Dependency]) -> None:
    check_count(after, MAX_DEPENDENCIES)
    for dependency in after:
        if bool(dependency.id) == bool(dependency.name):
            raise InputError("each needs an id or a name, and not both")
        if dependency.condition not in Dependency.Condition.values():
            raise InputError("the condition must be SUCCESS, ANY, FAILURE or STARTED")
        if dependency.group < 0:
            raise InputError("a group can't be negative")
        if dependency.paired and dependency.group:
            raise InputError("a paired one can't be one of several alternatives")
        check_text(dependency.name)
        if dependency.id:
            parse_task_id(dependency.id)


def _inputs(inputs: Sequence[File]) -> None:
    check_count(inputs, files.MAX_TASK_FILES)
    first, has_list = inputs[0], inputs[0].kind == File.LIST
    if has_list and (first.path or not files.is_sha256(first.sha256)):
        raise InputError("a list has a SHA-256 and no path")
    if any(one.kind == File.LIST for one in inputs[1:]):
        raise InputError("only the first input can be a list")
    check_entries(inputs[has_list:])


def _globs(globs: Sequence[str]) -> None:
    check_count(globs, files.MAX_TASK_FILES)
    for glob in globs:
        files.relative_path(glob)


def _stamp(stamp: DirectoryStamp) -> None:
    check_count(stamp.files, files.MAX_STAMPED_FILES)
    for file in stamp.files:
        files.relative_path(file.path)


def _project(name: str) -> None:
    check_text(name)
    if not name.isprintable() or name != name.strip():
        raise InputError("it must be printable, with no space at either end")


def _recipients(recipients: Sequence[str]) -> None:
    check_count(recipients, MAX_RECIPIENTS)
    for recipient in recipients:
        check_text(recipient)


def _events(events: Sequence[int]) -> None:
    if len(set(events) & {Task.BEGIN, Task.END, Task.FAILURE}) < len(events):
        raise InputError("each must be BEGIN, END or FAILURE, and be given once")


def _stream_file(file: StreamFile) -> None:
    _path(file.path)


_CHECKS: dict[str, Callable[[Any], None]] = {
    "env": _environment,
    "env_templates": _templates,
    "cwd": _path,
    "image": _path,
    "script": lambda script: check_text(script, MAX_SCRIPT_BYTES),
    "stdin_file": _path,
    "prologue": lambda line: check_text(line, MAX_HOOK_LENGTH),
    "epilogue": lambda line: check_text(line, MAX_HOOK_LENGTH),
    "submit_dir": _path,
    "submit_dir_stamp": _stamp,
    "submit_env": _environment,
    "umask": lambda umask: check_range(umask, 0o777),
    "name": check_text,
    "tags": check_tags,
    "project": _project,
    "notify": _recipients,
    "notify_on": _events,
    "pool": check_text,
    "namespace": check_text,
    "queue": check_text,
    "priority": lambda priority: check_range(priority, MAX_PRIORITY),
    "time_limit": check_time_limit,
    "warning_signal": _warning_signal,
    "grace": check_duration,
    "retries": lambda retries: check_range(retries, MAX_RETRIES),
    "retry_on": _endings,
    "begin_time": check_start_time,
    "array": _array,
    "launch": _launch,
    "mem_limit_mib": lambda mebibytes: check_range(mebibytes, MAX_AMOUNT),
    "slices": _slices,
    "after": _dependencies,
    "inputs": _inputs,
    "collect": _globs,
    "stdout_file": _stream_file,
    "stderr_file": _stream_file,
}

_SLICE_CHECKS: dict[str, Callable[[Any], None]] = {
    "dimensions": _dimensions,
    "request": lambda request: check_text(request, MAX_REQUEST_LENGTH),
    "slots": lambda slots: check_range(slots, MAX_SLOTS),
    "max_slots": lambda slots: check_range(slots, MAX_SLOTS),
    "expire": check_duration,
}
