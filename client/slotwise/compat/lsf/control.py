"""bkill, bstop, bresume and brequeue, with the answers that LSF scripts look for."""

from collections.abc import Callable, Sequence
from functools import partial

import grpc

from slotwise.client import Client, SlotwiseError, Task, has_ended
from slotwise.client.tasks import is_array
from slotwise.common.errors import InputError
from slotwise.common.signals import signal_name
from slotwise.compat.jobs import UNFINISHED
from slotwise.compat.lsf import LSF
from slotwise.compat.lsf.jobs import FILTERS, chosen_elements, expand_id, find_jobs, named_indexes
from slotwise.compat.options import Options, Syntax, last
from slotwise.terminal.connect import connect
from slotwise.terminal.output import say

Action = Callable[[Client, Task], str]
"""Acts on a job, and returns the word for what is being done to it."""

_LOOKALIKES = dict.fromkeys(("-sla", "-stat", "-app"), "")
_BKILL = Syntax(
    "bkill",
    flags=("-b", "-r"),
    valued=(*FILTERS, "-s"),
    ignored_valued=("-C",),
    refused=_LOOKALIKES,
)
_REFUSALS = {
    grpc.StatusCode.NOT_FOUND: "No matching job found",
    grpc.StatusCode.PERMISSION_DENIED: "User permission denied",
}


def bkill(words: Sequence[str]) -> int:
    """Cancel jobs, or signal them with -s: by id, 0 for all of yours, or with -J -q -u -P -g."""
    options, arguments = _BKILL.parse_anywhere(words)
    name = signal_name(last(options, "-s")) if "-s" in options else "TERM"
    action: Action
    if name in ("TERM", "INT", "KILL"):
        action = partial(_cancel, force=name == "KILL" or "-r" in options)
    else:
        action = {"STOP": _stop, "CONT": _resume}.get(name) or partial(_signal, name=name)
    # Last first, or the end of one job or element would start the next.
    return _act_on_jobs(options, arguments, action, last_first=True)


def bstop(words: Sequence[str]) -> int:
    """Suspend running jobs, and hold pending ones. They are chosen as for bkill."""
    syntax = Syntax("bstop", valued=FILTERS, ignored_valued=("-C",), refused=_LOOKALIKES)
    return _act_on_jobs(*syntax.parse_anywhere(words), _stop)


def bresume(words: Sequence[str]) -> int:
    """Resume suspended jobs, and release held ones. They are chosen as for bkill."""
    syntax = Syntax("bresume", valued=FILTERS, ignored_valued=("-C",), refused=_LOOKALIKES)
    return _act_on_jobs(*syntax.parse_anywhere(words), _resume)


def brequeue(words: Sequence[str]) -> int:
    """End running jobs and queue them again; with -H, held. They are chosen as for bkill."""
    syntax = Syntax("brequeue", flags=("-r", "-H"), valued=FILTERS)
    options, arguments = syntax.parse_anywhere(words)
    return _act_on_jobs(options, arguments, partial(_requeue, hold="-H" in options))


def _cancel(client: Client, job: Task, *, force: bool) -> str:
    client.cancel(job.id, force=force)
    return "terminated"


def _signal(client: Client, job: Task, *, name: str) -> str:
    client.signal(job.id, name)
    return "signaled"


def _stop(client: Client, job: Task) -> str:
    if job.state != Task.RUNNING or is_array(job):
        job = client.hold(job.id)
    if job.state == Task.RUNNING:
        client.suspend(job.id)
    return "stopped"


def _resume(client: Client, job: Task) -> str:
    if job.state == Task.RUNNING:
        client.resume(job.id)
    if job.state != Task.RUNNING or is_array(job):
        client.release(job.id)
    return "resumed"


def _requeue(client: Client, job: Task, *, hold: bool) -> str:
    client.requeue(job.id, hold=hold)
    return "requeued"


def _act_on_jobs(
    options: Options, arguments: list[str], action: Action, *, last_first: bool = False
) -> int:
    ids = [task_id for text in arguments if text != "0" for task_id in expand_id(text)]
    given = [last(options, name) for name in FILTERS if name in options]
    # An empty value, from an unset variable, would otherwise match every job.
    is_every_group = "-g" in options and not last(options, "-g").strip("/")
    if not all(given) or is_every_group or not (arguments or given):
        raise InputError("say which jobs: ids, 0 for all of yours, or a name after -J, -q or -u")
    with connect() as client:
        if not ids:
            for job in find_jobs(client, options)[0 if arguments else -1 :]:
                ids += _chosen_parts(client, job, options)
        if not ids:
            say("No matching job found" if given else "No unfinished job found")
        step = -1 if last_first else 1
        answers = [_act(client, task_id, action) for task_id in ids[::step]][::step]
    for is_done, line in answers:
        (print if is_done else say)(line)
    return 0 if answers and all(is_done for is_done, _ in answers) else LSF.failure_code


def _chosen_parts(client: Client, job: Task, options: Options) -> list[str]:
    """The job's id; or, if -q or -J leaves out some of its elements, those of the rest."""
    if not (is_array(job) and (last(options, "-q") or named_indexes(options))):
        return [job.id]
    ids = [element.id for element in chosen_elements(client, job, options, UNFINISHED)]
    return [job.id] if len(ids) == sum(job.array_counts[state] for state in UNFINISHED) else ids


def _act(client: Client, task_id: str, action: Action) -> tuple[bool, str]:
    """Whether it was done, and the line that says so."""
    try:
        if has_ended(job := client.get(task_id)):
            return False, f"Job <{task_id}>: Job has already finished"
        return True, f"Job <{task_id}> is being {action(client, job)}"
    except SlotwiseError as error:
        if error.code not in (*_REFUSALS, grpc.StatusCode.FAILED_PRECONDITION):
            raise
        return False, f"Job <{task_id}>: {_REFUSALS.get(error.code, error)}"
