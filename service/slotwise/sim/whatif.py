"""A what-if: a recording's arrivals and run times, simulated with and without a change."""

import fnmatch
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from slotwise.common.errors import InputError, did_you_mean, quoted
from slotwise.farmfile.diff import diff_farms
from slotwise.farmfile.model import Farm
from slotwise.recording.narrator import Line, name_of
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
from slotwise.sim.comparison import Comparison
from slotwise.sim.engine import simulate
from slotwise.sim.recorded import RecordedRun
from slotwise.sim.wording import counted, listed
from slotwise.sim.workload import MAX_HOSTS, Task, Workload


@dataclass(frozen=True, slots=True)
class WhatIf:
    farm: Farm | None = None
    add_hosts: Sequence[str] = ()
    """Each is `HOST` or `HOST:COUNT`: that many more like a recorded one."""
    remove_hosts: Sequence[str] = ()
    """Names, or patterns such as `gpu*`."""


@dataclass(frozen=True, slots=True)
class Answer:
    change: list[str]
    """What was changed, in lines for an operator to read. Empty if nothing was."""
    effect: Comparison
    """The unchanged farm beside the changed one, both simulated."""
    fit: Comparison
    """The recording beside its simulation."""
    assumptions: list[str]


def answer(
    recorded: RecordedRun,
    change: WhatIf,
    *,
    tell: Callable[[Line], None] | None = None,
    progress: Callable[[int], None] = lambda _: None,
) -> Answer:
    """`tell` follows the changed farm, and `progress` gets the percentage that is done."""
    workload, assumptions = recorded.workload, recorded.assumptions
    changed, unchanged = _alter(workload, change), workload
    farms = _farms(workload)
    if change.farm and any(farm != farms[-1] for farm in farms):
        # The new file holds from the start, so the one that it is compared with must too.
        if _homeless(workload, farms[-1]) is None:
            unchanged = _with_farm(workload, farms[-1])
            note = "the farm file changed during the recording; the last one holds from the start"
        else:
            note = "the farm file changed during the recording, and does in the unchanged farm too"
        assumptions = [*assumptions, note]
    runs = [workload, changed] if unchanged is workload else [workload, unchanged, changed]
    tasks = len(workload.arrivals) + len(workload.present) or 1

    def progress_of(run: int) -> Callable[[int], None]:
        return lambda over: progress(100 * (run * tasks + over) // (len(runs) * tasks))

    tallies = [
        simulate(run, tell=tell if run is changed else None, progress=progress_of(number))
        for number, run in enumerate(runs)
    ]
    effect, fit = Comparison(*tallies[-2:]), Comparison(recorded.tally, tallies[0])
    return Answer(_describe(workload, change), effect, fit, assumptions)


def _farms(workload: Workload) -> list[Farm]:
    applied = [event.farm for _, event in workload.changes if isinstance(event, FarmApplied)]
    return [workload.start.farm, *applied]


def _hosts(workload: Workload) -> dict[str, Host]:
    later = (event.host for _, event in workload.changes if isinstance(event, HostSet))
    return {host.name: host for host in itertools.chain(workload.start.hosts, later)}


def _describe(workload: Workload, change: WhatIf) -> list[str]:
    hosts = _hosts(workload)
    lines = diff_farms(_farms(workload)[-1], change.farm) if change.farm else []
    lines += _dropped_counts(workload, change.farm) if change.farm else []
    for name, count in (_read_addition(text, hosts) for text in change.add_hosts):
        lines.append(f"+ {counted(count, 'host')} like {name}")
    removed = {name for pattern in change.remove_hosts for name in _matching(pattern, hosts)}
    if removed:
        lines.append(f"- {counted(len(removed), 'host')}: {listed(sorted(removed))}")
    return lines


def _dropped_counts(workload: Workload, farm: Farm) -> list[str]:
    """The unchanged farm may have had other counts than its file's, which a diff would hide."""
    last = _farms(workload)[-1]
    counts = defaultdict(set, {name: {n} for name, n in workload.start.shared_counts.items()})
    for _, event in workload.changes:
        if isinstance(event, SharedCountSet):
            counts[event.resource].add(event.count)
    lines = []
    for name, seen in sorted(counts.items()):
        if last.is_shared(name) and not _keeps_counts(name, last, farm):
            span = " to ".join(f"{count:,}" for count in sorted({min(seen), max(seen)}))
            lines.append(f"- what `licences set` or `follow` made the count of {name}: {span}")
    return lines


def _keeps_counts(resource: str, last: Farm, farm: Farm) -> bool:
    """A count that was set by hand still is, unless the new file changes it."""
    return farm.is_shared(resource) and farm.resources[resource] == last.resources.get(resource)


def _alter(workload: Workload, change: WhatIf) -> Workload:
    hosts = _hosts(workload)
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


def _read_addition(text: str, hosts: dict[str, Host]) -> tuple[str, int]:
    match = None if text in hosts else re.fullmatch(r"(.+):([0-9]{1,18})", text)
    name, count = (match[1], int(match[2])) if match else (text, 1)
    if name not in hosts:
        raise _no_host(name, hosts)
    return name, count


def _copies(requests: Sequence[str], hosts: dict[str, Host]) -> list[Host]:
    copies: list[Host] = []
    for text in requests:
        name, count = _read_addition(text, hosts)
        if len(copies) + count > MAX_HOSTS:
            raise InputError(f"a what-if may add at most {MAX_HOSTS:,} hosts")
        numbers = range(len(copies) + 1, len(copies) + count + 1)
        copies += [Host(f"{name}+{n}", hosts[name].resources, hosts[name].labels) for n in numbers]
    return copies


def _homeless(workload: Workload, farm: Farm) -> str | None:
    """Names a task for which the farm has no queue, with the cause, if there is one."""
    tries: list[Task] = [*reversed(workload.arrivals), *workload.present.values()]
    while tries:
        task = tries.pop()
        try:
            farm.require_queue(task.job.shape.namespace, task.job.shape.queue)
        except InputError as error:
            return f"task {quoted(name_of(task.job))}: {error}"
        if later := task.after_withdrawal or (task.after_run[1] if task.after_run else None):
            tries.append(later)
    return None


def _with_farm(workload: Workload, farm: Farm) -> Workload:
    """The new file holds from the start, in place of all that were applied."""
    if homeless := _homeless(workload, farm):
        raise InputError(f"the new farm file has no place for {homeless}")
    last = _farms(workload)[-1]

    def keeps(event: Event) -> bool:
        if isinstance(event, SharedCountSet):
            return _keeps_counts(event.resource, last, farm)
        if isinstance(event, QueueStopped | QueueResumed):
            return event.queue in farm.queues
        return not isinstance(event, FarmApplied)

    start = workload.start
    start = replace(
        start,
        farm=farm,
        stopped_queues=tuple(queue for queue in start.stopped_queues if queue in farm.queues),
        shared_counts={
            name: n for name, n in start.shared_counts.items() if _keeps_counts(name, last, farm)
        },
    )
    return replace(
        workload, start=start, changes=[one for one in workload.changes if keeps(one[1])]
    )
