"""Who may store or read the files of a task."""

from typing import NamedTuple

from slotwise.common.ids import task_number
from slotwise.server.errors import RefusedError, denied, not_found
from slotwise.server.tokens import Caller
from slotwise.tasks.store import files
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.transitions.claims import member_of
from slotwise.tasks.transitions.late import find_unreported
from slotwise.v1.attempts_pb2 import AttemptRef


class Member(NamedTuple):
    """One host's part in an attempt."""

    attempt: int
    rank: int


async def running_member(store: TaskStore, key: int, attempt_token: str) -> Member:
    """The member of the running attempt that has this token. Any other is refused."""
    row = (await store.read([key])).get(key)
    member = member_of(row, attempt_token)
    assert row
    return Member(row.attempts, member.rank)


async def collecting_member(store: TaskStore, key: int, ref: AttemptRef) -> Member:
    """The member that a bot may store files for: one that runs, or a late one."""
    try:
        return await running_member(store, key, ref.attempt_token)
    except RefusedError:
        if not ref.even_if_late:
            raise
    attempt, _, member = await find_unreported(store.database, key, ref.attempt_token)
    return Member(attempt.number, member.rank)


async def check_owner(store: TaskStore, key: int, caller: Caller) -> None:
    number = task_number(key)
    found = await store.database.fetch(files.TASK_OWNER, task_id=number)
    if not found or not caller.sees(found[0].namespace):
        raise not_found("task_id", f"there is no task {number}")
    if not caller.owns(owner := found[0].user_name):
        raise denied(f"only {owner} or an admin may fetch the files of task {number}")
