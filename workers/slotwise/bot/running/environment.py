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


def task_environment(attempt: ClaimedAttempt, facts: AttemptFacts) -> dict[str, str]:
    """What goes on top of the inherited environment. Later entries win."""
    placement, templates = attempt.placement, attempt.task.env_templates
    slots = facts.slots
    return {
        "SLOTWISE_TOKEN": command_token(parse_task_id(attempt.task_id), attempt.token),
        "OMP_NUM_THREADS": str(attempt.reserved("slots") or 1),
        **launcher_variables(attempt),
        **{name: value for name, value in attempt.task.env.items() if name not in templates},
        **{name: facts.variable(one) for name, one in templates.items() if not one.as_file},
        **placement.annotations,
        "SLOTWISE_TASK_ID": attempt.task_id,
        "SLOTWISE_ATTEMPT": str(attempt.number),
        "SLOTWISE_ARRAY_INDEX": facts.index,
        "SLOTWISE_SLOTS": str(sum(slots.values())),
        "SLOTWISE_RANK": str(placement.rank),
        "SLOTWISE_HOSTS": ",".join(slots),
        "SLOTWISE_HOST_SLOTS": ",".join(map(str, slots.values())),
        **gpu_variables(placement),
    }


def task_files(attempt: ClaimedAttempt, facts: AttemptFacts) -> tuple[TemporaryFile, ...]:
    """The task's script, and its variables that are files. A dot keeps each from `rm $TMPDIR/*`."""
    task = attempt.task
    files: list[TemporaryFile] = [
        (f".slotwise-variable-{number}", facts.variable(template) + "\n", 0o600, (name,))
        for number, (name, template) in enumerate(task.env_templates.items())
        if template.as_file
    ]
    if task.script:
        files.append((".slotwise-script", task.script, 0o700, (SCRIPT_VARIABLE,)))
    return tuple(files)
