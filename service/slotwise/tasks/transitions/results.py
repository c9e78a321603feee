"""An attempt's output and result, and what becomes of the task after it."""

from collections.abc import Iterable

from slotwise.blobs.content import NOT_STAGED, StagedOutput
from slotwise.common import files
from slotwise.tasks.store.change import Change, storable
from slotwise.tasks.store.rows import TaskState, ToRun, seconds_of, set_time
from slotwise.tasks.transitions.claims import member_of
from slotwise.tasks.transitions.clock import end_suspension
from slotwise.tasks.transitions.expire import MAX_RESUBMITS
from slotwise.tasks.transitions.tries import join_queue, set_deadline, start_try
from slotwise.v1.stored_pb2 import Claims
from slotwise.v1.task_pb2 import Attempt, OutputChunk, Task

_MAX_AVOIDED_BOTS = 16
_MAX_NOTICES = 100
_MORE_NOTICES = f"there were more notices than the limit of {_MAX_NOTICES}"
_FLAGS_OF_ANY_HOST = (
    "killed_by_mem_limit",
    "killed_by_cpu_limit",
    "output_truncated",
    "saved_checkpoint",
)
_OWN_FAILURES = (Attempt.FAILED, Attempt.TIMED_OUT, Attempt.SETUP_FAILED)

# When members of a gang disagree, the cause outranks its effects. Among equals the first stands.
_WEIGHT = {
    Attempt.RUNNING: 0,
    Attempt.SUCCEEDED: 1,
    Attempt.CANCELLED: 2,
    Attempt.FAILED: 3,
    Attempt.TIMED_OUT: 3,
    Attempt.BOT_DIED: 3,
    Attempt.SETUP_FAILED: 3,
    Attempt.EVICTED: 4,
}

_FINAL_STATE = {
    Attempt.FAILED: TaskState.FAILED,
    Attempt.TIMED_OUT: TaskState.TIMED_OUT,
}


def append_output(
    change: Change,
    key: int,
    token: str,
    chunks: Iterable[OutputChunk],
    scratch_dir: str = "",
    staged: StagedOutput = NOT_STAGED,
) -> Claims.Member:
    row = change.to_run(key)
    member = member_of(row, token)
    assert row and row.claims
    if chunks:
        store_chunks(change, key, row.claims.attempt, member, chunks, staged)
    if scratch_dir and member.rank == 0 and not row.claims.attempt.scratch_dir:
        row.claims.attempt.scratch_dir = storable(scratch_dir)
    return member


def store_chunks(
    change: Change,
    key: int,
    attempt: Attempt,
    member: Claims.Member,
    chunks: Iterable[OutputChunk],
    staged: StagedOutput,
) -> None:
    """Stores the new chunks. What is over the limit is dropped, as the bot should have done."""
    for chunk in chunks:
        if chunk.sequence < member.next_sequence:
            continue
        size_bytes, room_bytes = len(chunk.data), files.MAX_OUTPUT_BYTES - member.output_bytes
        if size_bytes > room_bytes:
            attempt.output_truncated = True
            # The request stays as it is, since a transition may run twice.
            data = chunk.data[:room_bytes]
            chunk = OutputChunk(sequence=chunk.sequence, stream=chunk.stream, data=data)
        if room_bytes:
            change.record_output(
                key, attempt.number, member.rank, chunk, staged.get(chunk.sequence)
            )
        member.output_bytes += min(size_bytes, room_bytes)
        member.next_sequence += chunk.sequence == member.next_sequence


def report_result(
    change: Change,
    key: int,
    token: str,
    result: Attempt,
    chunks: Iterable[OutputChunk] = (),
    staged: StagedOutput = NOT_STAGED,
) -> None:
    member = append_output(change, key, token, chunks, result.scratch_dir, staged)
    if member.outcome:
        return
    row = change.to_run(key)
    assert row and row.claims
    member.outcome = result.state
    attempt = row.claims.attempt
    runs_on_each_host = row.claims.size > 1 and change.spec(row).task.launch == Task.ALL
    merge_result(attempt, result, member.rank if runs_on_each_host else None)
    if runs_on_each_host:
        if all(other.outcome for other in row.claims.members):
            if attempt.state == Attempt.SETUP_FAILED:
                # The other members may have started the command, so it is not free to run again.
                attempt.state = Attempt.BOT_DIED
            end_attempt(change, row)
    elif member.rank == 0:
        end_attempt(change, row)


def merge_result(attempt: Attempt, result: Attempt, rank: int | None = None) -> None:
    """Adds one host's result to the attempt. `rank` is given if the command ran on several."""
    if _WEIGHT[result.state] > _WEIGHT[attempt.state]:
        attempt.state = result.state
        attempt.message = storable(result.message)
        attempt.ClearField("failed_rank")
        if rank is not None and result.state in _OWN_FAILURES:
            attempt.failed_rank = rank
            source = _name_of_member(attempt, rank)
            attempt.message = storable(
                ": ".join(filter(None, (f"{source} failed", result.message)))
            )
        attempt.ClearField("exit_code")
        if result.HasField("exit_code"):
            attempt.exit_code = result.exit_code
        if result.HasField("eviction"):
            attempt.eviction.CopyFrom(result.eviction)
    merge_details(attempt, result, rank)


