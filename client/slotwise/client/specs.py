"""The one declaration of a task's options, and the API's message that they become.

The flags and help of `run` and `submit`, the keys of task files and most lines of `show` all follow
from the annotations here. A new option is a field of the message and a field of `TaskSpec`.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import datetime, timedelta
from typing import Annotated

from slotwise.client import options as o
from slotwise.client.connection import default_pool
from slotwise.client.environment import (
    choosing_variables,
    current_umask,
    is_utf8,
    portable_variables,
)
from slotwise.client.stamps import stamp_directory
from slotwise.common.errors import FieldError, InputError, quoted
from slotwise.v1.task_pb2 import Dependency, Slice, Task

Seconds = str | float | timedelta
"""A length of time, such as `"1h30m"` or `90`."""
Strings = str | Sequence[str]
PathLike = o.PathLike

# The panels of `--help`.
PLACE, LIMIT, FLOW, WORLD = "Where it runs", "Limits", "Many tasks", "Environment and files"


# fmt: off
@dataclass(frozen=True, slots=True, kw_only=True)
class SliceSpec:
    """One way to place a task. It adds to the task's dimensions, and overrides the rest."""

    slots: Annotated[int | str | None, o.SlotRange(
        PLACE, "N[,MAX]", "Slots, or the least and the most.", flags="--slots -n")] = None
    request: Annotated[Strings, o.Requests(
        PLACE, "REQUEST", "Such as `rusage[mem=4G]`; repeatable.", flags="--request -R")] = ()
    gpus: Annotated[float | str | None, o.Gpus(
        PLACE, "N", "GPUs on each host; below 1, a share of one.", field="request")] = None
    dimensions: Annotated[Strings | Mapping[str, str], o.Pairs(
        PLACE, "KEY=VALUE", "A label the bot must have; repeatable.", flags="--dimension -d")] = ()
    expire: Annotated[Seconds | None, o.Duration(
        LIMIT, "10m", "Give up if it has not started by then.")] = None
    wait_for_capacity: Annotated[bool | None, o.Switch(
        PLACE, "Wait even if no such bot is online.")] = None


