"""The job that the options of `sbatch`, `srun` or `salloc` describe, and storing it."""

import dataclasses
import re
from collections.abc import Mapping
from datetime import datetime, timedelta

import grpc

from slotwise.client import Client, SliceSpec, SlotwiseError, Task, TaskSpec
from slotwise.client.connection import default_pool
from slotwise.common.errors import InputError, naming, quoted
from slotwise.common.signals import signal_name
from slotwise.compat.options import Options, last
from slotwise.compat.slurm import times
from slotwise.compat.slurm.ids import split_list, task_ids
from slotwise.compat.slurm.resources import read_needs
from slotwise.compat.slurm.syntax import count
from slotwise.compat.slurm.variables import add_job_variables, exported_variables
from slotwise.compat.submitting import drop_mail, mail_targets, task_of
from slotwise.v1.task_pb2 import Dependency

_KEPT_AS_TAGS = ("comment", "wckey", "qos", "constraint", "gres", "dependency", "cpus-per-task")
_MAX_TAG_LENGTH = 500
_USUAL_PRIORITY = 100
_WARNING_SECONDS = 60
_TIME_TO_START_SECONDS = 30
_PARTITION_TURN_SECONDS = 30
_CONDITIONS = {
    "after": Dependency.STARTED,
    "afterany": Dependency.ANY,
    "afterok": Dependency.SUCCESS,
    "afternotok": Dependency.FAILURE,
    "aftercorr": Dependency.SUCCESS,
}
_MAIL_EVENTS = {
    "BEGIN": [Task.BEGIN],
    "END": [Task.END],
    "FAIL": [Task.FAILURE],
    "ALL": [Task.BEGIN, Task.END],
    "NONE": [],
}
_OPTIONS_BY_FIELD = {
    "queue": "--partition",
    "time_limit": "--time",
    "after": "--dependency",
    "array": "--array",
    "name": "--job-name",
    "project": "--account",
    "priority": "--nice",
    "warning_signal": "--signal",
}


def describe_job(client: Client, spec: TaskSpec, options: Options, remarks: list[str]) -> Task:
    """Returns the task for a job that runs the command of `spec`."""
    needs = read_needs(options)
    if last(options, "--exclusive") not in ("", "user", "mcs", "topo"):
        raise InputError("--exclusive takes no such value")
    with naming("--time"):
        limit_seconds = times.parse_limit(last(options, "--time") or "0")
    env = exported_variables(last(options, "--export"), client.connection.token, remarks)
    signal, steps_only = _warning(last(options, "--signal"), limit_seconds)
    partitions = list(dict.fromkeys(split_list([last(options, "--partition")])))
    shape = needs.shape
    labels = {name: last(options, f"--{name}") for name in _KEPT_AS_TAGS}
    labels |= {"nodes": str(shape.least_nodes), "ntasks": str(shape.tasks)}
    spec = dataclasses.replace(
        spec,
        command=[*_ignoring(steps_only, env), *spec.command],
        name=last(options, "--job-name") or spec.name,
        pool=read_cluster(options),
        queue=partitions[0] if partitions else "",
        slices=_slices(needs.placement, len(partitions), options),
        project=last(options, "--account"),
        tags=[*spec.tags, *(tag(name, text) for name, text in labels.items() if text)],
        priority=_priority(options),
        time_limit=limit_seconds,
        signal=signal,
        mem_limit=needs.mem_limit_mib or None,
        exclusive=needs.exclusive,
        hold="--hold" in options,
        begin=_begin(options),
        cwd=last(options, "--chdir"),
        env=env,
        export="none",
    )
    task = task_of(spec, _OPTIONS_BY_FIELD)
    for part, partition in zip(task.slices, partitions if partitions[1:] else (), strict=False):
        part.queue = partition
    add_job_variables(task, options, needs)
    with naming("--dependency"):
        _add_dependencies(client, task, last(options, "--dependency"))
    _add_mail(client, task, options, remarks)
    return task


def store_job(client: Client, task: Task, request_id: str, remarks: list[str]) -> Task:
    """Leaves out what the farm refuses and the job can do without: mail, or one of its queues."""
    try:
        stored = client.enqueue(task, request_id=request_id)
    except SlotwiseError as error:
        field = (error.field or "").rpartition(".")[2]
        refusing = re.fullmatch(r"task\.slices\[([0-9])\]\.queue", error.field or "")
        if field == "notify" and task.notify:
            drop_mail(task, error, remarks)
        elif len(task.slices) > 1 and (refusing or field in ("queue", "time_limit")):
            remarks.append(f"one partition is left out: {error.cause}")
            _drop_slice(task, int(refusing[1]) if refusing else 0)
        elif field in _OPTIONS_BY_FIELD and error.code != grpc.StatusCode.UNAVAILABLE:
            raise InputError(f"{_OPTIONS_BY_FIELD[field]}: {error.cause}") from None
        else:
            raise
        return store_job(client, task, request_id, remarks)
    # The other notes only say how the request was read.
    remarks += [note for note in stored.notes if re.search("could ever|stay pending", note)]
    return stored