def merge_details(attempt: Attempt, result: Attempt, rank: int | None) -> None:
    """Adds all of one host's result but how it ended."""
    if result.HasField("cpu_time"):
        total, more = attempt.cpu_time, result.cpu_time
        carried, total.nanos = divmod(total.nanos + more.nanos, 10**9)
        total.seconds += more.seconds + carried
    run_time = result.run_time
    if seconds_of(run_time) > seconds_of(attempt.run_time):
        attempt.run_time.CopyFrom(run_time)
    if result.peak_memory_bytes > attempt.peak_memory_bytes:
        attempt.peak_memory_bytes = result.peak_memory_bytes
    for flag in _FLAGS_OF_ANY_HOST:
        if getattr(result, flag):
            setattr(attempt, flag, True)
    for file in result.collected or ():
        attempt.collected.append(file)
        attempt.collected[-1].rank = rank or 0
    for notice in result.notices[: _MAX_NOTICES + 1]:
        if len(attempt.notices) < _MAX_NOTICES:
            source = "" if rank is None else f"{_name_of_member(attempt, rank)}: "
            attempt.notices.append(storable(source + notice))
        elif len(attempt.notices) == _MAX_NOTICES:
            attempt.notices.append(_MORE_NOTICES)


def _name_of_member(attempt: Attempt, rank: int) -> str:
    return f"rank {rank} on {attempt.allocation.hosts[rank].host}"


def end_attempt(change: Change, row: ToRun) -> None:
    """Stores the row's attempt, whose state is set, then ends the task or queues it again."""
    assert row.claims
    attempt = row.claims.attempt
    outcome = attempt.state
    end_suspension(change, row)
    set_time(attempt.end_time, change.now)
    unreported = _unreported(row.claims, change.spec(row).task)
    if not unreported:
        end_with_command(attempt)
    change.record_attempt(row, attempt, unreported)

    if outcome == Attempt.SUCCEEDED:
        change.finish(row, TaskState.SUCCEEDED, attempt.message)
    elif row.cancel_requested or change.head(row).cancel_requested:
        change.finish(row, _FINAL_STATE.get(outcome, TaskState.CANCELLED))
    elif outcome == Attempt.EVICTED and change.spec(row).task.no_rerun:
        ending = "it was evicted, and may not run again"
        change.finish(row, TaskState.FAILED, ": ".join(filter(None, (ending, attempt.message))))
    elif outcome == Attempt.EVICTED or row.claims.requeue_requested:
        _queue_again(change, row)
    elif outcome == Attempt.SETUP_FAILED and row.resubmits < MAX_RESUBMITS:
        row.resubmits += 1
        _avoid(row, attempt)
        row.inherit(change.head(row))
        if row.held:
            join_queue(change, row)
        else:
            set_deadline(change, row, change.now)
            start_try(change, row)
    elif _may_retry(change.spec(row).task, row.retries_used, attempt):
        row.retries_used += 1
        _avoid(row, attempt)
        _queue_again(change, row)
    else:
        change.finish(row, _FINAL_STATE.get(outcome, TaskState.BOT_DIED), attempt.message)


def end_with_command(attempt: Attempt) -> None:
    """Moves the attempt's end back to its command's. A bot's clock is trusted only for a length."""
    if attempt.HasField("run_time"):
        ended_at = seconds_of(attempt.start_time) + seconds_of(attempt.run_time)
        if ended_at < seconds_of(end_time := attempt.end_time):
            set_time(end_time, ended_at)


def _unreported(claims: Claims, task: Task) -> bytes:
    """The members whose commands' results may yet come, as a serialised `Claims`."""
    if claims.size == 1 and claims.members[0].outcome:
        return b""
    on_each_host = task.launch == Task.ALL
    members = [one for one in claims.members if not one.outcome and (on_each_host or not one.rank)]
    size = claims.size if on_each_host else 1
    return Claims(members=members, size=size).SerializeToString() if members else b""


def _queue_again(change: Change, row: ToRun) -> None:
    """Queues the task with its array's settings, which may have changed while it ran."""
    row.inherit(change.head(row))
    join_queue(change, row)


def _may_retry(task: Task, retries_used: int, attempt: Attempt) -> bool:
    if retries_used >= task.retries:
        return False
    if not task.HasField("retry_on"):
        return True
    if attempt.state == Attempt.FAILED:
        return task.retry_on.any_exit or attempt.exit_code in task.retry_on.exit_codes
    return task.retry_on.timeout if attempt.state == Attempt.TIMED_OUT else task.retry_on.lost


def _avoid(row: ToRun, attempt: Attempt) -> None:
    """Keeps later tries off the host on which the attempt failed."""
    bot = attempt.allocation.hosts[attempt.failed_rank].host if attempt.failed_rank else attempt.bot
    others = [name for name in row.avoid_bots or () if name != bot]
    row.avoid_bots = [*others, bot][-_MAX_AVOIDED_BOTS:]