@dataclass(frozen=True, slots=True)
class TaskSpec(SliceSpec):
    """A command and how to run it. Each field is the `slotwise submit` option of that name."""

    command: Sequence[str] = ()
    _: KW_ONLY
    name: Annotated[str, o.Text(None, "NAME", "A name to list it by.")] = ""
    tags: Annotated[Strings, o.Texts(
        None, "TAG", "A tag to filter by; repeatable.", flags="--tag", label="Tags")] = ()
    project: Annotated[str, o.Text(None, "NAME", "What it is billed to.", label="Project")] = ""
    notify: Annotated[Strings, o.Texts(
        None, "CHANNEL", "Tell a channel, or `mail:ADDRESS`, of its end; repeatable.",
        label="Notifies")] = ()
    notify_on: Annotated[Strings, o.Choices(
        None, "begin,end,failure", "What to tell of. The default is its end.",
        label="Notifies on")] = ()

    queue: Annotated[str, o.Text(PLACE, "QUEUE", "The queue.", flags="--queue -q")] = ""
    namespace: Annotated[str, o.Text(PLACE, "NAME", "The namespace.")] = ""
    pool: Annotated[str, o.Text(PLACE, "NAME", "The pool; or SLOTWISE_POOL.")] = ""
    priority: Annotated[int | None, o.Count(
        PLACE, "N", "Lower is sooner. The default is 100.")] = None
    launch: Annotated[str, o.Choice(
        PLACE, "first|all", "On which of its hosts the command runs.")] = ""
    exclusive: Annotated[bool, o.Switch(
        PLACE, "Share no host with another task.", label="Exclusive")] = False
    slices: Annotated[Sequence[SliceSpec], o.Deferred(
        PLACE, "OPTIONS",
        "One way to place it, such as `'-d cache=warm --expire 30s'`; tried in order.",
        flags="--slice")] = ()

    time_limit: Annotated[Seconds | None, o.Duration(
        LIMIT, "1h30m", "Stop the command after this long.", label="Time limit")] = None
    grace: Annotated[Seconds | None, o.Grace(
        LIMIT, "30s", "The time between SIGTERM and SIGKILL.", label="Grace")] = None
    signal: Annotated[str, o.WarningSignal(
        LIMIT, "USR1@2m", "Warn its first process before the time limit, and in an eviction.",
        field="warning_signal", label="Warning signal")] = ""
    mem_limit: Annotated[int | str | None, o.Size(
        LIMIT, "16G", "Kill it if it uses more memory.",
        field="mem_limit_mib", label="Memory limit")] = None
    cpu_limit: Annotated[Seconds | None, o.Duration(
        LIMIT, "2h", "Stop it once it has used this much CPU time.", label="CPU limit")] = None
    retries: Annotated[int, o.Count(
        LIMIT, "N", "Further attempts after a failure.", label="Retries")] = 0
    retry_on: Annotated[Strings, o.Endings(
        LIMIT, "lost,timeout,exit,exit=75", "The endings that --retries covers, if not all.",
        label="Retries on")] = ()
    no_rerun: Annotated[bool, o.Switch(
        LIMIT, "Once started, never queue it again, even if evicted.",
        label="Rerun", shown="never")] = False

    array: Annotated[str, o.Indexes(
        FLOW, "1-100%10", "A task for each index; % caps how many run at once.")] = ""
    after: Annotated[Strings, o.Dependencies(
        FLOW, Dependency.SUCCESS, "Start once it has succeeded.")] = ()
    after_any: Annotated[Strings, o.Dependencies(
        FLOW, Dependency.ANY, "Start once it has ended, in any way.")] = ()
    after_failure: Annotated[Strings, o.Dependencies(
        FLOW, Dependency.FAILURE, "Start once it has ended without success.")] = ()
    begin: Annotated[str | datetime | timedelta | None, o.Begin(
        FLOW, "18:00|+2h", "Start no earlier.", field="begin_time", label="Begins")] = None
    after_start: Annotated[Strings, o.Dependencies(
        FLOW, Dependency.STARTED, "Start once it has started.")] = ()
    after_one_of: Annotated[Strings, o.Dependencies(
        FLOW, Dependency.SUCCESS, "Start once any of these has succeeded.", group=1)] = ()
    after_each: Annotated[Strings, o.Dependencies(
        FLOW, Dependency.SUCCESS, "Start each element once that array's same index has succeeded.",
        paired=True)] = ()
    singleton: Annotated[bool, o.Switch(
        FLOW, "Wait for your earlier tasks of the same name.", label="Singleton")] = False
    hold: Annotated[bool, o.Switch(FLOW, "Wait for `slotwise release`.")] = False

    env: Annotated[Mapping[str, str], o.Variables(
        WORLD, "KEY[=VALUE]", "Set a variable, or pass yours on; repeatable.",
    )] = field(default_factory=dict)
    export: Annotated[str, o.Export(
        WORLD, "all|none", "Pass on your whole environment, or not even PATH.", field="env")] = ""
    image: Annotated[str, o.Text(WORLD, "REF", "Run in this container image.", label="Image")] = ""
    cwd: Annotated[PathLike, o.Directory(WORLD, "DIR", "Run here; the bot must have it.")] = ""
    inputs: Annotated[PathLike | Sequence[PathLike], o.Deferred(
        WORLD, "PATH", "Ship a file or folder to a scratch directory.", flags="--input")] = ()
    input_from: Annotated[Strings, o.Sources(
        WORLD, "Start once it has succeeded, with the files that it collected.")] = ()
    exclude: Annotated[Strings, o.Texts(
        WORLD, "GLOB", "Leave these out of input folders.", label="Excluded")] = ()
    collect: Annotated[Strings, o.Texts(
        WORLD, "GLOB", "Keep these files for `slotwise fetch`.", label="Collects")] = ()
    reuse: Annotated[bool, o.Switch(
        WORLD, "If an identical task of yours has succeeded, take its result.",
        label="Reuse")] = False
    caches: Annotated[Mapping[str, PathLike], o.NamedPaths(
        WORLD, "NAME=PATH", "A folder that the bot keeps between your tasks; repeatable.",
        flags="--cache", label="Caches")] = field(default_factory=dict)
    checkpoint: Annotated[PathLike, o.ScratchPath(
        WORLD, "PATH", "Save this if an attempt ends early, and put it back for the next.",
        label="Checkpoint")] = ""
    output: Annotated[PathLike, o.StreamPath(
        WORLD, "PATH", "Also write stdout here; %J is the id, %I the index.",
        field="stdout_file", label="Stdout file")] = ""
    error: Annotated[PathLike, o.StreamPath(
        WORLD, "PATH", "Also write stderr here.", field="stderr_file", label="Stderr file")] = ""
    make_folders: Annotated[bool, o.Switch(
        WORLD, "Make the folders of --output and --error.")] = False
    stdin_file: Annotated[str, o.Text(
        WORLD, "PATH", "Read stdin from this file on the bot.", label="Stdin file")] = ""
    script: Annotated[str, o.Text(
        WORLD, "TEXT", "Save this as a private file; `{script}` in the command is its path.")] = ""
    prologue: Annotated[str, o.Text(
        WORLD, "LINE", "Run this in a shell first; its failure is the task's.")] = ""
    epilogue: Annotated[str, o.Text(
        WORLD, "LINE", "Run this in a shell after the command, however that ended.")] = ""
    merge_streams: Annotated[bool, o.Switch(
        WORLD, "Send stderr to stdout, in the order written.",
        label="Streams", shown="merged")] = False
    interactive: Annotated[bool, o.Switch(
        WORLD, "With `run`, pass on stdin.", flags="--interactive -i", label="Interactive")] = False
    tty: Annotated[bool, o.Switch(
        WORLD, "With `run`, give it a terminal, and pass on stdin.",
        flags="--tty -t", label="Terminal")] = False