def tag(name: str, text: str) -> str:
    """Keeps something that only listings need."""
    return f"{name}={text}"[:_MAX_TAG_LENGTH]


def read_cluster(options: Options) -> str:
    """A cluster is a pool."""
    name = last(options, "--clusters")
    if "," in name:
        raise InputError("--clusters takes one name")
    return default_pool() if name in ("", "all") else name


def shell_for(env: Mapping[str, str]) -> str:
    """A shell that will pass all these on. Others drop the functions that bash exports."""
    return "/bin/bash" if any(name.startswith("BASH_FUNC_") for name in env) else "/bin/sh"


def _ignoring(signal: str, env: Mapping[str, str]) -> list[str]:
    """Steps do not descend from the batch script, so only they get a signal that it ignores."""
    return [shell_for(env), "-c", f'trap "" {signal}; exec "$@"', "sh"] if signal else []


def _warning(text: str, limit_seconds: int | None) -> tuple[str, str]:
    """Returns `TaskSpec.signal`, and the signal's name if it is not for the batch script."""
    if not text:
        return "", ""
    with naming("--signal"):
        if not (match := re.fullmatch(r"(?:([BR]{1,2}):)?(\w+)(?:@([0-9]{1,5}))?", text)):
            raise InputError(f"{quoted(text)} is not like USR1@90 or B:USR1@90")
        name = signal_name(match[2])
    seconds = int(match[3] or _WARNING_SECONDS)
    if limit_seconds and seconds >= limit_seconds:
        seconds = limit_seconds - _TIME_TO_START_SECONDS
    if "B" in (match[1] or ""):
        return f"limit:{name}@{seconds}", ""
    return f"all:limit:{name}@{seconds}", name


def _slices(placement: SliceSpec, partitions: int, options: Options) -> list[SliceSpec]:
    """Each partition has a turn, and the job then waits in the last."""
    patience = None
    if "--immediate" in options:
        patience = count(options, "--immediate") if last(options, "--immediate") else 1
    turn = dataclasses.replace(placement, expire=patience or _PARTITION_TURN_SECONDS)
    return [*[turn] * (partitions - 1), dataclasses.replace(placement, expire=patience)]


def _drop_slice(task: Task, position: int) -> None:
    if position == len(task.slices) - 1 and not task.slices[position].HasField("expire"):
        task.slices[position - 1].ClearField("expire")
    del task.slices[position]
    task.queue = task.slices[0].queue


def _priority(options: Options) -> int | None:
    if "--nice" not in options:
        return None
    if not re.fullmatch(r"[+-]?[0-9]{1,9}", text := last(options, "--nice") or "100"):
        raise InputError(f"--nice takes a whole number, not {quoted(text)}")
    return max(0, _USUAL_PRIORITY + int(text)) if int(text) else None


def _begin(options: Options) -> datetime | timedelta | None:
    if not (text := last(options, "--begin")):
        return None
    now = datetime.now()
    with naming("--begin"):
        moment = times.parse_moment(text, now)
    return moment - now if text.lower().startswith("now") else moment


def _add_dependencies(client: Client, task: Task, text: str) -> None:
    any_will_do = "?" in text
    if any_will_do and ("," in text or "singleton" in text):
        raise InputError("? can't be mixed with a comma or singleton")
    for item in filter(None, re.split(r"[,?]", text.lower())):
        kind, *jobs = (f"afterany:{item}" if item[0].isdigit() else item).split(":")
        if item == "singleton":
            task.singleton = True
        elif kind not in _CONDITIONS or not jobs:
            raise InputError(f"{quoted(item)} is not supported; use {', '.join(_CONDITIONS)}")
        elif "+" in item:
            raise InputError(f"the delay in {quoted(item)} is not supported; use --begin")
        for task_id in (one for job in jobs for one in task_ids(client, job)):
            task.after.add(
                id=task_id,
                condition=_CONDITIONS[kind],
                group=int(any_will_do),
                paired=kind == "aftercorr" and bool(task.array),
            )


def _add_mail(client: Client, task: Task, options: Options, remarks: list[str]) -> None:
    kinds = split_list(options.get("--mail-type", []))
    events = {event for kind in kinds for event in _MAIL_EVENTS.get(kind.upper(), ())}
    if unknown := [kind for kind in kinds if kind.upper() not in _MAIL_EVENTS]:
        remarks.append(f"no mail is sent for {', '.join(unknown)}")
    if events and (targets := mail_targets(client, last(options, "--mail-user"), remarks)):
        task.notify.extend(targets)
        task.notify_on.extend(sorted(events - {Task.FAILURE} if Task.END in events else events))
