"""Slotwise from Python: `Client`, its twin `AsyncClient`, and the `TaskSpec` that both submit."""

from slotwise.client.asynchronous import AsyncClient, task_filter
from slotwise.client.blocking import Client
from slotwise.client.errors import BatchError, SlotwiseError
from slotwise.client.relays.blocking import Relay
from slotwise.client.specs import SliceSpec, TaskSpec
from slotwise.client.tasks import Output, Terminal, has_ended, succeeded
from slotwise.common.errors import InputError
from slotwise.v1.task_pb2 import Task

__all__ = [
    "AsyncClient",
    "BatchError",
    "Client",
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
