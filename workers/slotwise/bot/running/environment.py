"""A command's environment."""

import os

from slotwise.bot.attempt import ClaimedAttempt

# The bot's other settings are credentials, or describe the bot and not the task.
_PASSED_ON = frozenset({"SLOTWISE_SERVER", "SLOTWISE_POOL", "SLOTWISE_TLS_CA", "SLOTWISE_HOME"})
_CREDENTIALS = frozenset({"PGPASSWORD", "PGPASSFILE", "CREDENTIALS_DIRECTORY"})
# Linux refuses to start a program that has a variable of 128 KiB.
_MAX_LSB_HOSTS_BYTES = 100_000


def inherited_environment(token: str) -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if (name in _PASSED_ON or not name.startswith("SLOTWISE_"))
        and name not in _CREDENTIALS
        and token not in value
    }


def split_task_id(task_id: str) -> tuple[str, str]:
    """The number, and the array index or nothing."""
    number, _, index = task_id.removesuffix("]").partition("[")
    return number, index


def with_ids(path: str, task_id: str) -> str:
    number, index = split_task_id(task_id)
    return path.replace("%J", number).replace("%I", index or "0")


def named_directory(attempt: ClaimedAttempt) -> str:
    """The task's `cwd`. If this differs from what the task says, the keeper makes the directory."""
    task = attempt.task
    return with_ids(task.cwd, attempt.task_id) if task.lsf_environment else task.cwd


def task_environment(
    attempt: ClaimedAttempt, bot_name: str, visible_gpus: list[str] | None
) -> dict[str, str]:
    """What goes on top of the inherited environment. The bot's own variables have the last word."""
    placement = attempt.placement
    hosts = placement.allocation.hosts
    slots = {host.host: host.resources.get("slots", 0) for host in hosts} or {bot_name: 1}
    gpus = hosts[placement.rank].devices.get("gpu") if hosts else None
    env = {
        **attempt.task.env,
        **placement.annotations,
        "SLOTWISE_TASK_ID": attempt.task_id,
        "SLOTWISE_ATTEMPT": str(attempt.number),
        "SLOTWISE_ARRAY_INDEX": split_task_id(attempt.task_id)[1],
        "SLOTWISE_SLOTS": str(sum(slots.values())),
        "SLOTWISE_RANK": str(placement.rank),
        "SLOTWISE_HOSTS": ",".join(slots),
        "SLOTWISE_HOST_SLOTS": ",".join(map(str, slots.values())),
        "CUDA_VISIBLE_DEVICES": ",".join(
            visible_gpus[number] if visible_gpus else str(number)
            for number in (gpus.numbers if gpus else ())
        ),
    }
    return env | _lsf_environment(attempt, slots) if attempt.task.lsf_environment else env


def _lsf_environment(attempt: ClaimedAttempt, slots: dict[str, int]) -> dict[str, str]:
    number, index = split_task_id(attempt.task_id)
    name = attempt.task.name or attempt.task.command[-1][:200]
    fits = sum((len(host) + 1) * count for host, count in slots.items()) <= _MAX_LSB_HOSTS_BYTES
    each_slot = [host for host, count in slots.items() for _ in range(count)] if fits else []
    return {
        "LSB_JOBID": number,
        "LSB_JOBINDEX": index or "0",
        "LSB_JOBNAME": f"{name}[{index}]" if index else name,
        "LSB_QUEUE": attempt.task.queue,
        "LSB_DJOB_NUMPROC": str(sum(slots.values())),
        "LSB_MCPU_HOSTS": " ".join(f"{host} {count}" for host, count in slots.items()),
        "LSB_HOSTS": " ".join(each_slot),
        "LSB_MAX_NUM_PROCESSORS": str(sum(slots.values())),
        "LS_SUBCWD": attempt.task.submit_dir,
    }
