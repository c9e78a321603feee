"""The lines of shell that start a step's task on its node, and that signal it there.

Each task notes its step and its process id in a file of the attempt. It leads a process group.
"""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from slotwise.client import Client, SlotwiseError
from slotwise.compat.slurm.submission import shell_for
from slotwise.compat.slurm.variables import STEPS_FILE

_RECORD = f'"${{{STEPS_FILE}:-$TMPDIR/.slurm-steps}}.pids"'
# A process id may have been reused, but hardly by another child of the same keeper.
_SIGNAL = f"""[ ! -e {_RECORD} ] || while read -r step pid; do
    case $step in $2) grep -qs "^PPid:.$PPID\\$" "/proc/$pid/status" && kill -"$1" "-$pid"; esac
done < {_RECORD}"""


def task_command(
    command: Sequence[str], env: Mapping[str, str], folder: str, gpus: Sequence[int]
) -> list[str]:
    """`gpus` are positions among the job's GPUs on that node. With none, the task sees them all."""
    lines = [
        f'echo "$SLURM_STEP_ID $$" >> {_RECORD}',
        "export SLURM_TASK_PID=$$",
        f"cd {shlex.quote(folder)} 2>/dev/null",
    ]
    if gpus:
        fields = ",".join(str(position + 1) for position in gpus)
        lines.append(f'CUDA_VISIBLE_DEVICES=$(echo "$CUDA_VISIBLE_DEVICES" | cut -d, -f{fields})')
    return [shell_for(env), "-c", "; ".join([*lines, 'exec "$@"']), "srun", *command]


def signal_steps(
    client: Client, task_id: str, ranks: Iterable[int], name: str, step: str = "*"
) -> None:
    for rank in ranks:
        command = ["/bin/sh", "-c", _SIGNAL, "sh", name, step]
        with client.exec(task_id, command, rank=rank) as relay:
            relay.communicate()


def try_to_signal_step(
    client: Client, task_id: str, ranks: Iterable[int], name: str, step: int
) -> None:
    """A job that is ending takes no further process, and its tasks get its own signals."""
    with suppress(SlotwiseError):
        signal_steps(client, task_id, ranks, name, str(step))
