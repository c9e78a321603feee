"""srun: a step inside a job, or else a new job with one step."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cache

from slotwise.client import Client, Task
from slotwise.client.tasks import is_array
from slotwise.common.errors import InputError, naming
from slotwise.compat.options import Options, last, last_given, overridden
from slotwise.compat.slurm.allocation import run_in_new_job
from slotwise.compat.slurm.ids import job_number, require_tasks
from slotwise.compat.slurm.resources import MEMORY_OPTIONS
from slotwise.compat.slurm.steps.layout import Node, lay_out, read_request, usable_nodes
from slotwise.compat.slurm.steps.ledger import Ledger
from slotwise.compat.slurm.steps.mpi import refuse_mpi_program
from slotwise.compat.slurm.steps.running import Step
from slotwise.compat.slurm.syntax import SRUN, count, options_from_variables
from slotwise.compat.slurm.times import parse_limit
from slotwise.compat.slurm.variables import STEPS_FILE, exported_variables
from slotwise.terminal.connect import connect
from slotwise.terminal.output import say

# With no ledger to count in, this keeps clear of the steps that the job numbers itself.
_FIRST_OUTSIDE_STEP = 1_000_000


def srun(words: Sequence[str]) -> int:
    """Inside a job, run tasks on its nodes, each with its own rank. Outside, submit and attach."""
    options, command = SRUN.parse(words)
    if not command:
        raise InputError("No command given to execute.")
    if last(options, "--mpi") not in ("", "none"):
        raise InputError("srun does not support --mpi; start an MPI program with mpiexec")
    with naming("--time"):
        parse_limit(last(options, "--time") or "0")
    count(options, "--wait", least=0)
    own_job = os.environ.get("SLURM_JOB_ID", "")
    job_id = last(options, "--jobid") or own_job
    with connect(start_local_farm=not job_id) as client:
        if not job_id:
            return _run_as_job(client, options, command)
        job, *_ = require_tasks(client, job_id)
        if job.state != Task.RUNNING or is_array(job):
            raise InputError(f"Unable to create step for job {job_id}: it is not running")
        remarks = SRUN.ignored(options)
        if memory := last_given(options, *MEMORY_OPTIONS):
            remarks.append(f"{memory} is not checked for a step, which shares the job's limit")
        SRUN.remark([] if "--quiet" in options else remarks)
        is_own = job_number(job.id) == own_job
        return _run_step(client, job, options, command, os.environ if is_own else {})


def _run_as_job(client: Client, typed: Options, command: list[str]) -> int:
    options = overridden(options_from_variables(SRUN, "SLURM_"), typed)
    # The job has been placed by these, and its limit is the step's.
    of_the_job = ("--time", "--nodes", "--nodelist", "--exclude")
    of_step = {name: values for name, values in options.items() if name not in of_the_job}

    def work(job: Task, variables: dict[str, str]) -> int:
        return _run_step(client, job, of_step, command, variables, number=0)

    return run_in_new_job(client, SRUN, options, os.path.basename(command[0]), work)


def _run_step(
    client: Client,
    job: Task,
    options: Options,
    command: list[str],
    job_env: Mapping[str, str],
    number: int | None = None,
) -> int:
    nodes = usable_nodes(options, _nodes(job))
    request = read_request(options, job_env, nodes)
    if job.exclusive and not lay_out(request, nodes):
        # It has all of each host, however few slots it reserved.
        request = request._replace(overcommits=True)
    if not (shares := lay_out(request, nodes)):
        raise InputError(
            f"Unable to create step for job {job_number(job.id)}: "
            "More processors requested than permitted"
        )
    options = {"--open-mode": [job_env.get("SLURM_OPEN_MODE", "")]} | options
    export = last(options, "--export") or job_env.get("SLURM_EXPORT_ENV", "")
    env = exported_variables(export, client.connection.token, [])
    if request.tasks > 1 and "--mpi" not in options:
        refuse_mpi_program(command[0], last(options, "--chdir"), env)
    with ExitStack() as held:
        if os.path.exists(path := job_env.get(STEPS_FILE, "")):
            ledger = held.enter_context(closing(Ledger(path)))
            # A step that a step starts would wait for ever for its parent's CPUs.
            if "--overlap" not in options and "SLURM_STEP_ID" not in job_env:
                news = (
                    f"srun: Job {job_number(job.id)} step creation temporarily disabled, retrying"
                )
                shares = ledger.take(request, nodes, cache(lambda: say(news)))
            number = ledger.next_step()
        elif number is None:
            number = _FIRST_OUTSIDE_STEP + os.getpid()
        return Step(client, job, number, options, request, shares).run(command, env)


def _nodes(job: Task) -> list[Node]:
    return [
        Node(rank, one.host, range(one.resources["slots"]), range(len(one.devices["gpu"].numbers)))
        for rank, one in enumerate(job.attempts[-1].allocation.hosts)
    ]
