"""A command's environment, as far as the bot decides it. `keeper/world.py` puts it together."""

import os
import sys
from fnmatch import fnmatchcase

from slotwise.bot.attempt import ClaimedAttempt
from slotwise.bot.keeper.wire import TemporaryFile
from slotwise.bot.running.gpu_variables import gpu_variables
from slotwise.bot.running.launchers import launcher_variables
from slotwise.bot.running.templates import AttemptFacts
from slotwise.bot.settings import BotSettings
from slotwise.common.command_tokens import command_token
from slotwise.common.ids import parse_task_id
from slotwise.common.scripts import SCRIPT_VARIABLE
from slotwise.common.variables import CHOOSING
from slotwise.v1.task_pb2 import Task

_CREDENTIALS = frozenset({"PGPASSWORD", "PGPASSFILE", "CREDENTIALS_DIRECTORY"})
_USUAL_PATH = "/usr/local/bin:/usr/bin:/bin"
# Globs for the variables that describe a host, and hold no secret. docs/bots.md lists them.
_FOR_EVERYONE = (
    *CHOOSING,
    *("HOME", "USER", "LOGNAME", "SHELL", "SLOTWISE_HOME", "MODULEPATH", "MODULESHOME"),
    *("*_LICENSE_FILE", "*_LICENSE_SERVER", "RLM_LICENSE", "LSHOST", "LSFORCEHOST"),
    *("CUDA_HOME", "CUDA_PATH", "CUDA_DEVICE_ORDER", "CUDA_MPS_*", "NCCL_*", "ROCM_PATH"),
    *("NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "CONTAINERS_REGISTRIES_CONF"),
)


def keeper_environment(token: str) -> dict[str, str]:
    """The bot's own variables, less credentials and the settings that describe the bot."""
    return {
        name: value
        for name, value in os.environ.items()
        if (name == "SLOTWISE_HOME" or not name.startswith("SLOTWISE_"))
        and name not in _CREDENTIALS
        and token not in value
    }


def inherited_environment(settings: BotSettings, *, trusted: bool) -> dict[str, str]:
    """What commands start from. Any variable may hold a secret, so only the trusted get all."""
    globs = (*(("*",) if trusted else _FOR_EVERYONE), *settings.pass_env)
    own = keeper_environment(settings.token)
    return {
        "PATH": f"{_USUAL_PATH}:{os.path.dirname(sys.executable)}",
        **{name: value for name, value in own.items() if _is_passed(name, globs)},
        "SLOTWISE_SERVER": settings.server,
        "SLOTWISE_POOL": settings.pool,
    }


def _is_passed(name: str, globs: tuple[str, ...]) -> bool:
    """The last glob that matches decides."""
    for glob in reversed(globs):
        if fnmatchcase(name, glob.removeprefix("!")):
            return not glob.startswith("!")
    return False


class CommandVariables:
    """What goes on top of the inherited environment, for one task with one placement."""

    def __init__(self, attempt: ClaimedAttempt, bot_name: str) -> None:
        placement, templates = attempt.placement, attempt.task.env_templates
        slots = AttemptFacts(attempt, bot_name).slots
        self._of_task = {
            "OMP_NUM_THREADS": str(attempt.reserved("slots") or 1),
            **launcher_variables(attempt),
            **{name: value for name, value in attempt.task.env.items() if name not in templates},
        }
        self._of_placement = {
            **placement.annotations,
            "SLOTWISE_SLOTS": str(sum(slots.values())),
            "SLOTWISE_RANK": str(placement.rank),
            "SLOTWISE_HOSTS": ",".join(slots),
            "SLOTWISE_HOST_SLOTS": ",".join(map(str, slots.values())),
            **gpu_variables(placement),
        }

    def of(self, attempt: ClaimedAttempt, templated: dict[str, str]) -> dict[str, str]:
        """Returns one attempt's variables. Later entries win."""
        return {
            "SLOTWISE_TOKEN": command_token(parse_task_id(attempt.task_id), attempt.token),
            **self._of_task,
            **templated,
            **self._of_placement,
            "SLOTWISE_TASK_ID": attempt.task_id,
            "SLOTWISE_ATTEMPT": str(attempt.number),
            "SLOTWISE_ARRAY_INDEX": attempt.task_id.partition("[")[2].removesuffix("]"),
        }


def script_files(task: Task) -> tuple[TemporaryFile, ...]:
    """The task's script, if it has one. The dot keeps it from `rm $TMPDIR/*`."""
    return ((".slotwise-script", task.script, 0o700, (SCRIPT_VARIABLE,)),) if task.script else ()


def variable_files(task: Task, facts: AttemptFacts) -> tuple[TemporaryFile, ...]:
    """The task's variables that are files."""
    return tuple(
        (f".slotwise-variable-{number}", facts.variable(template) + "\n", 0o600, (name,))
        for number, (name, template) in enumerate(task.env_templates.items())
        if template.as_file
    )
