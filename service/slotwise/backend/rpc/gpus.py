"""A bot's GPUs one by one, with what its leases hold of each."""

from slotwise.backend.model.records import Bot
from slotwise.common.units import GPU, from_count
from slotwise.farmfile.model import Farm
from slotwise.scheduler.pool.gpus import gpus_held
from slotwise.v1 import pools_pb2


def describe_gpus(bot: Bot, farm: Farm) -> list[pools_pb2.Gpu]:
    count = bot.host.resources.get(GPU, 0)
    if not count or not farm.is_device(GPU):
        return []
    parts: dict[int, list[int]] = {}
    for lease in bot.running:
        for number, part in gpus_held(lease.assignment.allocation.hosts[lease.rank]):
            parts.setdefault(number, []).append(part)
    gpus = [
        pools_pb2.Gpu(number=number, used=from_count(GPU, sum(held)), tasks=len(held))
        for number in range(count)
        for held in [parts.get(number, [])]
    ]
    for gpu, found in zip(gpus, bot.description.worker.gpus, strict=False):
        gpu.uuid, gpu.model, gpu.memory_mib = found.uuid, found.model, found.memory_mib
    return gpus