# fmt: on


OPTIONS = o.declared_options(TaskSpec)
SLICE_OPTIONS = o.declared_options(SliceSpec)
_TASK_OPTIONS = {name: option for name, option in OPTIONS.items() if name not in SLICE_OPTIONS}


def to_message(spec: TaskSpec, token: str = "") -> Task:
    """The task without its inputs, which must be uploaded first. Raises `FieldError`.

    No variable that holds `token` is exported.
    """
    if isinstance(spec.command, str) or not spec.command:
        raise FieldError("give the program and its arguments as a list", "command")
    try:
        command = o.check_texts(spec.command, "command")
        task = Task(command=command, submit_dir=working_directory(), pool=default_pool())
        _store(task, spec, _TASK_OPTIONS)
        shared = Slice()
        _store(shared, spec, SLICE_OPTIONS)
        for position, own in enumerate(spec.slices):
            task.slices.append(shared)
            if own.gpus is not None or spec.gpus is not None:
                task.slices[-1].ClearField("request")
            _store(task.slices[-1], _inheriting(own, spec), SLICE_OPTIONS, "slices", position)
    except UnicodeError as error:
        given = quoted(getattr(error, "object", ""))
        raise InputError(f"{given} is not UTF-8, as all of a task's text must be") from None
    if not spec.slices and shared.ByteSize():
        task.slices.append(shared)
    in_scratch = spec.inputs or spec.input_from or spec.caches or spec.checkpoint
    if not in_scratch:
        stamp_directory(task.submit_dir_stamp, () if spec.cwd else spec.command)
    task.umask = current_umask()
    if (export := spec.export.strip().lower()) == "all":
        _export_all(task, token)
    elif not export and not in_scratch:
        task.submit_env.update(choosing_variables())
    return task


def _inheriting(own: SliceSpec, spec: TaskSpec) -> SliceSpec:
    """A slice's request and GPUs are stored as one text, but each overrides only its own kind."""
    gpus = spec.gpus if own.gpus is None else own.gpus
    return own if gpus is None else replace(own, request=own.request or spec.request, gpus=gpus)


def _export_all(task: Task, token: str) -> None:
    for name, value in portable_variables(token).items():
        if not is_utf8(name) or not (name in task.env or is_utf8(value)):
            raise FieldError(f"the variable {quoted(name)} is not UTF-8; unset it", "export")
        if name not in task.env:
            task.env[name] = value


def _store(
    message: Task | Slice, spec: SliceSpec, options: Mapping[str, o.Option], *path: str | int
) -> None:
    for name, option in options.items():
        value = getattr(spec, name)
        if value is not None and value != option.default:
            try:
                option.store(message, value)
            except InputError as error:
                raise FieldError(str(error), *path, name) from None


def strings(value: Strings) -> Sequence[str]:
    return [value] if isinstance(value, str) else value


def working_directory() -> str:
    with suppress(FileNotFoundError):
        return os.getcwd()
    return ""
