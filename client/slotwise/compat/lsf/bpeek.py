"""bpeek: a job's output so far."""

import sys
from collections.abc import Sequence

from slotwise.client.tasks import is_array
from slotwise.common.errors import InputError
from slotwise.compat.jobs import find_job
from slotwise.compat.lsf import LSF
from slotwise.compat.lsf.jobs import FILTERS, expand_id, find_jobs
from slotwise.compat.options import Syntax
from slotwise.terminal.connect import connect
from slotwise.terminal.output import say

SYNTAX = Syntax("bpeek", flags=("-f",), valued=FILTERS)


def bpeek(words: Sequence[str]) -> int:
    """Show the output of a job, by default your last unfinished one. -f follows it to its end."""
    options, arguments = SYNTAX.parse_anywhere(words)
    ids = [task_id for text in arguments for task_id in expand_id(text)]
    if len(ids) > 1:
        raise InputError("bpeek takes one job")
    with connect() as client:
        job = find_job(client, ids[0]) if ids else [None, *find_jobs(client, options)][-1]
        if job and is_array(job):
            raise InputError(f"job {job.id} is an array; name an element, as in {job.id}[1]")
        if not job or not job.attempts:
            say(f"Job <{job.id}> : Not yet started." if job else "No matching job found")
            return LSF.failure_code
        shown = sys.stdout.buffer
        shown.write(b"<< output from stdout >>\n")
        if "-f" in options:
            for piece in client.stream_output(job.id):
                shown.write(piece.data)
                shown.flush()
            return 0
        stdout, stderr = client.read_output(job.id)
        shown.write(stdout + (b"\n<< output from stderr >>\n" + stderr if stderr else b""))
    return 0
