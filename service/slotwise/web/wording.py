"""The templates' filters: how states, times and amounts read on a page."""

import re
import shlex
import time
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import quote

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp
from markupsafe import Markup

from slotwise.common.amounts import amount_of, amounts_of
from slotwise.common.notices import notices_of
from slotwise.common.suspension import element_counts, shown_state
from slotwise.common.units import format_amount, format_duration
from slotwise.v1.pools_pb2 import Bot
from slotwise.v1.task_pb2 import Attempt, Task
from slotwise.web.terminal import plain

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_STATES_BY_TONE = {
    "good": "SUCCEEDED IDLE",
    "active": "RUNNING BUSY",
    "warn": "PENDING EVICTED BOT_LOST DRAINING DRAINED STOPPED STOPPING",
    "paused": "SUSPENDED WAITING",
    "bad": "FAILED TIMED_OUT EXPIRED NO_RESOURCE BOT_DIED ERROR SETUP_FAILED UNHEALTHY",
}
_TONES = {name: tone for tone, names in _STATES_BY_TONE.items() for name in names.split()}


def state(thing: Task | Attempt | Bot) -> str:
    return Bot.State.Name(thing.state) if isinstance(thing, Bot) else shown_state(thing)


def words(name: str) -> str:
    return name.replace("_", " ").capitalize()


def count(number: int) -> str:
    return f"{number:,}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def hours(number: float) -> str:
    return f"{number:,.{0 if number >= 100 or not number else 1 if number >= 1 else 2}f}"


def amount(number: float, resource: str) -> str:
    text = format_amount(resource, number if number % 1 else int(number))
    return count(int(text)) if text.isdecimal() else text


def shell(command: Iterable[str]) -> str:
    """A command as it would be typed. Codes that would steer a terminal are spelled out."""
    return _UNPRINTABLE.sub(lambda found: repr(found[0])[1:-1], shlex.join(command))


def is_array(task: Task) -> bool:
    return bool(task.array_counts)


def duration(length: Duration | float) -> str:
    seconds = length.ToMilliseconds() / 1000 if isinstance(length, Duration) else length
    return format_duration(max(0, seconds if seconds < 10 else round(seconds)))


def until(start: Timestamp, end: Timestamp) -> str:
    """The time from start to end, or until now if there is no end yet."""
    end_seconds = end.ToMilliseconds() / 1000 or time.time()
    return duration(end_seconds - start.ToMilliseconds() / 1000)


def ago(moment: Timestamp) -> str:
    seconds = int(time.time()) - moment.seconds
    return "" if not moment.seconds else f"{duration(seconds)} ago" if seconds > 0 else "just now"


def run_time(run: Task | Attempt) -> str:
    if not run.HasField("start_time") or state(run) in ("WAITING", "PENDING"):
        return ""
    last = run.attempts[-1] if isinstance(run, Task) and run.attempts else run
    return until(last.start_time, last.end_time)


def hosts(attempt: Attempt) -> list[str]:
    return [share.host for share in attempt.allocation.hosts] or [attempt.bot]


def with_code(text: str) -> Markup:
    """A message for a terminal, with what it has in backticks set as code."""
    return Markup("").join(
        Markup("<code>{}</code>").format(piece) if at % 2 else piece
        for at, piece in enumerate(re.split("`([^`]+)`", plain(text)))
    )


def detail(task: Task) -> str:
    """The most useful detail to show beside the state."""
    if task.array_counts:
        counts = sorted(element_counts(task).items())
        return ", ".join(f"{count(n)} {words(name).lower()}" for name, n in counts if n)
    if task.state == Task.RUNNING and task.attempts:
        return f"on {task.attempts[-1].bot}"
    exit_code = f"exit code {task.exit_code}" if task.exit_code else ""
    return task.pending_reason.message or task.message or exit_code


def task_path(task_id: str) -> str:
    return f"/tasks/{quote(task_id, safe='')}"


FILTERS: dict[str, Callable[..., Any]] = {
    "notices": notices_of,
    "element_counts": element_counts,
    "tone": lambda name: _TONES.get(name, ""),
    **{
        function.__name__: function
        for functions in (
            (state, words, detail, shell, is_array, task_path, amount_of, amounts_of),
            (count, counted, hours, amount, duration, until, ago, run_time, hosts, with_code),
        )
        for function in functions
    },
}
