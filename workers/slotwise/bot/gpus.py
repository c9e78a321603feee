"""This machine's GPUs and MIG instances, as NVIDIA's management library reports them."""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

import pynvml
import structlog

log = structlog.get_logger()

_BRANDS = ("NVIDIA", "Tesla", "GeForce", "Quadro")


class Gpu(NamedTuple):
    """One device that a task can be given: a whole card, or a MIG instance."""

    name: str
    """What goes in `CUDA_VISIBLE_DEVICES`. It is a UUID unless NVML is missing."""
    model: str = ""
    memory_mib: int = 0


class _Card(NamedTuple):
    uuid: str
    devices: list[Gpu]


def find_gpus() -> tuple[Gpu, ...]:
    """The devices that the bot may use. The scheduler knows each by its position here."""
    names = visible_names()
    cards = _read_cards() if names != [] else None
    if cards is None:
        return tuple(map(Gpu, names or ()))
    if names is None:
        return tuple(gpu for card in cards.values() for gpu in card.devices)
    found: list[Gpu] = []
    for name in names:
        if not (devices := _named(name, cards)):
            log.warning("CUDA_VISIBLE_DEVICES names no usable GPU, so it is left out", name=name)
        found += devices
    return tuple(dict.fromkeys(found))


def visible_names() -> list[str] | None:
    """The GPUs in the bot's own CUDA_VISIBLE_DEVICES, up to any `-1`, as CUDA reads it."""
    text = os.environ.get("CUDA_VISIBLE_DEVICES")
    if text is None:
        return None
    names = (name.strip() for name in text.split(","))
    return list(takewhile(lambda name: name.isdecimal() or name[:4] in ("GPU-", "MIG-"), names))


def gpu_labels(gpus: Sequence[Gpu]) -> dict[str, list[str]]:
    labels = {}
    if models := sorted({gpu.model for gpu in gpus if gpu.model}):
        labels["gpu_model"] = list(dict.fromkeys(n for model in models for n in _spellings(model)))
    if len(models) > 1:
        log.warning("a task may get any of these GPUs; run a bot for each kind", models=models)
    if smallest_mib := min((gpu.memory_mib for gpu in gpus), default=0):
        labels["gpu_mem"] = [str(smallest_mib)]
    return labels


def _spellings(model: str) -> list[str]:
    """Such as `A100-SXM4-80GB`, `A100` and `a100`. A MIG instance's short name is its profile."""
    short = re.search(r"(?<=-MIG-).+", model) or re.search(r"(?:[GR]TX-)?[A-Z]*[0-9]\w*", model)
    return [model, short[0], short[0].lower()] if short else [model]


def _named(name: str, cards: dict[int, _Card]) -> list[Gpu]:
    """The devices that an index or the start of a UUID stands for."""
    if name.isdecimal():
        return cards[int(name)].devices if int(name) in cards else []
    known = {gpu.name: [gpu] for card in cards.values() for gpu in card.devices}
    known |= {card.uuid: card.devices for card in cards.values()}
    matches = [devices for uuid, devices in known.items() if uuid.startswith(name)]
    return matches[0] if len(matches) == 1 else []


@functools.cache
def _read_cards() -> dict[int, _Card] | None:
    """The cards that answer, by index. None if there is no NVML to ask.

    They are read once, so that a position means one device for as long as the bot runs.
    """
    try:
        pynvml.nvmlInit()
        try:
            return dict(_answering_cards())
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            log.warning("NVML failed, so no GPU was found through it", cause=str(error))
        return None


def _answering_cards() -> Iterator[tuple[int, _Card]]:
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            card = pynvml.nvmlDeviceGetHandleByIndex(index)
            handles = _instances(card) if _is_split(card) else [card]
            yield index, _Card(pynvml.nvmlDeviceGetUUID(card), list(map(_describe, handles)))
        except pynvml.NVMLError as error:
            log.warning("a GPU does not answer, so it is left out", index=index, cause=str(error))


def _is_split(card: Any) -> bool:
    with suppress(pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound):
        current_mode, _ = pynvml.nvmlDeviceGetMigMode(card)
        return bool(current_mode == pynvml.NVML_DEVICE_MIG_ENABLE)
    return False


def _instances(card: Any) -> list[Any]:
    handles = []
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        with suppress(pynvml.NVMLError_NotFound):
            handles.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index))
    return handles


def _describe(handle: Any) -> Gpu:
    words = [word for word in pynvml.nvmlDeviceGetName(handle).split() if word not in _BRANDS]
    memory_mib = 0
    # A GPU that uses the host's memory reports none of its own.
    with suppress(pynvml.NVMLError_NotSupported):
        memory_mib = pynvml.nvmlDeviceGetMemoryInfo(handle).total // 2**20
    return Gpu(pynvml.nvmlDeviceGetUUID(handle), "-".join(words), memory_mib)
