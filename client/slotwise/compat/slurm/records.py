"""What `scontrol show` prints of jobs, partitions, nodes and settings."""

import os
import re

from slotwise.common.arrays import MAX_ARRAY_SIZE
from slotwise.common.ids import DEFAULT
from slotwise.compat.slurm import SLURM
from slotwise.compat.slurm.hostlists import compress_hosts
from slotwise.compat.slurm.jobs import REMEMBERED_SECONDS, Job, size_text
from slotwise.compat.slurm.sinfo import Partition, features, generic_resources, node_state
from slotwise.compat.slurm.times import long_duration, moment_text
from slotwise.v1.pools_pb2 import Bot

Record = list[dict[str, object]]
"""The settings of each line. Tools look for each by its name."""

_NULL = "(null)"


def job_record(job: Job) -> Record:
    task = job.task
    array = {"ArrayJobId": job.array_id, "ArrayTaskId": job.index} if job.index else {}
    restarts = len(task.attempts) - bool(job.attempt.number)
    return [
        {"JobId": job.number, **array, "JobName": task.name},
        {
            "UserId": task.user,
            "Account": task.project or _NULL,
            "QOS": job.label("qos") or "normal",
        },
        {
            "JobState": job.state,
            "Reason": job.reason,
            "Dependency": job.label("dependency") or _NULL,
        },
        {"Requeue": int(not task.no_rerun), "Restarts": restarts}
        | {"BatchFlag": int(not task.interactive), "ExitCode": job.exit_text},
        {"RunTime": long_duration(job.elapsed_seconds), "TimeLimit": _limit(job.limit_seconds)},
        {"SubmitTime": moment_text(task.create_time.seconds, "Unknown")},
        {"StartTime": moment_text(job.attempt.start_time.seconds, "Unknown")}
        | {"EndTime": moment_text(job.end_seconds, "Unknown")},
        {"Partition": task.queue},
        {"NodeList": job.host_list or _NULL},
        {"BatchHost": job.attempt.bot or _NULL},
        {"NumNodes": job.nodes, "NumCPUs": job.cpus, "NumTasks": job.label("ntasks") or 1}
        | {"CPUs/Task": job.label("cpus-per-task") or 1},
        {"TRES": job.resources},
        {"MinMemoryNode": size_text(task.mem_limit_mib)},
        {"Features": job.label("constraint") or _NULL},
        {"Command": job.label("command") or _NULL},
        {"WorkDir": job.folder},
        {"Comment": job.label("comment") or _NULL},
        {"StdErr": _file(job, task.stderr_file.path)},
        {"StdOut": _file(job, task.stdout_file.path)},
    ]


def _file(job: Job, template: str) -> str:
    task = job.task
    facts = {"number": job.array_id, "index": job.index, "name": task.name, "user": task.user}
    facts |= {"host": job.attempt.bot or "%N", "percent": "%"}

    def value(match: re.Match[str]) -> str:
        return facts.get(match[1], match[0]).zfill(int(match[2] or 0))

    name = re.sub(r"%\{(\w+)(?::([0-9]{1,2}))?\}", value, template)
    return os.path.join(job.folder, name) if name else _NULL


def _limit(seconds: float | None, unset: str = "UNLIMITED") -> str:
    return long_duration(seconds) if seconds else unset


def partition_record(partition: Partition, bots: list[Bot]) -> Record:
    return [
        {"PartitionName": partition.name},
        {"Default": "YES" if partition.name == DEFAULT else "NO"},
        {"DefaultTime": _limit(partition.default_seconds, "NONE")},
        {"MaxNodes": "UNLIMITED", "MaxTime": _limit(partition.max_seconds)},
        {"Nodes": compress_hosts(bot.name for bot in bots) or _NULL},
        {"State": "UP" if partition.is_up else "DOWN"}
        | {"TotalCPUs": sum(bot.capacity["slots"] for bot in bots), "TotalNodes": len(bots)},
    ]


def node_record(bot: Bot) -> Record:
    return [
        {"NodeName": bot.name},
        {"CPUAlloc": bot.used["slots"], "CPUTot": bot.capacity["slots"]}
        | {"CPULoad": f"{bot.load['r1m']:.2f}"},
        {"AvailableFeatures": features(bot)},
        {"Gres": generic_resources(bot)},
        {"RealMemory": bot.capacity["mem"], "AllocMem": bot.used["mem"]},
        {"State": node_state(bot).upper(), "TmpDisk": bot.capacity["tmp"]},
    ]


def settings(pool: str) -> dict[str, object]:
    return {
        "ClusterName": pool,
        "JobRequeue": 1,
        "KillWait": "30 sec",
        "MaxArraySize": MAX_ARRAY_SIZE,
        "MinJobAge": f"{REMEMBERED_SECONDS} sec",
        "MpiDefault": "none",
        "SelectType": "select/cons_tres",
        "SLURM_VERSION": SLURM.version.split()[-1],
    }
