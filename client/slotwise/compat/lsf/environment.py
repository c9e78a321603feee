"""A job's variables: LSF's own, and those of the submitter that `-env` chooses."""

import os
import re
from collections.abc import Sequence

from slotwise.client.environment import portable_variables
from slotwise.common.arrays import parse_array
from slotwise.common.errors import InputError, quoted
from slotwise.compat.scripts import literal
from slotwise.compat.submitting import storable_variables
from slotwise.v1.task_pb2 import Task, Template

# Inside a job, these describe that job.
_NOT_PASSED_PREFIXES = (
    *("LSB_JOBID", "LSB_JOBINDEX", "LSB_JOBNAME", "LSB_JOBEXIT_", "LSB_DJOB_", "LSB_HOSTS"),
    *("LSB_MCPU_", "LSB_QUEUE", "LSB_OUTPUTFILE", "LSB_ERRORFILE", "LSB_INTERACTIVE", "LSF_PM_"),
)

_ITEM = re.compile(r"""\s*(~?)\s*([^\s,~='"]+)\s*(?:=\s*(?:'([^']*)'\s*|([^,]*)))?(?:,|$)""")
_REFERENCE = re.compile(r"\$(\w+)|\$\{(\w+)\}")

_SET_ONLY_BY_LSF = frozenset(
    {"LSB_AFFINITY_HOSTFILE", "LSB_JOBFILENAME", "LS_EXECCWD", "LS_JOBPID"}
)


def add_lsf_variables(task: Task, *, is_interactive: bool) -> None:
    """Adds the templates from which the bot sets LSF's variables for each attempt."""
    index = "[%{index}]" if task.array else ""
    indexes = parse_array(task.array).ranges[-1] if task.array else None
    texts = {
        "LSB_JOBID": "%{number}",
        "LSB_BATCH_JID": "%{number}" + index,
        "LSB_JOBINDEX": "%{index}",
        "LSB_JOBINDEX_END": str(indexes[-1]) if indexes else "",
        "LSB_JOBINDEX_STEP": str(indexes.step) if indexes else "",
        "LSB_JOBNAME": "%{name}" + index,
        "LSB_QUEUE": "%{queue}",
        "LSB_PROJECT_NAME": literal(task.project or "default"),
        "LSB_DJOB_NUMPROC": "%{slots}",
        "LSB_MAX_NUM_PROCESSORS": "%{slots}",
        "LSB_SUB_HOST": literal(os.uname().nodename),
        "LS_SUBCWD": "%{submit_dir}",
        "LSB_OUTPUTFILE": task.stdout_file.path,
        "LSB_ERRORFILE": task.stderr_file.path,
        "LSB_INTERACTIVE": "Y" * is_interactive,
    }
    hosts_file = Template(text="%{host}", repeat=Template.EACH_SLOT, separator="\n", as_file=True)
    templates = {name: Template(text=text) for name, text in texts.items() if text} | {
        "LSB_HOSTS": Template(text="%{host}", repeat=Template.EACH_SLOT, separator=" "),
        "LSB_MCPU_HOSTS": Template(
            text="%{host} %{host_slots}", repeat=Template.EACH_HOST, separator=" "
        ),
        "LSB_DJOB_HOSTFILE": hosts_file,
        "LSB_DJOB_RANKFILE": hosts_file,
    }
    for name, template in templates.items():
        task.env_templates[name].CopyFrom(template)


def unset_variables(script: str) -> list[str]:
    """Returns a remark on each of LSF's variables that the script reads and Slotwise lacks."""
    code = "\n".join(line for line in script.split("\n") if not line.lstrip().startswith("#"))
    names = sorted(_SET_ONLY_BY_LSF.intersection(re.findall(r"\$\{?(\w+)", code)))
    return [f"the job reads ${name}, which Slotwise does not set" for name in names]


def job_environment(settings: Sequence[str], token: str, remarks: list[str]) -> dict[str, str]:
    """The variables that the values of `-env` choose. A later one adds to those before it."""
    env: dict[str, str] = {}
    for setting in settings:
        env = _chosen(env, setting.strip() or "all", token)
    return storable_variables(env, remarks)


def _chosen(env: dict[str, str], setting: str, token: str) -> dict[str, str]:
    """The variables chosen by `none`, `all`, `all, ~HIDDEN, A=1` or `A, B='x, y'`."""
    if setting.lower() == "none":
        return {}
    position = 0
    while position < len(setting):
        item = _ITEM.match(setting, position)
        if not item or item[2] == "none" or (item[2] == "all" and position):
            raise InputError(
                f"-env: cannot read {quoted(setting[position:])}; write it like 'all, ~A, B=1'"
            )
        left_out, name, in_quotes, plain = item.groups()
        if name.lower() == "all" and not position and "=" not in item[0]:
            env = _passed_on(token)
        elif left_out:
            env.pop(name, None)
        elif in_quotes is not None or plain is not None:
            env[name] = in_quotes or _REFERENCE.sub(_value, (plain or "").strip())
        elif name in os.environ:
            env[name] = os.environ[name]
        position = item.end()
    return env


def _value(reference: re.Match[str]) -> str:
    return os.environ.get(reference[1] or reference[2], "")


def _passed_on(token: str) -> dict[str, str]:
    variables = portable_variables(token).items()
    return {name: value for name, value in variables if not name.startswith(_NOT_PASSED_PREFIXES)}
