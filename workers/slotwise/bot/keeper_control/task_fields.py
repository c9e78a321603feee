"""Turns a `Task` into plain values, which a keeper reads through `view_task`."""

from collections.abc import Mapping
from typing import Any

from google.protobuf.message import Message

from slotwise.v1.task_pb2 import Task

# These can be large, and no keeper reads them.
_NOT_SENT = frozenset(
    {"env", "env_templates", "script", "inputs", "slices", "after", "attempts", "task_to_run"}
)


def task_fields(task: Task) -> dict[str, Any]:
    """Returns the fields that are set."""
    return {
        one.name: _plain(value) for one, value in task.ListFields() if one.name not in _NOT_SENT
    }


def task_defaults() -> dict[str, Any]:
    """Returns what each field reads as when it is not set. A list of messages has one example."""
    return {name: value for name, value in _defaults(Task()).items() if name not in _NOT_SENT}


def _defaults(value: Any) -> Any:
    if isinstance(value, Message):
        return {one.name: _defaults(getattr(value, one.name)) for one in value.DESCRIPTOR.fields}
    return [_defaults(value.add())] if hasattr(value, "add") else _plain(value)


def _plain(value: Any) -> Any:
    if isinstance(value, (str, int, float, bytes)):
        return value
    if isinstance(value, Message):
        return {one.name: _plain(inner) for one, inner in value.ListFields()}
    return dict(value) if isinstance(value, Mapping) else list(map(_plain, value))
