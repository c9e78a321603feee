"""Turns a keeper's account of how a command ended into the result that is reported."""

import os
import signal

from google.protobuf.duration_pb2 import Duration

from slotwise.bot.attempt import ClaimedAttempt
from slotwise.bot.keeper import wire
from slotwise.common.errors import quoted
from slotwise.common.scratch import has_own_files
from slotwise.common.units import format_duration, format_mebibytes
from slotwise.v1.task_pb2 import Attempt

_SIGNALLED = {128 + number: f"ended by {number.name}" for number in signal.Signals}


def result_of(
    attempt: ClaimedAttempt, request: wire.RunCommand, ended: wire.CommandEnded
) -> Attempt:
    ending = ended.ending
    if ending == wire.EXITED:
        failed = ended.exit_code or ended.errors
        result = Attempt(state=Attempt.FAILED if failed else Attempt.SUCCEEDED)
        result.message = _SIGNALLED.get(ended.exit_code or 0, "")
    elif ending == wire.STOPPED and attempt.stop:
        result = attempt.stop.result()
    elif ending == wire.OUT_OF_TIME:
        limit = format_duration(
            ended.limit_seconds or attempt.task.time_limit.ToNanoseconds() / 1e9
        )
        message = f"reached its time limit of {limit}"
        result = Attempt(state=Attempt.TIMED_OUT, message=message)
    elif ending == wire.OUT_OF_SUSPENSION:
        message = "was suspended for longer than its queue's max_time_limit"
        result = Attempt(state=Attempt.TIMED_OUT, message=message)
    elif ending == wire.OUT_OF_MEMORY:
        message = f"killed at its memory limit of {format_mebibytes(attempt.task.mem_limit_mib)}"
        result = Attempt(state=Attempt.FAILED, message=message, killed_by_mem_limit=True)
    elif ending == wire.OUT_OF_CPU:
        limit = format_duration(attempt.task.cpu_limit.ToNanoseconds() / 1e9)
        message = f"reached its CPU time limit of {limit}"
        result = Attempt(state=Attempt.FAILED, message=message, killed_by_cpu_limit=True)
    else:
        result = Attempt(
            state=Attempt.FAILED if ending == wire.NOT_STARTED else Attempt.SETUP_FAILED
        )
    if ended.errors:
        result.message = "; ".join(filter(None, (result.message, *ended.errors)))
    if ended.notices:
        result.notices.extend(ended.notices)
    if ended.collect_notices and keeps_files(result):
        result.notices.extend(ended.collect_notices)
    if ended.run_seconds is not None:
        _set_seconds(result.run_time, ended.run_seconds)
    if ended.exit_code is not None:
        result.exit_code = ended.exit_code
        result.peak_memory_bytes = ended.peak_memory_bytes
        _set_seconds(result.cpu_time, ended.cpu_seconds)
    if ended.used_scratch:
        result.scratch_dir = request.scratch_dir
    if ended.left_scratch:
        result.notices.extend(_left_in_scratch(attempt, request))
    return result


def _set_seconds(duration: Duration, seconds: float) -> None:
    duration.seconds, duration.nanos = divmod(round(seconds * 1e9), 10**9)


def keeps_files(result: Attempt) -> bool:
    return result.state not in (Attempt.EVICTED, Attempt.BOT_DIED)


def keeps_checkpoint(attempt: ClaimedAttempt, result: Attempt) -> bool:
    """A gang's member may be cancelled because another failed, or succeed before another fails."""
    is_gang = len(attempt.placement.allocation.hosts) > 1
    return is_gang or result.state not in (Attempt.SUCCEEDED, Attempt.CANCELLED)


def _left_in_scratch(attempt: ClaimedAttempt, request: wire.RunCommand) -> list[str]:
    """Returns notices of files that the submitter will look for somewhere else."""
    hosts = attempt.placement.allocation.hosts
    place = (
        f"on {hosts[attempt.placement.rank].host if hosts else 'the bot'}, in {request.scratch_dir}"
    )
    written = {path for stream, path in request.stream_paths.items() if stream != wire.STDIN}
    paths = sorted(path for path in written if not os.path.isabs(path))
    notices = [f"{quoted(path)} is {place}" for path in paths]
    # The attempt itself names only the first host's scratch directory.
    if attempt.placement.rank and not (notices or has_own_files(attempt.task)):
        notices.append(f"its files are {place}")
    return notices
