"""A command's environment."""

import os

from slotwise.bot.attempt import ClaimedAttempt
from slotwise.bot.running.templates import AttemptFacts

# The bot's other settings are credentials, or describe the bot and not the task.
_PASSED_ON = frozenset({"SLOTWISE_SERVER", "SLOTWISE_POOL", "SLOTWISE_TLS_CA", "SLOTWISE_HOME"})
_CREDENTIALS = frozenset({"PGPASSWORD", "PGPASSFILE", "CREDENTIALS_DIRECTORY"})


def inherited_environment(token: str) -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if (name in _PASSED_ON or not name.startswith("SLOTWISE_"))
        and name not in _CREDENTIALS
        and token not in value
    }


def task_environment(
    attempt: ClaimedAttempt, facts: AttemptFacts, visible_gpus: list[str] | None
) -> dict[str, str]:
    """What goes on top of the inherited environment. The bot's own variables have the last word."""
    placement = attempt.placement
    hosts, slots = placement.allocation.hosts, facts.slots
    gpus = hosts[placement.rank].devices.get("gpu") if hosts else None
    return {
        **attempt.task.env,
        **{name: facts.variable(one) for name, one in attempt.task.env_templates.items()},
        **placement.annotations,
        "SLOTWISE_TASK_ID": attempt.task_id,
        "SLOTWISE_ATTEMPT": str(attempt.number),
        "SLOTWISE_ARRAY_INDEX": facts.index,
        "SLOTWISE_SLOTS": str(sum(slots.values())),
        "SLOTWISE_RANK": str(placement.rank),
        "SLOTWISE_HOSTS": ",".join(slots),
        "SLOTWISE_HOST_SLOTS": ",".join(map(str, slots.values())),
        "CUDA_VISIBLE_DEVICES": ",".join(
            visible_gpus[number] if visible_gpus else str(number)
            for number in (gpus.numbers if gpus else ())
        ),
    }
