"""bkill: cancelling, with the answers that LSF scripts look for."""

from collections.abc import Sequence

import grpc

from slotwise.client import Client, SlotwiseError, has_ended, task_filter
from slotwise.common.errors import InputError, quoted
from slotwise.compat.lsf import LSF
from slotwise.compat.lsf.jobs import expand_id, find_jobs
from slotwise.compat.lsf.options import Syntax, last
from slotwise.terminal.connect import connect
from slotwise.terminal.output import say

SYNTAX = Syntax(
    "bkill", flags=("-b", "-r"), valued=("-J", "-q", "-u", "-s"), lookalikes=("-sla", "-stat")
)

_SIGNALS_THAT_END = frozenset({"KILL", "TERM", "INT", "9", "15", "2"})
_REFUSALS = {
    grpc.StatusCode.NOT_FOUND: "No matching job found",
    grpc.StatusCode.PERMISSION_DENIED: "User permission denied",
}


def bkill(words: Sequence[str]) -> int:
    """Cancel jobs as LSF does: by id, 0 for all of yours, or with -J, -q or -u."""
    options, arguments = SYNTAX.parse_anywhere(words)
    signal = last(options, "-s").upper().removeprefix("SIG")
    if "-s" in options and signal not in _SIGNALS_THAT_END:
        raise InputError(f"-s does not support {quoted(signal)}; bkill can only end a job")
    ids = [task_id for text in arguments if text != "0" for task_id in expand_id(text)]
    given = {name: last(options, name) for name in ("-u", "-J", "-q") if name in options}
    # An empty value, from an unset variable, would otherwise match every job.
    if not all(given.values()) or not (arguments or given):
        raise InputError(
            "say what to kill: job ids, 0 for all of yours, or a name after -J, -q or -u"
        )
    queue = ""
    with connect() as client:
        if not ids:
            user, name, queue = (given.get(option, "") for option in ("-u", "-J", "-q"))
            ids = [job.id for job in find_jobs(client, user=user, name=name, queue=queue)]
            ids = ids if arguments else ids[-1:]
        if not ids:
            say("No matching job found" if given else "No unfinished job found")
        killed = [_kill(client, task_id, queue, force=signal in ("KILL", "9")) for task_id in ids]
    return 0 if killed and all(killed) else LSF.failure_code


def _kill(client: Client, task_id: str, queue: str, *, force: bool) -> bool:
    """Given a queue, it spares the elements of an array that are in another."""
    try:
        if has_ended(client.get(task_id)):
            say(f"Job <{task_id}>: Job has already finished")
            return False
        if not queue:
            client.cancel(task_id, force=force)
        elif not client.cancel_matching(task_filter(array=task_id, queue=queue), force=force):
            say(f"Job <{task_id}>: No matching job found")
            return False
    except SlotwiseError as error:
        if error.code not in _REFUSALS:
            raise
        say(f"Job <{task_id}>: {_REFUSALS[error.code]}")
        return False
    print(f"Job <{task_id}> is being terminated")
    return True
