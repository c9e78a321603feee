"""Scenario files: a farm, its hosts, and tasks that arrive over time."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated

from pydantic import Field, PlainValidator

from slotwise.common.arrays import parse_array
from slotwise.common.errors import FieldError, InputError, quoted
from slotwise.common.units import parse_task_gpus
from slotwise.common.yamlfile import load_yaml
from slotwise.farmfile.fields import (
    Amounts,
    LabelValue,
    Name,
    OneOrMany,
    PositiveSeconds,
    Priority,
    Seconds,
    Section,
)
from slotwise.farmfile.model import DEFAULT, SLOTS, Farm, Queue
from slotwise.request.parser import merge_requests, parse_request
from slotwise.request.resolve import check_resources, resolve
from slotwise.scheduler.events import NEVER, Host, Job, Shape, Snapshot, Window
from slotwise.scheduler.plugins.load import check_plugins
from slotwise.sim.workload import MAX_HOSTS, MAX_TASKS, Task, Workload, milliseconds

MAX_SCENARIO_BYTES = 16 * 2**20
MAX_WINDOWS = 16

Labels = dict[Name, Annotated[tuple[LabelValue, ...], OneOrMany]]


def _slot_range(value: object) -> tuple[int, int]:
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    match = re.fullmatch(r"\s*0*([1-9][0-9]{0,15})\s*(?:,\s*0*([1-9][0-9]{0,15})\s*)?", text)
    if not match:
        raise InputError(f"{quoted(text)} is not a count of 1 or more, or a range such as [2, 8]")
    return int(match[1]), int(match[2] or match[1])


def _gpus(value: object) -> float:
    return parse_task_gpus(str(value))


class WindowEntry(Section):
    at: Seconds
    lasts: PositiveSeconds | None = None
    reason: LabelValue = ""

    def window(self) -> Window:
        start_ms = milliseconds(self.at)
        end_ms = start_ms + milliseconds(self.lasts) if self.lasts else NEVER
        return Window(start_ms, end_ms, self.reason)


class HostEntry(Section):
    name: Name
    count: Annotated[int, Field(ge=0, le=MAX_HOSTS)] | None = None
    resources: Amounts = Field(default_factory=dict)
    labels: Labels = Field(default_factory=dict)
    windows: Annotated[tuple[WindowEntry, ...], Field(max_length=MAX_WINDOWS)] = ()

    def hosts(self) -> Iterator[Host]:
        numbers = [""] if self.count is None else range(1, self.count + 1)
        windows = tuple(sorted(entry.window() for entry in self.windows))
        for number in numbers:
            yield Host(f"{self.name}{number}", self.resources, self.labels, windows=windows)


class TaskEntry(Section):
    name: Name
    runs: Seconds
    at: Seconds = 0.0
    time_limit: PositiveSeconds | None = None
    expire: PositiveSeconds | None = None
    grace: Seconds = 0.0
    slots: Annotated[tuple[int, int], PlainValidator(_slot_range)] = (0, 0)
    request: str = ""
    gpus: Annotated[float, PlainValidator(_gpus)] = 0
    dimensions: Labels = Field(default_factory=dict)
    exclusive: bool = False
    array: str | None = None
    queue: Name = DEFAULT
    namespace: Name = DEFAULT
    user: Name = "user"
    priority: Priority | None = None


class Scenario(Section):
    farm: Farm = Farm()
    hosts: tuple[HostEntry, ...] = ()
    tasks: tuple[TaskEntry, ...] = ()
    sessions: Annotated[tuple[Seconds, ...], OneOrMany] | None = None


def load_scenario(content: str | bytes, farm: Farm | None = None) -> Workload:
    """`farm` replaces the file's own. Raises `InputError` with the line at fault."""
    document = load_yaml(content, max_bytes=MAX_SCENARIO_BYTES)
    if document.data is None:
        raise InputError("the scenario is empty; it needs hosts and tasks")
    scenario = document.validate(Scenario)
    try:
        if farm is None:
            farm = scenario.farm
            check_plugins(farm, "farm")
        hosts = _hosts(scenario.hosts)
        tasks = _tasks(scenario.tasks, farm, hosts)
    except FieldError as error:
        raise document.error(str(error), error.path) from None
    sessions = scenario.sessions
    return Workload(
        Snapshot(farm, hosts),
        sorted(tasks, key=lambda task: task.at_ms),
        cycles_ms=None if sessions is None else sorted(set(map(milliseconds, sessions))),
    )


