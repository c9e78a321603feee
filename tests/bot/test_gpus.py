"""Finding GPUs. There is none here, so NVML's calls are answered from a script."""

from dataclasses import dataclass
from types import SimpleNamespace

import pynvml
import pytest

from slotwise.bot import gpus
from slotwise.bot.host import detect_worker
from slotwise.bot.running.gpu_variables import gpu_variables
from slotwise.bot.settings import BotSettings
from slotwise.common.amounts import store_amounts
from slotwise.v1.scheduling_pb2 import Placement


@dataclass
class Device:
    uuid: str
    name: str = "NVIDIA A100-SXM4-40GB"
    memory_mib: int | None = 40960
    instances: list | None = None


def answer(value, error=pynvml.NVML_ERROR_NOT_SUPPORTED):
    if value is None:
        raise pynvml.NVMLError(error)
    return value


@pytest.fixture
def plug_in(monkeypatch):
    def script(*cards):
        calls = {
            "Init": lambda: None,
            "Shutdown": lambda: None,
            "DeviceGetCount": lambda: len(cards),
            "DeviceGetHandleByIndex": lambda at: answer(cards[at], pynvml.NVML_ERROR_GPU_IS_LOST),
            "DeviceGetUUID": lambda device: device.uuid,
            "DeviceGetName": lambda device: device.name,
            "DeviceGetMemoryInfo": lambda one: SimpleNamespace(total=answer(one.memory_mib) << 20),
            "DeviceGetMigMode": lambda card: [int(bool(answer(card.instances))), 0],
            "DeviceGetMaxMigDeviceCount": lambda card: len(card.instances),
            "DeviceGetMigDeviceHandleByIndex": lambda card, at: answer(
                card.instances[at], pynvml.NVML_ERROR_NOT_FOUND
            ),
        }
        for name, call in calls.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", call)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    gpus._read_cards.cache_clear()
    yield script
    gpus._read_cards.cache_clear()


SLICES = [Device(f"MIG-{n}", "NVIDIA A100-SXM4-40GB MIG 1g.5gb", 4864) for n in range(7)]
WHOLE, SPLIT = Device("GPU-aa11", instances=[]), Device("GPU-bb22", instances=SLICES)


def offer():
    worker = detect_worker(BotSettings("", "", "b"))
    labels = {}
    for each in worker.devices[0].properties:
        labels.setdefault(each.key.removeprefix("label:"), []).append(each.value)
    assert worker.capacities.get("gpu", 0) == len(worker.gpus)
    return [gpu.uuid for gpu in worker.gpus], labels


def told(amount, *numbers):
    placement = Placement()
    host = placement.allocation.hosts.add(devices={"gpu": {"numbers": numbers}})
    store_amounts(host, "resources", {"gpu": amount})
    return list(gpu_variables(placement).values())


def test_a_whole_card_and_one_split_in_seven_are_eight_devices_given_by_uuid(plug_in):
    plug_in(WHOLE, SPLIT)
    uuids, labels = offer()
    assert uuids == ["GPU-aa11", *(f"MIG-{n}" for n in range(7))]
    assert {"A100-SXM4-40GB", "A100", "a100", "1g.5gb"} <= set(labels["gpu_model"])
    assert labels["gpu_mem"] == ["4864"]
    assert told(1, 7) == ["MIG-6", "1", "4864"]
    assert told(0.25, 0) == ["GPU-aa11", "0.25", "10240"]


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("0", ["GPU-aa11"]),
        ("MIG-3, GPU-aa, 0", ["MIG-3", "GPU-aa11"]),
        ("GPU-bb", [each.uuid for each in SLICES]),
        ("5,GPU-,0", ["GPU-aa11"]),
        ("", []),
    ],
)
def test_the_bots_own_variable_narrows_them(plug_in, monkeypatch, visible, expected):
    plug_in(WHOLE, SPLIT)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert offer()[0] == expected


def test_a_lost_card_and_an_empty_instance_are_left_out(plug_in):
    no_memory = Device("GPU-cc33", "NVIDIA GeForce RTX 4090", memory_mib=None)
    plug_in(None, Device("GPU-bb22", instances=[None, SLICES[1]]), no_memory)
    uuids, labels = offer()
    assert uuids == ["MIG-1", "GPU-cc33"]
    assert "RTX-4090" in labels["gpu_model"] and "gpu_mem" not in labels
    assert told(0.5, 1) == ["GPU-cc33", "0.5"]


def test_with_no_driver_there_are_none(plug_in, monkeypatch):
    plug_in(WHOLE)
    monkeypatch.setattr(
        pynvml, "nvmlInit", lambda: answer(None, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    )
    uuids, labels = offer()
    assert uuids == [] and "gpu_model" not in labels
