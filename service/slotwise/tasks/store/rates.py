"""What an attempt reserves and uses at a time. Multiplied by hours, that is its bill."""

from functools import lru_cache
from typing import NamedTuple

from slotwise.tasks.store.rows import seconds_of
from slotwise.v1.scheduling_pb2 import Allocation
from slotwise.v1.task_pb2 import Attempt


class Rates(NamedTuple):
    """Each is also a column of `ended_attempt` and of `past_use`."""

    slots: float
    gpus: float
    memory_mib: float
    cpus: float = 0
    """CPU time over run time."""
    idle_slots: float = 0
    idle_memory_mib: float = 0


@lru_cache(64)
def _reserved(allocation: bytes) -> tuple[int, float, int, int]:
    """The slots, GPUs, memory and number of hosts. Most attempts have one of a few allocations."""
    hosts = Allocation.FromString(allocation).hosts
    slots = memory_mib = 0
    gpus = 0.0
    for host in hosts:
        amount = host.resources.get
        slots += amount("slots", 0)
        gpus += host.exact_resources.get("gpu", amount("gpu", 0))
        memory_mib += amount("mem", 0)
    return slots or 1, gpus, memory_mib, len(hosts)


def rates_of(attempt: Attempt) -> Rates:
    slots, gpus, memory_mib, hosts = _reserved(attempt.allocation.SerializeToString())
    seconds = seconds_of(attempt.end_time) - seconds_of(attempt.start_time)
    if seconds <= 0 or not attempt.HasField("cpu_time"):
        return Rates(slots, gpus, memory_mib)
    cpus = seconds_of(attempt.cpu_time) / seconds
    if hosts > 1:
        # What the command starts on its other hosts may not be measured, and would look idle.
        return Rates(slots, gpus, memory_mib, cpus)
    idle_memory_mib = max(0, memory_mib - attempt.peak_memory_bytes / 2**20)
    return Rates(slots, gpus, memory_mib, cpus, max(0, slots - cpus), idle_memory_mib)
