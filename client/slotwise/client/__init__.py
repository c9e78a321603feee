"""Slotwise from Python: `Client`, its twin `AsyncClient`, and the `TaskSpec` that both submit."""

from typing import TYPE_CHECKING

from slotwise.client.asynchronous import AsyncClient, task_filter
from slotwise.client.blocking import Client
from slotwise.client.errors import BatchError, FunctionError, SlotwiseError
from slotwise.client.relays.blocking import Relay
from slotwise.client.specs import SliceSpec, TaskSpec
from slotwise.client.tasks import Output, Terminal, has_ended, succeeded
from slotwise.common.errors import InputError
from slotwise.v1.task_pb2 import Task

if TYPE_CHECKING:
    from slotwise.client.functions.executor import Executor as Executor

__all__ = [
    "AsyncClient",
    "BatchError",
    "Client",
    "FunctionError",
    "InputError",
    "Output",
    "Relay",
    "SliceSpec",
    "SlotwiseError",
    "Task",
    "TaskSpec",
    "Terminal",
    "has_ended",
    "succeeded",
    "task_filter",
]


def __getattr__(name: str) -> "type[Executor]":
    """Loads `Executor` on first use, as it needs an extra."""
    if name != "Executor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from slotwise.client.functions.executor import Executor

    return Executor
