"""A job's variables: Slurm's own, and those of the submitter that `--export` chooses."""

import os
import re

from slotwise.client.environment import portable_variables
from slotwise.common.arrays import parse_array
from slotwise.compat.options import Options, last, last_given
from slotwise.compat.slurm.hostlists import compress_counts
from slotwise.compat.slurm.ids import ELEMENT_NUMBER_TEMPLATE
from slotwise.compat.slurm.resources import MEMORY_OPTIONS, Needs, read_size
from slotwise.compat.submitting import storable_variables
from slotwise.v1.task_pb2 import Task, Template

STEPS_FILE = "SLURM_STEPS_FILE"
"""It names a private file on each of a job's hosts, beside which `srun` keeps its records."""

_OF_ONE_JOB = re.compile(
    r"SLURMD_|SLURM_(JOB|ARRAY_|STEP|SUBMIT_|N(NODES|ODE|PROCS|TASKS)|TASK|CPUS_|GPUS|MEM_PER_"
    r"|PROCID|LOCALID|GTIDS|RESTART_|OPEN_MODE|EXPORT_ENV|DISTRIBUTION|OVERCOMMIT)"
)
_REPEATED_OPTIONS = """--ntasks-per-node --ntasks-per-gpu --cpus-per-task --cpus-per-gpu --gpus
    --gpus-per-node --gpus-per-task --distribution"""
_MEMORY_VARIABLES = ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU")
_EXPORT_ITEM = re.compile(r"""(?:'[^']*'|"[^"]*"|[^,])+""")


def describes_a_job(name: str) -> bool:
    return _OF_ONE_JOB.match(name) is not None


def exports_all(setting: str) -> bool:
    return "ALL" in (_EXPORT_ITEM.findall(setting.upper()) or ["ALL"])


def exported_variables(setting: str, token: str, remarks: list[str]) -> dict[str, str]:
    """The variables chosen by `ALL`, `NONE`, `ALL,A=1` or `A,B=2`."""
    items = _EXPORT_ITEM.findall(setting) or ["ALL"]
    takes_all = exports_all(setting)
    env = {
        name: value
        for name, value in portable_variables(token).items()
        if (takes_all or name.startswith("SLURM_")) and not describes_a_job(name)
    }
    for name, equals, value in (item.partition("=") for item in items):
        if equals:
            env[name] = value
        elif name in os.environ:
            env[name] = os.environ[name]
    return storable_variables(env, remarks)


def add_job_variables(task: Task, options: Options, needs: Needs) -> None:
    """Adds Slurm's variables. Those that depend on the attempt are templates."""
    task.env.update(_known_variables(task, options, needs))
    number = ELEMENT_NUMBER_TEMPLATE if task.array else "%{number}"
    texts = {
        **dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), number),
        **dict.fromkeys(("SLURM_JOB_NUM_NODES", "SLURM_NNODES"), "%{host_count}"),
        "SLURM_JOB_PARTITION": "%{queue}",
        "SLURM_JOB_USER": "%{user}",
        "SLURM_CPUS_ON_NODE": "%{host_slots}",
        "SLURM_RESTART_COUNT": "%{restarts}",
        "SLURM_NODEID": "%{rank}",
        "SLURMD_NODENAME": "%{host}",
    }
    if task.array:
        texts |= {"SLURM_ARRAY_JOB_ID": "%{number}", "SLURM_ARRAY_TASK_ID": "%{index}"}
    for_each_host = {
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST"), "%{host}"),
        "SLURM_JOB_CPUS_PER_NODE": "%{host_slots}",
        "SLURM_TASKS_PER_NODE": f"%{{host_slots/{needs.shape.cpus_per_task}}}",
    }
    templates = {name: Template(text=text) for name, text in texts.items()} | {
        name: Template(text=text, repeat=Template.EACH_HOST, separator=",")
        for name, text in for_each_host.items()
        if name not in task.env
    }
    for name, template in (templates | {STEPS_FILE: Template(as_file=True)}).items():
        task.env_templates[name].CopyFrom(template)


def _known_variables(task: Task, options: Options, needs: Needs) -> dict[str, str]:
    shape = needs.shape
    is_counted = last_given(options, "--ntasks", "--ntasks-per-node", "--ntasks-per-gpu")
    tasks = last(options, "--ntasks") or (str(shape.tasks) if is_counted else "")
    found = {
        "SLURM_JOB_NAME": task.name,
        "SLURM_JOB_ACCOUNT": task.project,
        "SLURM_JOB_QOS": last(options, "--qos"),
        "SLURM_JOB_DEPENDENCY": last(options, "--dependency"),
        "SLURM_CLUSTER_NAME": task.pool,
        "SLURM_SUBMIT_DIR": task.submit_dir,
        "SLURM_SUBMIT_HOST": os.uname().nodename,
        "SLURM_OPEN_MODE": last(options, "--open-mode")[:1].lower(),
        "SLURM_EXPORT_ENV": last(options, "--export"),
        "SLURM_OVERCOMMIT": "1" * ("--overcommit" in options),
        "SLURM_GPUS_ON_NODE": str(needs.gpus_per_node or "") if shape.tiles else "",
        "SLURM_TASKS_PER_NODE": compress_counts(shape.tasks_by_node),
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), tasks),
        **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS"), "0"),
    }
    if not (needs.takes_whole_node or shape.spare_tasks):
        cpus = [count * shape.cpus_per_task for count in shape.tasks_by_node]
        found["SLURM_JOB_CPUS_PER_NODE"] = compress_counts(cpus)
    for name in _REPEATED_OPTIONS.split():
        found["SLURM" + name[1:].upper().replace("-", "_")] = last(options, name)
    if memory := last_given(options, *MEMORY_OPTIONS):
        found[_MEMORY_VARIABLES[MEMORY_OPTIONS.index(memory)]] = str(read_size(options, memory))
    if task.array:
        array = parse_array(task.array)
        found |= {
            "SLURM_ARRAY_TASK_COUNT": str(array.size),
            "SLURM_ARRAY_TASK_MIN": str(min(part[0] for part in array.ranges)),
            "SLURM_ARRAY_TASK_MAX": str(max(part[-1] for part in array.ranges)),
            "SLURM_ARRAY_TASK_STEP": str(1 if array.ranges[1:] else array.ranges[0].step),
        }
    return {name: value for name, value in found.items() if value}
