"""Opening a relay to each kind of target."""

import asyncio
import itertools
from collections.abc import Mapping, Sequence

import grpc

from slotwise.client.calls import Calls
from slotwise.client.errors import SlotwiseError
from slotwise.client.following import canonical_id
from slotwise.client.options import check_texts, whole_number
from slotwise.client.relays.relay import AsyncRelay
from slotwise.client.relays.resumable import ResumableRelay
from slotwise.client.tasks import Terminal, has_ended
from slotwise.common.backoff import doubling_delay
from slotwise.common.errors import InputError
from slotwise.common.relays import ALREADY_ATTACHED
from slotwise.v1.relays_pb2 import RelayTarget
from slotwise.v1.task_pb2 import Task
from slotwise.v1.tasks_pb2 import GetTaskRequest

_FIRST_LOOK_SECONDS = 0.02
_MAX_LOOK_SECONDS = 0.5
_NOT_STARTED = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.ABORTED)


async def to_process(
    calls: Calls,
    task_id: str,
    command: Sequence[str],
    rank: int,
    env: Mapping[str, str],
    terminal: Terminal | None,
    *,
    resumable: bool,
) -> AsyncRelay:
    if isinstance(command, str) or not command:
        raise InputError("give the program and its arguments as a list")
    check_texts([*env, *env.values()], "env")
    target = _target(task_id, rank, terminal)
    target.process.command.extend(check_texts(command, "command"))
    target.process.env.update(env)
    return await (ResumableRelay if resumable else AsyncRelay).open(calls, target)


async def to_port(
    calls: Calls, task_id: str, port: int, rank: int, *, validate_only: bool
) -> AsyncRelay:
    target = _target(task_id, rank, None)
    target.port, target.validate_only = whole_number(port), validate_only
    return await AsyncRelay.open(calls, target)


async def to_command(calls: Calls, task_id: str, terminal: Terminal | None) -> AsyncRelay | None:
    target = _target(task_id, 0, terminal)
    target.command = True
    request = GetTaskRequest(id=target.task_id)
    await calls.confirm_server(target.task_id)
    refused_by = 0
    for look in itertools.count(1):
        task = await calls.unary(calls.tasks.GetTask, request, outlast_outages=True)
        if not (task.interactive or task.tty):
            raise InputError(f"task {task.id} takes no input; use exec to start a process in it")
        if has_ended(task):
            break
        if task.state == Task.RUNNING and len(task.attempts) > refused_by:
            try:
                return await AsyncRelay.open(calls, target)
            except SlotwiseError as error:
                # A command that could not be set up goes to another bot, or ends its task.
                if error.code not in _NOT_STARTED or ALREADY_ATTACHED in error.message:
                    raise
                refused_by = len(task.attempts)
        await asyncio.sleep(doubling_delay(look, _FIRST_LOOK_SECONDS, _MAX_LOOK_SECONDS))
    return None


def _target(task_id: str, rank: int, terminal: Terminal | None) -> RelayTarget:
    target = RelayTarget(task_id=canonical_id(task_id), rank=whole_number(rank))
    if terminal:
        target.terminal.type = terminal.type
        target.terminal.size.rows = whole_number(terminal.rows)
        target.terminal.size.columns = whole_number(terminal.columns)
    return target
