"""What is valid in a farm file, but probably not meant."""

from collections.abc import Iterable, Iterator

from slotwise.common.errors import did_you_mean, quoted
from slotwise.farmfile.model import SLOTS, TASKS, Farm


def idle_caps(farm: Farm, on_hosts: Iterable[str]) -> Iterator[str]:
    """A misspelt resource caps nothing. It is no error, as hosts that have it may join later."""
    known = {SLOTS, TASKS, *farm.resources, *on_hosts}
    caps: dict[str, Iterable[str]] = {
        f"limits.{name}.max": limit.max for name, limit in farm.limits.items()
    }
    caps |= {f"queues.{name}.quota": queue.quota for name, queue in farm.queues.items()}
    for place, resources in caps.items():
        for resource in resources:
            if resource not in known:
                hint = did_you_mean(resource, known)
                yield f"{place} caps {quoted(resource)}, which no host has{hint}"
