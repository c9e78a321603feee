"""Describes tasks in words, for people to read."""

import shlex
import time
from collections.abc import Sequence

from slotwise.client import Task
from slotwise.client.tasks import STATE_NAMES, is_array
from slotwise.common.suspension import SUSPENDED, element_counts, shown_state
from slotwise.common.units import format_duration
from slotwise.terminal.output import to_json
from slotwise.v1.task_pb2 import Attempt, Dependency

_NAMES_SHOWN = 10
_AFTER = {Dependency.ANY: "ends", Dependency.FAILURE: "fails", Dependency.STARTED: "starts"}


def task_json(task: Task) -> dict[str, object]:
    """The task with its id and outcome first."""
    fields = to_json(task)
    return {key: fields[key] for key in ("id", "state", "exit_code")} | fields


def command_line(task: Task) -> str:
    return shlex.join(task.command)


def shortened(text: str, width: int) -> str:
    text = " ".join(text[: 4 * width].split())
    return text if len(text) <= width else f"{text[: width - 3]}..."


def some_of(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def run_time(run: Task | Attempt) -> str:
    if isinstance(run, Task) and run.attempts:
        run = run.attempts[-1]
    if not run.HasField("start_time"):
        return ""
    end_ns = run.end_time.ToNanoseconds() or time.time_ns()
    return format_duration(max(0, end_ns - run.start_time.ToNanoseconds()) / 1e9)


def array_progress(task: Task) -> str:
    by_state = element_counts(task)
    counts = ((by_state.get(name, 0), name.lower()) for name in (*STATE_NAMES, SUSPENDED))
    return ", ".join(f"{count:,} {name}" for count, name in counts if count)


def dependencies(task: Task) -> str:
    groups: dict[int, list[str]] = {}
    for position, one in enumerate(task.after):
        what = f"its element of {one.id}" if one.paired else one.id
        event = _AFTER.get(one.condition, "succeeds")
        groups.setdefault(one.group or -position, []).append(f"{what} {event}")
    return some_of([" or ".join(alternatives) for alternatives in groups.values()])


def detail(task: Task) -> str:
    """What there is to say beyond the state: why it waits, where it runs, or how it ended."""
    return "; ".join(filter(None, _details(task)))


def _details(task: Task) -> list[str]:
    reason = task.pending_reason
    waiting = ": ".join(filter(None, (reason.reason, reason.message)))
    if task.state == Task.WAITING and not waiting:
        waiting = "held" if task.hold else f"until {dependencies(task)}" if task.after else ""
    if is_array(task):
        return [array_progress(task), waiting, task.message]
    if task.state == Task.RUNNING:
        place = f"on {task.attempts[-1].bot}" if task.attempts else ""
        requeued = "being requeued" if task.requeue_requested else ""
        return [place, "being cancelled" if task.cancel_requested else requeued]
    return [waiting, f"exit code {task.exit_code}" if task.exit_code else "", task.message]


def outcome(task: Task) -> str:
    more = detail(task)
    return f"Task {task.id} {shown_state(task)}" + (f": {more}" if more else "")
