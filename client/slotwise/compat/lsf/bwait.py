"""bwait: waiting for a condition on jobs."""

import time
from collections import defaultdict
from collections.abc import Sequence

from slotwise.client import Client, Task, has_ended, succeeded
from slotwise.client.tasks import is_array
from slotwise.common.errors import InputError
from slotwise.compat.lsf.conditions import dependencies, parse_condition
from slotwise.compat.options import Syntax, last
from slotwise.terminal.connect import connect
from slotwise.terminal.output import say
from slotwise.v1.task_pb2 import Dependency

SYNTAX = Syntax("bwait", valued=("-w", "-t"))

_NEVER_MET, _TIMED_OUT = 1, 2
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 5.0


def bwait(words: Sequence[str]) -> int:
    """Wait until the condition after -w holds, for -t minutes at most.

    It exits 1 if the condition can never hold, and 2 if the time runs out.
    """
    options, arguments = SYNTAX.parse_anywhere(words)
    minutes = last(options, "-t")
    if arguments or not last(options, "-w") or ("-t" in options and not minutes.isdecimal()):
        raise InputError("write it like bwait -w 'ended(12)' -t MINUTES")
    condition = parse_condition(last(options, "-w"))
    deadline = time.monotonic() + float(minutes or "inf") * 60
    with connect() as client:
        # Each of these lists must have one dependency that is met.
        unmet = defaultdict(list)
        for position, one in enumerate(dependencies(client, condition)):
            unmet[one.group or -position].append(one)
        for alternatives in unmet.values():
            if code := _await_one(client, alternatives, deadline):
                is_never = code == _NEVER_MET
                say(f"Wait condition {'is never satisfied' if is_never else 'timed out'}")
                return code
    return 0


def _await_one(client: Client, alternatives: list[Dependency], deadline: float) -> int:
    pause_seconds = _FIRST_PAUSE_SECONDS
    while True:
        jobs = [(one, client.get(one.id, outlast_outages=True)) for one in alternatives]
        if any(_is_met(one, job) for one, job in jobs):
            return 0
        if not (alternatives := [one for one, job in jobs if not has_ended(job)]):
            return _NEVER_MET
        if time.monotonic() >= deadline:
            return _TIMED_OUT
        time.sleep(pause_seconds)
        pause_seconds = min(pause_seconds * 1.5, _LONGEST_PAUSE_SECONDS)


def _is_met(dependency: Dependency, job: Task) -> bool:
    if dependency.condition == Dependency.STARTED:
        if is_array(job):
            return not (job.array_counts["WAITING"] or job.array_counts["PENDING"])
        return has_ended(job) or bool(job.attempts)
    wanted = Dependency.SUCCESS if succeeded(job) else Dependency.FAILURE
    return has_ended(job) and dependency.condition in (wanted, Dependency.ANY)
