"""Jobs that only hold their hosts, for `salloc` and for an `srun` outside a job.

Such a job's command waits to read its exit code from a relay. So it ends if its client dies.
"""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from slotwise.client import Client, Task, TaskSpec, has_ended
from slotwise.client.submitting import new_request_id
from slotwise.common.errors import InputError
from slotwise.compat.options import Options, Syntax, last, overridden
from slotwise.compat.slurm.submission import describe_job, store_job
from slotwise.compat.slurm.syntax import SALLOC, options_from_variables
from slotwise.compat.slurm.variables import STEPS_FILE, describes_a_job
from slotwise.terminal.attached import cancelled_if_interrupted
from slotwise.terminal.connect import connect
from slotwise.terminal.describe import outcome
from slotwise.terminal.output import say

_HOLD = ["/bin/sh", "-c", 'read code; exit "${code:-1}"']
_SIGNALLED = 128


def run_in_new_job(
    client: Client,
    syntax: Syntax,
    options: Options,
    name: str,
    work: Callable[[Task, dict[str, str]], int],
) -> int:
    """Calls `work` with the running job and its variables, and ends the job with that exit code."""
    remarks = syntax.ignored(options)
    task = describe_job(client, TaskSpec(_HOLD, name=name, interactive=True), options, remarks)
    request_id = new_request_id()
    store = cache(lambda: [store_job(client, task, request_id, remarks)])
    with cancelled_if_interrupted(client, store) as (job,):
        syntax.remark(remarks)
        relay = client.attach(job.id)
    if not relay:
        raise InputError(f"Unable to allocate resources: {outcome(client.get(job.id))}")
    with relay:
        code = work(client.get(job.id), _job_variables(client, job))
        if is_running := not has_ended(client.get(job.id)):
            relay.write(b"%d\n" % code)
            relay.end_input()
        ended = client.wait(job.id)
    if not is_running or ended.state not in (Task.SUCCEEDED, Task.FAILED):
        say(f"{syntax.program}: {outcome(ended)}")
    return code


def _job_variables(client: Client, job: Task) -> dict[str, str]:
    with client.exec(job.id, ["/usr/bin/env", "-0"]) as relay:
        settings = os.fsdecode(relay.communicate()[0]).split("\0")
    pairs = (setting.partition("=") for setting in settings if setting.startswith("SLURM_"))
    of_a_batch_script = (STEPS_FILE, "SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS", "SLURM_NODEID")
    return {name: value for name, _, value in pairs if name not in of_a_batch_script}


def salloc(words: Sequence[str]) -> int:
    """Hold hosts while a command, or your shell, runs here. `srun` starts steps on them."""
    typed, command = SALLOC.parse(words)
    options = overridden(options_from_variables(SALLOC, "SALLOC_"), typed)

    def tell(news: str) -> None:
        if "--quiet" not in options:
            say(f"salloc: {news}")

    def work(job: Task, variables: dict[str, str]) -> int:
        tell(f"Granted job allocation {job.id}")
        own = {name: value for name, value in os.environ.items() if not describes_a_job(name)}
        with tempfile.TemporaryDirectory(prefix="salloc-") as folder:
            steps = Path(folder, "steps")
            steps.write_text("\n")
            shell = [os.environ.get("SHELL", "/bin/sh")]
            env = own | variables | {STEPS_FILE: str(steps)}
            code = _run_here(command or shell, env, last(options, "--chdir"))
        tell(f"Relinquishing job allocation {job.id}")
        return code

    with connect(start_local_farm=True) as client:
        return run_in_new_job(client, SALLOC, options, "interactive", work)


def _run_here(command: list[str], env: dict[str, str], folder: str) -> int:
    with subprocess.Popen(command, env=env, cwd=folder or None) as process:
        # Ctrl-C is for the command, which shares this terminal.
        previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
        code = process.wait()
        signal.signal(signal.SIGINT, previous)
    return code if code >= 0 else _SIGNALLED - code
