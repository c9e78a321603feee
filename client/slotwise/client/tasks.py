"""Reading the tasks and output that the server sends."""

from typing import Literal, NamedTuple

from slotwise.common.errors import InputError, quoted
from slotwise.common.suspension import SUSPENDED
from slotwise.v1.task_pb2 import Task

STATE_NAMES = [name for name, number in Task.State.items() if number]


class Output(NamedTuple):
    """A piece of what a command wrote."""

    stream: Literal["stdout", "stderr"]
    data: bytes
    attempt: int
    rank: int


class Terminal(NamedTuple):
    """The terminal that a process is to have."""

    rows: int = 24
    columns: int = 80
    type: str = "dumb"
    """The value of TERM."""


def has_ended(task: Task) -> bool:
    return task.state >= Task.SUCCEEDED


def succeeded(task: Task) -> bool:
    return task.state == Task.SUCCEEDED


def is_array(task: Task) -> bool:
    """Whether this is a whole array, and not one of its elements."""
    return bool(task.array) and "[" not in task.id


def parse_state(text: str) -> Task.State.ValueType:
    name = text.strip().upper().replace("-", "_")
    if name not in STATE_NAMES:
        names = ", ".join([*STATE_NAMES, SUSPENDED]).lower()
        raise InputError(f"{quoted(text)} is not a state; use {names}")
    return Task.State.Value(name)
