"""Runs a recording's arrivals and run times under another configuration."""

import fnmatch
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from slotwise.common.errors import InputError, did_you_mean, quoted
from slotwise.farmfile.model import Farm
from slotwise.recording.narrator import name_of
from slotwise.scheduler.events import (
    Event,
    FarmApplied,
    Host,
    HostRemoved,
    HostSet,
    QueueResumed,
    QueueStopped,
    SharedCountSet,
)
from slotwise.sim.workload import MAX_HOSTS, Workload


@dataclass(frozen=True, slots=True)
class WhatIf:
    farm: Farm | None = None
    add_hosts: Sequence[str] = ()
    """Each is `HOST` or `HOST:COUNT`: that many more like a recorded one."""
    remove_hosts: Sequence[str] = ()
    """Names, or patterns such as `gpu*`."""


def alter(workload: Workload, change: WhatIf) -> Workload:
    seen = itertools.chain(
        workload.start.hosts,
        (event.host for _, event in workload.changes if isinstance(event, HostSet)),
    )
    hosts = {host.name: host for host in seen}
    removed = {name for pattern in change.remove_hosts for name in _matching(pattern, hosts)}
    # Tasks already running on a removed host finish there.
    at_start: list[Event] = [
        *(HostRemoved(host.name) for host in workload.start.hosts if host.name in removed),
        *map(HostSet, _copies(change.add_hosts, hosts)),
    ]
    later = [
        (time_ms, event)
        for time_ms, event in workload.changes
        if not (isinstance(event, HostSet) and event.host.name in removed)
    ]
    workload = replace(workload, changes=[(workload.start_ms, one) for one in at_start] + later)
    return _with_farm(workload, change.farm) if change.farm else workload


def _matching(pattern: str, hosts: dict[str, Host]) -> list[str]:
    names = [pattern] if pattern in hosts else fnmatch.filter(hosts, pattern)
    if not names:
        raise _no_host(pattern, hosts)
    return names


def _no_host(name: str, hosts: dict[str, Host]) -> InputError:
    return InputError(f"the recording has no host {quoted(name)}{did_you_mean(name, hosts)}")


def _copies(requests: Sequence[str], hosts: dict[str, Host]) -> list[Host]:
    copies: list[Host] = []
    for text in requests:
        match = None if text in hosts else re.fullmatch(r"(.+):([0-9]{1,18})", text)
        name, count = (match[1], int(match[2])) if match else (text, 1)
        if name not in hosts:
            raise _no_host(name, hosts)
        if len(copies) + count > MAX_HOSTS:
            raise InputError(f"a what-if may add at most {MAX_HOSTS:,} hosts")
        numbers = range(len(copies) + 1, len(copies) + count + 1)
        copies += [replace(hosts[name], name=f"{name}+{n}", accepting=True) for n in numbers]
    return copies


def _with_farm(workload: Workload, farm: Farm) -> Workload:
    """The new file holds from the start, in place of all that were applied."""
    for task in itertools.chain(workload.present.values(), workload.arrivals):
        try:
            farm.require_queue(task.job.shape.namespace, task.job.shape.queue)
        except InputError as error:
            name = quoted(name_of(task.job))
            raise InputError(f"the new farm file has no place for task {name}: {error}") from None
    applied = [event.farm for _, event in workload.changes if isinstance(event, FarmApplied)]
    last = [workload.start.farm, *applied][-1]

    def follows_recording(resource: str) -> bool:
        """A count that was set by hand still is, unless the new file changes it."""
        return farm.is_shared(resource) and farm.resources[resource] == last.resources.get(resource)

    def keeps(event: Event) -> bool:
        if isinstance(event, SharedCountSet):
            return follows_recording(event.resource)
        if isinstance(event, QueueStopped | QueueResumed):
            return event.queue in farm.queues
        return not isinstance(event, FarmApplied)

    start = workload.start
    start = replace(
        start,
        farm=farm,
        stopped_queues=tuple(queue for queue in start.stopped_queues if queue in farm.queues),
        shared_counts={
            name: n for name, n in start.shared_counts.items() if follows_recording(name)
        },
    )
    return replace(
        workload, start=start, changes=[one for one in workload.changes if keeps(one[1])]
    )
