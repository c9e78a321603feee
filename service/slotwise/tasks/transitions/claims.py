"""A bot claims a TaskToRun, and only then learns the command."""

import hmac
from collections.abc import Sequence

from slotwise.pushqueue.items import Kind, dependency_item
from slotwise.server.errors import failed_precondition
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.rows import TaskState, ToRun, set_time
from slotwise.v1.attempts_pb2 import ClaimTasksRequest
from slotwise.v1.stored_pb2 import Claims
from slotwise.v1.task_pb2 import Attempt

ATTEMPT_OVER = "that attempt has ended or was replaced"


def _same(secret: str, shown: str) -> bool:
    return hmac.compare_digest(secret.encode(), shown.encode())


def find_member(claims: Claims, attempt_token: str) -> Claims.Member | None:
    for member in claims.members:
        if _same(member.attempt_token, attempt_token):
            return member
    return None


def member_of(row: ToRun | None, attempt_token: str) -> Claims.Member:
    """The member of the row's running attempt that the token belongs to. Refuses any other."""
    claims = row.claims if row and row.state == TaskState.RUNNING else None
    if claims and (member := find_member(claims, attempt_token)):
        return member
    raise failed_precondition(ATTEMPT_OVER)


def claim(
    change: Change,
    key: int,
    request: ClaimTasksRequest.Claim,
    bot: str,
    unknown_options: Sequence[str] = (),
) -> int:
    """Claims one rank. Gives the attempt's number, or zero until the whole gang has claimed."""
    row = change.rows.get(key)
    if row is None:
        raise failed_precondition("the task has ended")
    if (
        not isinstance(row, ToRun)
        or not row.secret
        or not _same(row.secret, request.payload.claim_secret)
    ):
        raise failed_precondition("that reservation was replaced")
    if row.cancel_requested or change.head(row).cancel_requested:
        raise failed_precondition("the task was cancelled")
    if unknown_options:
        raise failed_precondition(
            f"the bot {bot} must be upgraded to run a task with {', '.join(unknown_options)}"
        )

    rank, hosts = request.placement.rank, request.placement.allocation.hosts
    claims = row.claims or Claims(size=len(hosts) or 1)
    if claims.size != (len(hosts) or 1) or not 0 <= rank < claims.size:
        raise failed_precondition("the placement is not that of the other members")
    for member in claims.members:
        if member.rank == rank:
            if not _same(member.attempt_token, request.attempt_token):
                raise failed_precondition("the task is already claimed")
            return claims.attempt.number

    member = claims.members.add(rank=rank, attempt_token=request.attempt_token)
    if claims.size > 1:
        member.address = request.address or hosts[rank].host
        member.meeting_port = request.meeting_port
    row.claims = claims
    if len(claims.members) == claims.size:
        attempt = claims.attempt
        attempt.bot = hosts[0].host if hosts else bot
        attempt.allocation.CopyFrom(request.placement.allocation)
        _start(change, row, attempt)
    return claims.attempt.number


def _start(change: Change, row: ToRun, attempt: Attempt) -> None:
    row.attempts += 1
    row.expires_at = None
    row.backoffs = 0
    attempt.number = row.attempts
    attempt.state = Attempt.RUNNING
    set_time(attempt.start_time, change.now)
    set_time(attempt.queue_time, row.queued_at or change.now)
    change.set_state(row, TaskState.RUNNING)
    for key in {one.key for one in (row, change.head(row)) if one.start_watched}:
        change.items.append(dependency_item(Kind.RESOLVE, row.pool, key))
    change.tell_of_start(row)
