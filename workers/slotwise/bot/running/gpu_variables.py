"""The variables that tell a command which GPUs it has, and how much of each."""

from slotwise.bot.gpus import Gpu, find_gpus
from slotwise.common.amounts import amounts_of
from slotwise.common.units import GPU
from slotwise.v1.scheduling_pb2 import Placement


def gpu_variables(placement: Placement) -> dict[str, str]:
    hosts = placement.allocation.hosts
    held = hosts[placement.rank].devices.get(GPU) if hosts else None
    if not held:
        return {"CUDA_VISIBLE_DEVICES": ""}
    found = find_gpus()
    gpus = [found[number] if number < len(found) else Gpu(str(number)) for number in held.numbers]
    share = min(amounts_of(hosts[placement.rank], "resources").get(GPU, 1), 1)
    variables = {
        "CUDA_VISIBLE_DEVICES": ",".join(gpu.name for gpu in gpus),
        "SLOTWISE_GPU_SHARE": str(share),
    }
    if memory_mib := min((gpu.memory_mib for gpu in gpus), default=0):
        variables["SLOTWISE_GPU_MEM"] = str(int(memory_mib * share))
    return variables
