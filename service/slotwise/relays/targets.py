"""Checking what a client asks to be connected to."""

from slotwise.common.errors import quoted
from slotwise.common.relays import MAX_FRAME_BYTES, MAX_PORT
from slotwise.instructions.members import Member, running_members
from slotwise.server.errors import failed_precondition, invalid, reading
from slotwise.tasks.checks import check_text
from slotwise.tasks.queries.views import View
from slotwise.tasks.store.rows import TaskState, ToRun
from slotwise.v1.relays_pb2 import RelayTarget


def check_target(target: RelayTarget) -> None:
    if target.ByteSize() > MAX_FRAME_BYTES:
        raise invalid("open", f"the limit is {MAX_FRAME_BYTES >> 20} MiB, with the command")
    with reading("open.terminal.type"):
        check_text(target.terminal.type)
    if target.HasField("resumption"):
        if not target.HasField("process") or target.HasField("terminal"):
            raise invalid("open.resumption", "only a process with no terminal is resumable")
        if not target.resumption.id:
            raise invalid("open.resumption.id", "it must not be empty")
    match target.WhichOneof("kind"):
        case "process":
            _check_process(target.process)
        case "port" if not 0 < target.port <= MAX_PORT:
            raise invalid("open.port", f"a port is from 1 to {MAX_PORT}, not {target.port}")
        case None:
            raise invalid("open", "the first frame must name a process, a port or the command")


def _check_process(process: RelayTarget.Process) -> None:
    if not process.command or not process.command[0]:
        raise invalid("open.process.command", "it must name a program")
    with reading("open.process.command"):
        check_text("".join(process.command), MAX_FRAME_BYTES)
    for name, value in process.env.items():
        if not name or "=" in name:
            raise invalid("open.process.env", f"{quoted(name)} can't be the name of a variable")
        with reading("open.process.env"):
            check_text(name + value, MAX_FRAME_BYTES)


def target_member(view: View, target: RelayTarget) -> Member:
    """The member that the target names. Refuses one that does not run."""
    row, task = view.row, f"task {target.task_id}"
    if view.is_array:
        raise invalid("id", f"{task} is an array; name one element, as in {target.task_id}[1]")
    if not (isinstance(row, ToRun) and row.state == TaskState.RUNNING and row.claims):
        raise failed_precondition(f"{task} is not running: it is {row.state}")
    if not 0 <= target.rank < (size := row.claims.size):
        ranks = f"its ranks are 0 to {size - 1}" if size > 1 else "it runs on one host"
        raise invalid("open.rank", f"{task} has no rank {target.rank}: {ranks}")
    for member in running_members(row.key, row.claims):
        if member.rank == target.rank:
            return member
    raise failed_precondition(f"rank {target.rank} of {task} has ended")
