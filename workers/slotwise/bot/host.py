"""What this machine offers."""

import math
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import psutil
import structlog

from slotwise.bot.cgroups import own_limits
from slotwise.bot.container_runtimes import find_runtimes
from slotwise.bot.settings import BotSettings
from slotwise.common.dimensions import LABEL_PREFIX
from slotwise.common.errors import InputError
from slotwise.common.images import RUNTIME_KEY
from slotwise.remoteworkers.worker_pb2 import Worker

log = structlog.get_logger()

_MEBIBYTE = 2**20


def describe_worker(
    name: str, resources: Mapping[str, int], labels: Mapping[str, list[str]]
) -> Worker:
    worker = Worker(capacities=resources)
    device = worker.devices.add(handle=name)
    for key, values in labels.items():
        for value in values:
            device.properties.add(key=LABEL_PREFIX + key, value=value)
    return worker


def detect_worker(settings: BotSettings) -> Worker:
    visible = visible_gpus()
    if "gpu" not in settings.resources:
        gpus = _count_gpus() if visible is None else len(visible)
    elif (gpus := settings.resources["gpu"]) > len(visible or ()) and visible is not None:
        raise InputError(f"gpu={gpus} is more than the {len(visible)} in CUDA_VISIBLE_DEVICES")
    resources = _resources() | ({"gpu": gpus} if gpus else {}) | settings.resources
    labels = _labels() | settings.labels | {RUNTIME_KEY: list(find_runtimes(settings))}
    return describe_worker(settings.name, resources, labels)


def visible_gpus() -> list[str] | None:
    """Returns the GPUs in the bot's own CUDA_VISIBLE_DEVICES, up to any `-1`, as CUDA does."""
    text = os.environ.get("CUDA_VISIBLE_DEVICES")
    if text is None:
        return None
    names = (name.strip() for name in text.split(","))
    return list(takewhile(lambda name: name.isdigit() or name[:4] in ("GPU-", "MIG-"), names))


def _count_gpus() -> int:
    if not shutil.which("nvidia-smi"):
        return 0
    try:
        listing = subprocess.check_output(["nvidia-smi", "--list-gpus"], text=True, timeout=30)
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("nvidia-smi failed, so no GPU is offered", cause=str(error))
        return 0
    return sum(line.startswith("GPU ") for line in listing.splitlines())


def _resources() -> dict[str, int]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    max_cores, max_memory_bytes = own_limits()
    return {
        "slots": math.ceil(min(cores or 1, max_cores)),
        "mem": int(min(psutil.virtual_memory().total, max_memory_bytes)) // _MEBIBYTE,
        "swp": psutil.swap_memory().total // _MEBIBYTE,
        "tmp": shutil.disk_usage(_temporary_folder()).free // _MEBIBYTE,
    }


def _temporary_folder() -> Path:
    # `gettempdir` writes a file to find out, and so fails on a full disk.
    with suppress(OSError):
        return Path(tempfile.gettempdir())
    return Path("/")


def _labels() -> dict[str, list[str]]:
    machine = platform.machine()
    labels = {"os": [platform.system()], "arch": [machine], "type": [machine.upper()]}
    if (platform.system(), machine) == ("Linux", "x86_64"):
        labels["type"].append("LINUX64")
    # Requests that were written for other schedulers test these three.
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    labels |= {"ncores": [str(cores)], "status": ["ok"], "server": ["1"]}
    with suppress(OSError):
        release = platform.freedesktop_os_release()
        labels["distro"] = [release["ID"] + release.get("VERSION_ID", "").partition(".")[0]]
    return labels
