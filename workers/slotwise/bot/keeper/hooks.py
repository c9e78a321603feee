"""What a task runs around its command: its prologue and its epilogue."""

from typing import TYPE_CHECKING, Any

from slotwise.bot.keeper import wire
from slotwise.bot.keeper.drivers.interface import ProcessSpec
from slotwise.bot.keeper.task_view import seconds
from slotwise.common.scripts import SCRIPT_VARIABLE, SCRIPT_WORD

if TYPE_CHECKING:
    from slotwise.v1.task_pb2 import Task

# The shell becomes the command, so the two share one clock, and signals reach whichever runs.
_AFTER_PROLOGUE = '/bin/sh -c "$0" </dev/null || exit; exec "$@"'
_EPILOGUE_SECONDS = 600
_LEAST_EPILOGUE_SECONDS = 5


def first_command(task: "Task", env: dict[str, str]) -> list[str]:
    """Returns the command with its script's path in place, and its prologue in front."""
    command = list(task.command)
    if path := env.get(SCRIPT_VARIABLE):
        command = [path if word == SCRIPT_WORD else word for word in command]
    if task.prologue and command:
        return ["/bin/sh", "-c", _AFTER_PROLOGUE, task.prologue, *command]
    return command


def epilogue_process(
    task: "Task", first: ProcessSpec, ended: wire.CommandEnded, *, was_evicted: bool
) -> ProcessSpec:
    facts = {
        "SLOTWISE_ENDING": "evicted" if was_evicted else ended.ending,
        "SLOTWISE_EXIT_CODE": str(ended.exit_code),
        "SLOTWISE_RUN_SECONDS": f"{ended.run_seconds:.0f}",
        "SLOTWISE_CPU_SECONDS": f"{ended.cpu_seconds:.2f}",
        "SLOTWISE_PEAK_MEMORY_MIB": str(-(-ended.peak_memory_bytes // 2**20)),
    }
    streams = {stream: one for stream, one in first.streams.items() if stream != wire.STDIN}
    command = ["/bin/sh", "-c", task.epilogue]
    return first._replace(command=command, env=first.env | facts, streams=streams)


def epilogue_limits(task: "Task", ended: wire.CommandEnded) -> dict[str, Any]:
    """Returns the fields of a task with its limits. Others may be waiting for a stopped one."""
    limit = _EPILOGUE_SECONDS if ended.ending == wire.EXITED else seconds(task.grace)
    return {
        "time_limit": {"seconds": max(limit, _LEAST_EPILOGUE_SECONDS)},
        "grace": {"seconds": 1},
        "mem_limit_mib": task.mem_limit_mib,
    }
