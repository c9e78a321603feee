"""LSF's exit reasons, and the job report that ends the `-o` file."""

import shlex

from slotwise.client import Task
from slotwise.compat.lsf.configuration import CLUSTER
from slotwise.v1.task_pb2 import Attempt

_RUNLIMIT = "TERM_RUNLIMIT: job killed after reaching LSF run time limit"
_MEMLIMIT = "TERM_MEMLIMIT: job killed after reaching LSF memory usage limit"
_CPULIMIT = "TERM_CPULIMIT: job killed after reaching LSF CPU usage limit"
_OWNER = "TERM_OWNER: job killed by owner"
_PREEMPT = "TERM_PREEMPT: job killed after preemption"
_REASONS_BY_STATE = {
    Task.TIMED_OUT: _RUNLIMIT,
    Task.CANCELLED: _OWNER,
    Task.EXPIRED: "TERM_DEADLINE: job killed after deadline expires",
    Task.BOT_DIED: "TERM_ZOMBIE: job exited while LSF is not available",
    Task.SKIPPED: "TERM_ORPHAN_SYSTEM: orphaned job terminated automatically by LSF",
}

# Tools look for these words, and take the outcome from two lines above the summary's heading.
_REPORT = f"""state=Exited outcome="Exited with exit code $SLOTWISE_EXIT_CODE." reason=
case $SLOTWISE_ENDING/$SLOTWISE_EXIT_CODE in
exited/0) state=Done outcome='Successfully completed.';;
'out of time'/*) reason='{_RUNLIMIT}';;
'out of memory'/*) reason='{_MEMLIMIT}';;
'out of CPU time'/*) reason='{_CPULIMIT}';;
stopped/*) reason='{_OWNER}';;
evicted/*) reason='{_PREEMPT}';;
esac
printf '%s\\n' '' {"-" * 60} 'Sender: LSF System <{CLUSTER}>' \\
"Subject: Job $LSB_BATCH_JID: <$LSB_JOBNAME> in cluster <{CLUSTER}> $state" '' \\
"Job <$LSB_JOBNAME> was submitted from host <$LSB_SUB_HOST> in cluster <{CLUSTER}>" \\
"Job was executed on host(s) <$SLOTWISE_HOSTS>, in queue <$LSB_QUEUE>" \\
"<$PWD> was used as the working directory." "Terminated at $(LC_ALL=C command -p date +%c)" '' \\
${{reason:+"$reason."}} "$outcome" '' 'Resource usage summary:' '' \\
"    CPU time :                                   $SLOTWISE_CPU_SECONDS sec." \\
"    Max Memory :                                 $SLOTWISE_PEAK_MEMORY_MIB MB" \\
"    Run time :                                   $SLOTWISE_RUN_SECONDS sec." '' \\
'The output (if any) is above this job summary.' ''
"""


def epilogue(post_exec: str, *, with_report: bool) -> str:
    """The task's epilogue: the command of `-Ep`, and then the report."""
    run = f"LSB_JOBEXIT_STAT=$((SLOTWISE_EXIT_CODE * 256)) /bin/sh -c {shlex.quote(post_exec)}\n"
    return (run if post_exec else "") + (_REPORT if with_report else "")


def exit_reason(task: Task) -> str:
    """Why the job was ended. As in LSF, a job that exited by itself has none."""
    if task.state != Task.FAILED or not task.attempts:
        return _REASONS_BY_STATE.get(task.state, "")
    attempt = task.attempts[-1]
    if attempt.state == Attempt.EVICTED:
        return _PREEMPT
    if attempt.killed_by_mem_limit:
        return _MEMLIMIT
    return _CPULIMIT if attempt.killed_by_cpu_limit else ""
