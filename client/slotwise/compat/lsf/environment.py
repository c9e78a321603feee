"""A job's variables: LSF's own, and those of the submitter that `-env` chooses."""

import os
import re

from slotwise.client.environment import is_utf8, portable_variables
from slotwise.common.errors import InputError, quoted
from slotwise.terminal.output import say
from slotwise.v1.task_pb2 import Task, Template

# Inside a job, these describe that job.
_NOT_PASSED_PREFIXES = ("LSB_JOB", "LSB_DJOB_", "LSB_HOSTS", "LSB_MCPU_", "LSB_QUEUE")

_ITEM = re.compile(r"""\s*(~?)\s*([^\s,~='"]+)\s*(?:=\s*(?:'([^']*)'\s*|([^,]*)))?(?:,|$)""")
_REFERENCE = re.compile(r"\$(\w+)|\$\{(\w+)\}")

_SET_ONLY_BY_LSF = frozenset(
    {
        *("LSB_DJOB_HOSTFILE", "LSB_DJOB_RANKFILE", "LSB_AFFINITY_HOSTFILE", "LSB_JOBFILENAME"),
        *("LSB_JOBINDEX_END", "LSB_JOBINDEX_STEP", "LSB_BATCH_JID", "LSB_PROJECT_NAME"),
        *("LSB_OUTPUTFILE", "LSB_ERRORFILE", "LSB_SUB_HOST", "LS_EXECCWD", "LS_JOBPID"),
    }
)


def add_lsf_variables(task: Task) -> None:
    """Adds the templates from which the bot sets LSF's variables for each attempt."""
    for name, text, repeat in (
        ("LSB_JOBID", "%{number}", Template.ONCE),
        ("LSB_JOBINDEX", "%{index}", Template.ONCE),
        ("LSB_JOBNAME", "%{name}[%{index}]" if task.array else "%{name}", Template.ONCE),
        ("LSB_QUEUE", "%{queue}", Template.ONCE),
        ("LSB_DJOB_NUMPROC", "%{slots}", Template.ONCE),
        ("LSB_MAX_NUM_PROCESSORS", "%{slots}", Template.ONCE),
        ("LSB_MCPU_HOSTS", "%{host} %{host_slots}", Template.EACH_HOST),
        ("LSB_HOSTS", "%{host}", Template.EACH_SLOT),
        ("LS_SUBCWD", "%{submit_dir}", Template.ONCE),
    ):
        separator = "" if repeat == Template.ONCE else " "
        task.env_templates[name].CopyFrom(Template(text=text, repeat=repeat, separator=separator))


def point_out_unset_variables(script: str) -> None:
    """Warns of LSF's variables that the script reads and we lack, as a shell would not."""
    code = "\n".join(line for line in script.split("\n") if not line.lstrip().startswith("#"))
    for name in sorted(_SET_ONLY_BY_LSF.intersection(re.findall(r"\$\{?(\w+)", code))):
        say(f"The job reads ${name}, which Slotwise does not set.")


def job_environment(setting: str, token: str) -> dict[str, str]:
    """The variables chosen by `none`, `all`, `all, ~HIDDEN, A=1` or `A, B='x, y'`."""
    if setting.lower() == "none":
        return {}
    env: dict[str, str] = {}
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
    env = {}
    for name, value in portable_variables(token).items():
        if not is_utf8(name + value):
            say(f"The variable {name} is not UTF-8, so the job will not have it.")
        elif not name.startswith(_NOT_PASSED_PREFIXES):
            env[name] = value
    return env