def _hosts(entries: Sequence[HostEntry]) -> tuple[Host, ...]:
    hosts: dict[str, Host] = {}
    for position, entry in enumerate(entries):
        for host in entry.hosts():
            if hosts.setdefault(host.name, host) is not host:
                raise FieldError(f"there is already a host {quoted(host.name)}", "hosts", position)
        if len(hosts) > MAX_HOSTS:
            raise FieldError(f"a scenario may have at most {MAX_HOSTS:,} hosts", "hosts", position)
    return tuple(hosts.values())


def _tasks(entries: Sequence[TaskEntry], farm: Farm, hosts: Sequence[Host]) -> list[Task]:
    known = {SLOTS, *farm.resources, *(name for host in hosts for name in host.resources)}
    shapes: dict[Shape, Shape] = {}
    tasks: dict[str, Task] = {}
    for position, entry in enumerate(entries):
        try:
            queue = farm.queues[farm.require_queue(entry.namespace, entry.queue)]
            shape = _shape(entry, queue, farm, known)
            for task in _elements(entry, shapes.setdefault(shape, shape), queue, len(tasks)):
                if tasks.setdefault(task.job.task, task) is not task:
                    raise InputError(f"there is already a task {quoted(task.job.task)}")
        except InputError as error:
            raise FieldError(str(error), "tasks", position) from None
    return list(tasks.values())


def _shape(entry: TaskEntry, queue: Queue, farm: Farm, known: set[str]) -> Shape:
    request = entry.request
    if entry.gpus:
        usage = f"rusage[gpu={entry.gpus}]"
        request = merge_requests([request, usage]) if request else usage
    resolved = resolve(parse_request(request), *entry.slots, farm)
    check_resources(resolved.resources, known)
    if queue.max_time_limit and (entry.time_limit or 0) > queue.max_time_limit:
        raise InputError("its time_limit is longer than its queue's max_time_limit")
    return Shape(
        request=request,
        min_slots=resolved.min_slots,
        max_slots=resolved.max_slots,
        constraints=tuple(sorted(entry.dimensions.items())),
        queue=entry.queue,
        namespace=entry.namespace,
        user=entry.user,
        time_limit_ms=milliseconds(entry.time_limit or queue.implied_time_limit),
        exclusive=entry.exclusive,
    )


def _elements(entry: TaskEntry, shape: Shape, queue: Queue, first: int) -> Iterator[Task]:
    array = None if entry.array is None else parse_array(entry.array)
    if first + (array.size if array else 1) > MAX_TASKS:
        raise InputError(f"a scenario may have at most {MAX_TASKS:,} tasks")
    names = [f"{entry.name}[{index}]" for index in array.indices()] if array else [entry.name]
    at_ms, runs_ms = milliseconds(entry.at), milliseconds(entry.runs)
    expire_ms = milliseconds(entry.expire or queue.default_expire)
    for sequence, name in enumerate(names, first):
        job = Job(
            id=str(sequence),
            shape=shape,
            task=name,
            priority=queue.default_priority if entry.priority is None else entry.priority,
            queued_at_ms=at_ms,
            sequence=sequence,
            array=entry.name if array else "",
            throttle=array.throttle if array else 0,
        )
        yield Task(
            job,
            at_ms,
            runs_ms=min(runs_ms, shape.time_limit_ms or runs_ms),
            grace_ms=milliseconds(entry.grace),
            withdrawn_at_ms=at_ms + expire_ms if expire_ms else None,
        )
