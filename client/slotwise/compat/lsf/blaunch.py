"""blaunch: further processes on the hosts of the job that it is called in."""

import os
import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from slotwise.common.errors import InputError, quoted
from slotwise.compat.lsf import LSF
from slotwise.compat.lsf.environment import job_environment
from slotwise.compat.options import Options, Syntax, last
from slotwise.compat.scripts import read_script, shell_line
from slotwise.terminal.connect import connect
from slotwise.terminal.interactive import run_inside

SYNTAX = Syntax(
    "blaunch",
    flags=("-n", "-no-shell"),
    valued=("-z", "-u"),
    refused={"-use-login-shell": "", "-no-wait": "run it in the background"},
)


def blaunch(words: Sequence[str]) -> int:
    """Inside a job, run a command once for each slot, or on the hosts named.

    Name one host before the command, several after -z, or a file of them after -u.
    """
    options, command = SYNTAX.parse(words)
    if not (task_id := os.environ.get("SLOTWISE_TASK_ID")):
        raise InputError("blaunch works only inside a job")
    hosts = os.environ["SLOTWISE_HOSTS"].split(",")
    if command[1:] and command[0] in hosts and not options.keys() & {"-z", "-u"}:
        options["-z"] = [command.pop(0)]
    if not command:
        raise InputError("blaunch needs a command")
    ranks = _ranks(options, hosts)
    line = f"exec {shlex.join(command)}" if "-no-shell" in options else shell_line(command)
    line = f"cd {shlex.quote(os.getcwd())} 2>/dev/null; {line}"
    # The threads end when the client closes, so it is the inner one.
    with ThreadPoolExecutor(len(ranks)) as threads, connect() as client:
        env = job_environment(["all"], client.connection.token, [])

        def launch(number: int, rank: int) -> int:
            code = run_inside(
                client,
                task_id,
                ["/bin/sh", "-c", line],
                rank=rank,
                env=env | {"LSF_PM_TASKID": str(number)},
                interactive=len(ranks) == 1 and "-n" not in options,
            )
            return LSF.failure_code if code is None else code

        return max(threads.map(launch, range(1, len(ranks) + 1), ranks))


def _ranks(options: Options, hosts: list[str]) -> list[int]:
    """The rank of the host of each process to start."""
    if not options.keys() & {"-z", "-u"}:
        slots = map(int, os.environ["SLOTWISE_HOST_SLOTS"].split(","))
        return [rank for rank, count in enumerate(slots) for _ in range(count)]
    named = (read_script(last(options, "-u")) if "-u" in options else last(options, "-z")).split()
    for host in named or [""]:
        if host not in hosts:
            raise InputError(f"{quoted(host)} is not one of this job's hosts")
    return [hosts.index(host) for host in named]
