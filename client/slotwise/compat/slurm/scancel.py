"""scancel: cancelling or signalling jobs."""

from collections.abc import Sequence

import grpc

from slotwise.client import Client, SlotwiseError, Task, has_ended, task_filter
from slotwise.client.tasks import is_array
from slotwise.common.errors import InputError
from slotwise.common.signals import signal_name
from slotwise.compat.options import Options, Syntax, last, last_given
from slotwise.compat.slurm import jobs
from slotwise.compat.slurm.ids import split_list
from slotwise.compat.slurm.steps.processes import signal_steps
from slotwise.compat.slurm.syntax import short_names
from slotwise.terminal.connect import connect
from slotwise.terminal.output import say

_OF_ELEMENTS = ("--state", "--partition", "--nodelist", "--qos")
_FILTERS = ("--user", "--name", "--account", *_OF_ELEMENTS)
SYNTAX = Syntax(
    "scancel",
    flags=("--batch", "--full", "--quiet", "--verbose", "--me", "--hurry"),
    valued=(*_FILTERS, "--signal", "--clusters"),
    aliases=short_names("b:batch f:full Q:quiet v:verbose H:hurry s:signal M:clusters u:user")
    | short_names("n:name A:account t:state p:partition w:nodelist q:qos")
    | {"--jobname": "--name"},
)

_QUEUED = ("WAITING", "PENDING")
_REFUSALS = (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.FAILED_PRECONDITION)


def scancel(words: Sequence[str]) -> int:
    """Cancel jobs, or signal them with -s: by id, or with --me -u -n -p -t -A -w."""
    options, arguments = SYNTAX.parse_anywhere(words)
    ids = split_list(arguments)
    # An empty value, from an unset variable, would otherwise match every job.
    given = [jobs.listed(options, name) for name in _FILTERS if name in options]
    if not all(given) or not (ids or given or "--me" in options) or (arguments and not ids):
        raise InputError("No job identification provided")
    if not (ids or "--user" in options):
        options["--me"] = [""]
    name = signal_name(last(options, "--signal")) if "--signal" in options else ""
    # Each group is the ids that name one step, or else whole jobs.
    by_step: dict[str, list[str]] = {} if ids else {"": []}
    for text in ids:
        by_step.setdefault(text.partition(".")[2], []).append(text)
    code = 0
    with connect() as client:
        for step, group in by_step.items():
            for task in sorted(_chosen(client, options, group), key=_turn)[::-1]:
                try:
                    _act(client, task, options, name, step)
                except SlotwiseError as error:
                    if error.code not in _REFUSALS:
                        raise
                    if not has_ended(client.get(task.id)):
                        say(f"scancel: error: Kill job error on job id {task.id}: {error}")
                        code = 1
    return code


def _turn(task: Task) -> tuple[bool, int]:
    """Pending jobs and new ones go first, or the end of one would start another."""
    return jobs.is_pending(task), task.create_time.ToMicroseconds()


def _chosen(client: Client, options: Options, ids: list[str]) -> list[Task]:
    if not last_given(options, *_OF_ELEMENTS):
        return [task for task in jobs.find_tasks(client, options, ids) if not has_ended(task)]
    states = jobs.read_states(options, "--state") or jobs.UNFINISHED_STATES
    found = jobs.find_jobs(client, options, ids, folds=False)
    return [job.task for job in found if job.state in states and not has_ended(job.task)]


def _cancel(client: Client, task: Task, options: Options, *, force: bool) -> None:
    """With `-t PENDING` the server checks the state again, as the job may just have started."""
    states = jobs.read_states(options, "--state")
    if jobs.is_pending(task) and states and "RUNNING" not in states:
        is_cancelled = client.cancel_matching(task_filter(array=task.id, states=_QUEUED))
        if is_cancelled or not jobs.is_pending(client.get(task.id)):
            return
    # A filter passes over another user's job in silence, where this says why it is refused.
    client.cancel(task.id, force=force)


def _act(client: Client, task: Task, options: Options, name: str, step: str) -> None:
    """As in Slurm, a signal goes to the steps alone, unless -b or -f says otherwise."""
    if name in ("", "KILL") and step in ("", "batch"):
        _cancel(client, task, options, force=name == "KILL")
    elif "--full" in options:
        client.signal(task.id, name)
    elif "--batch" in options or step == "batch":
        client.signal(task.id, name, first_process_only=True)
    else:
        running = task_filter(array=task.id, states="RUNNING")
        for one in client.list_tasks(running) if is_array(task) else [task]:
            ranks = range(len(jobs.Job(one).hosts))
            signal_steps(client, one.id, ranks, name or "KILL", step or "*")
