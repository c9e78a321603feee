"""The stand-in for ssh that launchers such as `mpiexec` call inside a task: `HOST COMMAND...`."""

import itertools
import os
import pwd
import re
import shlex
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from slotwise.client.environment import portable_variables
from slotwise.common.errors import InputError, quoted
from slotwise.common.launchers import SCRATCH_VARIABLE
from slotwise.terminal.connect import connect
from slotwise.terminal.failures import report_failure
from slotwise.terminal.interactive import run_inside

_FAILED = 255
"""The exit code with which ssh says that the failure was its own."""

_OPEN_MPI_DAEMON = re.compile(r"\bprted\b")
# That daemon starts ranks in HOME if it lacks the launcher's directory. They get the true HOME.
_FALL_BACK_TO_HERE = 'export PRTE_MCA_odls_base_exec_agent="env HOME=$HOME" HOME="$PWD"'


def rank_of(host: str) -> int:
    """The rank of one of this task's hosts, given by its address or its bot's name."""
    for variable in ("SLOTWISE_ADDRESSES", "SLOTWISE_HOSTS"):
        if host in (hosts := os.environ.get(variable, "").split(",")):
            return hosts.index(host)
    raise InputError(f"{quoted(host)} is not one of this task's hosts")


def _shell() -> str:
    """Open MPI words its command for the account's shell, which may be one that refuses logins."""
    with suppress(KeyError):
        if (shell := pwd.getpwuid(os.getuid()).pw_shell).endswith("csh"):
            return shell
    return "/bin/sh"


def _in_this_directory(line: str) -> list[str]:
    """The command that runs `line` in the other host's counterpart of the current directory."""
    command = [_shell(), "-c", line]
    if not (scratch_dir := os.environ.get(SCRATCH_VARIABLE)):
        return command
    here, scratch = Path.cwd(), Path(scratch_dir).resolve()
    if not here.is_relative_to(scratch):
        steps = [f"cd {shlex.quote(str(here))}"]
    else:
        # The script may have made the folder, on this host alone.
        folder = shlex.quote(f"./{here.relative_to(scratch)}")
        steps = [f"mkdir -p {folder}", f"cd {folder}"]
        if _OPEN_MPI_DAEMON.search(line):
            steps.append(_FALL_BACK_TO_HERE)
    return ["/bin/sh", "-c", " && ".join([*steps, 'exec "$@"']), "sh", *command]


def main(arguments: Sequence[str]) -> int:
    words = list(itertools.dropwhile(lambda word: word.startswith("-"), arguments))
    try:
        if len(words) < 2 or "SLOTWISE_TASK_ID" not in os.environ:
            raise InputError("this takes a host and a command, inside a task")
        rank, command = rank_of(words[0]), _in_this_directory(" ".join(words[1:]))
        with connect() as client:
            code = run_inside(
                client, os.environ["SLOTWISE_TASK_ID"], command, rank=rank, env=portable_variables()
            )
    except (Exception, KeyboardInterrupt) as error:
        report_failure(error)
        code = None
    return _FAILED if code is None else code


if __name__ == "__main__":
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # These are sent to all of a task's processes, but meant for its ranks.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    sys.exit(main(sys.argv[1:]))
