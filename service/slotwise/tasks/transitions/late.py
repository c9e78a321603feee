"""Output and results that arrive after the farm gave up on their attempt.

They are added to the attempt. Its state and its task's stay as they are, because waiters and
dependants have already acted on them.
"""

from collections.abc import Iterable

from slotwise.blobs.content import NOT_STAGED, StagedOutput
from slotwise.db.database import Database, SqlConnection
from slotwise.server.errors import failed_precondition
from slotwise.tasks.store.attempts import amend, lock_unreported
from slotwise.tasks.store.change import Change, storable
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.transitions.claims import ATTEMPT_OVER, find_member
from slotwise.tasks.transitions.results import end_with_command, merge_details, store_chunks
from slotwise.v1.stored_pb2 import Claims
from slotwise.v1.task_pb2 import Attempt, OutputChunk


async def find_unreported(
    on: SqlConnection | Database, key: int, token: str
) -> tuple[Attempt, Claims, Claims.Member]:
    """The ended attempt that lacks this token's result, its unreported members, and that member.

    Any other token is refused.
    """
    for one in await lock_unreported(on, key):
        if member := find_member(one.unreported, token):
            return one.attempt, one.unreported, member
    raise failed_precondition(ATTEMPT_OVER)


async def store_late(
    store: TaskStore,
    key: int,
    token: str,
    chunks: Iterable[OutputChunk],
    result: Attempt | None,
    staged: StagedOutput = NOT_STAGED,
) -> None:
    async with store.database.transaction() as connection:
        attempt, unreported, member = await find_unreported(connection, key, token)
        change = Change(connection, 0, {}, {})
        store_chunks(change, key, attempt, member, chunks, staged)
        change.gather(store.blobs)
        await change.writes.run(connection)
        if result is not None:
            _add_result(attempt, result, member.rank if unreported.size > 1 else None)
            unreported.members.remove(member)
        await amend(connection, key, attempt, unreported)


def _add_result(attempt: Attempt, result: Attempt, rank: int | None) -> None:
    merge_details(attempt, result, rank)
    if rank is None:
        end_with_command(attempt)
    if not rank:
        attempt.scratch_dir = attempt.scratch_dir or storable(result.scratch_dir)
    if result.HasField("exit_code") and not attempt.exit_code:
        attempt.exit_code = result.exit_code
    # A command that was stopped has no outcome of its own to tell of.
    if result.state in (Attempt.SUCCEEDED, Attempt.FAILED, Attempt.TIMED_OUT):
        whose = "its result" if rank is None else f"the result of rank {rank}"
        news = f"{whose} came later: {Attempt.State.Name(result.state)}"
        attempt.message = storable("; ".join(filter(None, (attempt.message, news, result.message))))
