"""`slotwise show`."""

import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from google.protobuf.duration_pb2 import Duration

from slotwise.cli.options import IdArgument
from slotwise.client import Client, SlotwiseError, Task
from slotwise.client.following import canonical_id
from slotwise.client.specs import OPTIONS
from slotwise.common.amounts import amounts_of
from slotwise.common.notices import notices_of
from slotwise.common.scratch import by_folder
from slotwise.common.suspension import shown_state
from slotwise.common.units import format_amount, format_duration, format_mebibytes
from slotwise.terminal import describe
from slotwise.terminal.connect import connect
from slotwise.terminal.output import JsonOption, format_time, print_fields, print_json, to_json
from slotwise.v1.task_pb2 import Attempt, File, LiveUse, Slice

Fields = Iterator[tuple[str, object]]


def show(task_id: IdArgument, as_json: JsonOption = False) -> None:
    """Show a task: what was asked for, how it stands, and each attempt."""
    task_id = canonical_id(task_id)
    with connect() as client:
        task = client.get(task_id)
        use = _measure(client, task)
    if as_json:
        print_json(describe.task_json(task) | {"live_use": use and to_json(use)})
        return
    print_fields([*_progress(task), *_request(task)])
    for attempt in task.attempts:
        print(f"\nAttempt {attempt.number}")
        live = _live_use(attempt, use) if use and attempt.state == Attempt.RUNNING else ()
        print_fields([*_attempt(attempt), *live], indent="  ")


def _measure(client: Client, task: Task) -> LiveUse | None:
    if task.state == Task.RUNNING and task.attempts:
        # It may have ended since it was read.
        with suppress(SlotwiseError):
            return client.measure(task.id)
    return None


def _live_use(attempt: Attempt, use: LiveUse) -> Fields:
    if len(use.silent_hosts) < (len(attempt.allocation.hosts) or 1):
        yield "Memory now", f"{_memory(use.memory_bytes)} (peak {_memory(use.peak_memory_bytes)})"
        yield "CPU time so far", _duration(use.cpu_time) or "0s"
    yield "No answer from", describe.some_of(use.silent_hosts)


def _memory(size_bytes: int) -> str:
    return format_mebibytes(-(-size_bytes // 2**20))


def _progress(task: Task) -> Fields:
    yield "Task", task.id
    yield "Name", task.name
    yield "State", shown_state(task)
    yield "Detail", describe.detail(task)
    yield "Command", describe.command_line(task)
    yield "User", task.user
    yield "Submitted", format_time(task.create_time)
    yield "Expires", format_time(task.task_to_run.expire_time)
    yield "Started", format_time(task.start_time)
    yield "Ended", format_time(task.end_time)
    yield "Retry of", task.retry_of


def _request(task: Task) -> Fields:
    yield "Queue", f"{task.queue} (namespace {task.namespace}, pool {task.pool})"
    yield "Priority", task.priority if task.HasField("priority") else None
    yield "Array", task.array
    for number, one in enumerate(task.slices, 1):
        is_current = task.HasField("task_to_run") and task.task_to_run.slice_index == number - 1
        if len(task.slices) == 1:
            yield "Needs", _slice(one)
        else:
            yield f"Slice {number}", _slice(one) + (" (current)" if is_current else "")
    yield "Launch", "on every host" if task.launch == Task.ALL else None
    yield "After", describe.dependencies(task)
    yield ("Directory", task.cwd) if task.cwd else ("Submitted from", task.submit_dir)
    # Only names, as values are often secrets and this page is often pasted.
    yield "Environment", describe.some_of(sorted(task.env))
    yield "Inputs", _files(task.inputs)
    yield from ((option.label, option.show(task)) for option in OPTIONS.values() if option.label)


def _slice(one: Slice) -> str:
    words = []
    if one.slots:
        words += [
            "-n",
            f"{one.slots},{one.max_slots}" if one.max_slots > one.slots else str(one.slots),
        ]
    words += ["-R", one.request] if one.request else []
    words += [word for dimension in one.dimensions for word in ("-d", dimension)]
    words += ["--expire", _duration(one.expire) or "0s"] if one.HasField("expire") else []
    words += ["--wait-for-capacity"] if one.wait_for_capacity else []
    return shlex.join(words) or "one slot on any bot"


def _attempt(attempt: Attempt) -> Fields:
    yield "State", shown_state(attempt)
    yield "Exit code", attempt.exit_code if attempt.HasField("exit_code") else None
    yield "Message", attempt.message
    if attempt.HasField("eviction"):
        eviction = attempt.eviction
        cause = eviction.Cause.Name(eviction.cause)
        yield "Evicted", cause + (f", for task {eviction.for_task}" if eviction.for_task else "")
    yield "Result of", attempt.reused_from and f"task {attempt.reused_from}"
    if not attempt.allocation.hosts:
        yield "Host", attempt.bot
    for host in attempt.allocation.hosts:
        devices = "".join(
            f"; {name} {','.join(map(str, held.numbers))}" for name, held in host.devices.items()
        )
        yield "Host", f"{host.host} ({_amounts(amounts_of(host, 'resources'))}{devices})"
    yield "Shared", _amounts(attempt.allocation.shared)
    yield "Started", format_time(attempt.start_time)
    yield "Ran for", describe.run_time(attempt)
    yield "Suspended since", format_time(attempt.suspend_time)
    yield "Suspended for", _duration(attempt.suspended_for)
    yield "CPU time", _duration(attempt.cpu_time)
    if attempt.peak_memory_bytes:
        killed = " (killed by its memory limit)" if attempt.killed_by_mem_limit else ""
        yield "Peak memory", _memory(attempt.peak_memory_bytes) + killed
    yield "Scratch directory", attempt.scratch_dir
    yield "Checkpoint", "saved" if attempt.saved_checkpoint else None
    for folder, files in by_folder(attempt.collected).items():
        yield f"Collected in {folder}" if folder else "Collected", _files(files)
    for notice in notices_of(attempt):
        yield "Notice", notice


def _duration(duration: Duration) -> str:
    seconds = duration.ToTimedelta().total_seconds()
    return format_duration(seconds) if seconds else ""


def _amounts(amounts: Mapping[str, float]) -> str:
    return ", ".join(f"{name}={format_amount(name, amounts[name])}" for name in sorted(amounts))


def _files(files: Iterable[File]) -> str:
    return describe.some_of([file.path or f"a list of {file.entries:,}" for file in files])
