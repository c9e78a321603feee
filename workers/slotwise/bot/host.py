"""What this machine offers."""

import math
import os
import platform
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil
import structlog

from slotwise.bot.cgroups import own_limits
from slotwise.bot.container_runtimes import find_runtimes
from slotwise.bot.gpus import find_gpus, gpu_labels, visible_names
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
    found = find_gpus()
    count = settings.resources.get("gpu", len(found))
    if count > len(found) and visible_names() is not None:
        raise InputError(f"gpu={count} is more than the {len(found)} in CUDA_VISIBLE_DEVICES")
    gpus = found[:count]
    resources = _resources() | ({"gpu": count} if count else {}) | settings.resources
    labels = _labels() | gpu_labels(gpus) | settings.labels
    labels[RUNTIME_KEY] = list(find_runtimes(settings))
    worker = describe_worker(settings.name, resources, labels)
    for gpu in (gpu for gpu in gpus if gpu.model):
        worker.gpus.add(uuid=gpu.name, model=gpu.model, memory_mib=gpu.memory_mib)
    return worker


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
