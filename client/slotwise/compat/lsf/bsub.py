"""bsub: submitting a job, and staying with it if it is interactive."""

import time
from collections.abc import Callable, Sequence
from functools import cache, partial

from slotwise.client import Client, SlotwiseError, Task, has_ended, succeeded
from slotwise.client.submitting import new_request_id
from slotwise.common.errors import InputError
from slotwise.compat.jobs import read_farm
from slotwise.compat.lsf.conditions import dependencies, parse_condition
from slotwise.compat.lsf.environment import job_environment
from slotwise.compat.lsf.jobs import default_queues
from slotwise.compat.lsf.resources import lacks_scope, with_scopes
from slotwise.compat.lsf.submission import (
    INTERACTIVE,
    OPTIONS_BY_FIELD,
    SYNTAX,
    Submission,
    read_job,
)
from slotwise.compat.options import last, last_given
from slotwise.compat.scripts import fresh_start
from slotwise.compat.submitting import drop_mail, mail_targets
from slotwise.terminal.attached import (
    attend,
    cancelled_if_interrupted,
    exit_code,
    say_where_it_ran,
)
from slotwise.terminal.connect import connect
from slotwise.terminal.describe import outcome
from slotwise.terminal.notices import say_notices
from slotwise.terminal.output import say

_NEVER_RAN = 126
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 1.0
_MAIL_EVENTS = {"-B": Task.BEGIN, "-N": Task.END, "-Ne": Task.FAILURE}


def bsub(words: Sequence[str]) -> int:
    """Submit a command, or a script with #BSUB lines, as LSF does. docs/lsf.md has the options."""
    job = task, options, remarks = read_job(words)
    condition = parse_condition(last(options, "-w")) if last(options, "-w") else None
    with connect(start_local_farm=True) as client:
        # A login shell makes the job's environment afresh.
        settings = options.get("-env", ["none" if "-L" in options else "all"])
        task.env.update(job_environment(settings, client.connection.token, remarks))
        if "PATH" not in task.env and "-L" not in options:
            task.command[:] = [*fresh_start("bsub"), *task.command]
        if condition:
            task.after.extend(dependencies(client, condition))
        _add_scopes(client, task)
        _add_mail(client, job)
        store = cache(partial(_submit, client, job, new_request_id()))
        if last_given(options, *INTERACTIVE):
            return _submit_and_attend(client, store)
        if "-K" in options:
            return _submit_and_wait(client, store)
        store()
        return 0


def _add_scopes(client: Client, task: Task) -> None:
    """With a single slot, all scopes come to the same, and the farm file is not needed."""
    (needs,) = task.slices
    has_slots = max(needs.slots, needs.max_slots) > 1 or "{" in needs.request
    if has_slots and lacks_scope(needs.request):
        needs.request = with_scopes(needs.request, read_farm(client))


def _add_mail(client: Client, job: Submission) -> None:
    task, options, remarks = job
    events = [event for option, event in _MAIL_EVENTS.items() if option in options]
    if "-u" in options and not events and not task.stdout_file.path:
        events = [Task.END]
    if events and (targets := mail_targets(client, last(options, "-u"), remarks)):
        task.notify.extend(targets)
        task.notify_on.extend(events)


def _submit(client: Client, job: Submission, request_id: str) -> list[Task]:
    """Stores the job in the first of its queues that takes it."""
    queues = last(job.options, "-q").split() or default_queues() or [""]
    for tried, job.task.queue in enumerate(queues, 1):
        try:
            stored = _enqueue(client, job, request_id)
            break
        except SlotwiseError as error:
            option = OPTIONS_BY_FIELD.get((error.field or "").rpartition(".")[2])
            if not option:
                raise
            if tried == len(queues):
                raise InputError(f"{option}: {error.cause}") from None
    print(f"Job <{stored.id}> is submitted to queue <{stored.queue}>.", flush=True)
    SYNTAX.remark([*job.remarks, *stored.notes])
    return [stored]


def _enqueue(client: Client, job: Submission, request_id: str) -> Task:
    """Leaves out what the farm would refuse and the job can do without."""
    task = job.task
    try:
        return client.enqueue(task, request_id=request_id)
    except SlotwiseError as error:
        if error.field == "task.notify" and task.notify:
            drop_mail(task, error, job.remarks)
        elif error.field == "task.warning_signal" and task.warning_signal.overtime.seconds:
            queues = read_farm(client).queues
            its_own = [queues[task.queue]] if task.queue in queues else queues.values()
            most = int(min(queue.max_grace for queue in its_own))
            if most >= task.warning_signal.overtime.seconds:
                raise
            task.warning_signal.overtime.seconds = most
        else:
            raise
    return _enqueue(client, job, request_id)


def _submit_and_attend(client: Client, store: Callable[[], list[Task]]) -> int:
    with cancelled_if_interrupted(client, store) as (task,):
        say("<<Waiting for dispatch ...>>")
        pause_seconds = _FIRST_PAUSE_SECONDS
        while not (task.attempts or task.array or has_ended(task)):
            time.sleep(pause_seconds)
            pause_seconds = min(pause_seconds * 1.5, _LONGEST_PAUSE_SECONDS)
            task = client.get(task.id, outlast_outages=True)
        if task.attempts:
            say(f"<<Starting on {task.attempts[-1].bot}>>")
    code = attend(client, store)
    return _NEVER_RAN if code is None else code


def _submit_and_wait(client: Client, store: Callable[[], list[Task]]) -> int:
    with cancelled_if_interrupted(client, store) as (stored,):
        say("<<Waiting for dispatch ...>>")
        ended = client.wait(stored.id)
    say("<<Job is finished>>")
    say_notices(client, [ended])
    say_where_it_ran(ended)
    if succeeded(ended):
        return 0
    if ended.state != Task.FAILED or ended.message:
        say(outcome(ended))
    last_exit_code = ended.attempts[-1].exit_code if ended.attempts else 0
    return exit_code(client, ended) or last_exit_code or _NEVER_RAN
