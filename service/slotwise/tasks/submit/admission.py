"""Deciding whether a task may be stored, and filling in its defaults."""

import graphlib
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Final, NamedTuple

from slotwise.common.arrays import ArraySpec, is_slow_to_parse, parse_array
from slotwise.common.defaults import DEFAULT_GRACE_SECONDS
from slotwise.common.errors import InputError, quoted
from slotwise.common.ids import DEFAULT, format_task_id, parse_task_id
from slotwise.farmfile.channels import recipient
from slotwise.server.errors import denied, invalid, not_found, reading
from slotwise.server.tokens import Caller
from slotwise.server.turns import aside, in_slices, turn
from slotwise.tasks.checks import check_text
from slotwise.tasks.files.inputs import check_inputs
from slotwise.tasks.queries.finder import FEW_KEYS
from slotwise.tasks.queries.views import read_views
from slotwise.tasks.rules import PoolRules, RulesCache, check_caps
from slotwise.tasks.store.specs import Spec
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.submit.enqueue import NewTask, digest
from slotwise.tasks.submit.scratch_rules import check_source
from slotwise.tasks.submit.validation import (
    MAX_DEPENDENCIES,
    MAX_TASK_BYTES,
    check_command,
    check_task,
)
from slotwise.v1.task_pb2 import Dependency, Task

_QUICK_BYTES = 2**15
_NOT_ASKED_FOR: Final = ("submit_dir_stamp", "submit_env", "umask")
_PROTOTYPES_KEPT = 64


class _Prototype(NamedTuple):
    """A task that was admitted, without its command. It holds for as long as its rules do."""

    spec: Spec
    rules: PoolRules
    queue: str
    array: ArraySpec | None


class Admission:
    def __init__(self, store: TaskStore, rules: RulesCache) -> None:
        self._store = store
        self._rules = rules
        self._prototypes: dict[Hashable, _Prototype] = {}

    async def admit(self, sent: Task, request_id: str, caller: Caller, user: str = "") -> NewTask:
        """Checks a task and fills it in. `user` is given for a retry, which keeps its owner."""
        encoded = sent.SerializeToString(deterministic=True)
        if len(encoded) > MAX_TASK_BYTES:
            raise invalid("task", f"it is over the limit of {MAX_TASK_BYTES >> 20} MiB")
        if len(encoded) > _QUICK_BYTES:
            new, _ = await self._fill_in(encoded, caller, user)
        else:
            new = await self._fill_in_from_prototype(encoded, caller, user)
        task, array = new.task, new.array
        new.token_id = caller.token_id
        if task.after:
            async with turn(caller.name, heavy=len(task.after) > FEW_KEYS):
                await self._check_dependencies(task, array, caller)
        if task.inputs:
            async with turn(caller.name, heavy=len(task.inputs) > FEW_KEYS):
                await check_inputs(self._store, task.inputs, task.user)
        if not request_id:
            return new
        try:
            check_text(request_id)
        except InputError as error:
            raise invalid("request_id", str(error)) from None
        new.request_key = digest(f"{caller.name}\0{request_id}".encode())
        new.fingerprint = _fingerprint(sent, encoded)
        return new

    async def _fill_in(
        self, encoded: bytes, caller: Caller, user: str
    ) -> tuple[NewTask, PoolRules]:
        """Does all that depends only on the task, the caller and the pool's rules."""
        # A copy, because a part of a message keeps the whole batch in memory.
        task = Task.FromString(encoded)
        if len(encoded) > _QUICK_BYTES or is_slow_to_parse(task.array):
            array = await aside(caller.name, _check, task)
        else:
            array = _check(task)
        task.user = user or caller.name
        task.pool = task.pool or DEFAULT
        rules = await self._rules.of_pool(task.pool)
        await _apply_rules(rules, task, caller, is_retry=bool(user))
        return NewTask(task, queue=rules.queue_name(task.namespace, task.queue), array=array), rules

    async def _fill_in_from_prototype(self, encoded: bytes, caller: Caller, user: str) -> NewTask:
        """Most tasks differ from a recent one only in their command, and can take its result."""
        options = Task.FromString(encoded)
        command = options.command[:]
        options.ClearField("command")
        asked = options.SerializeToString(deterministic=True)
        key = (asked, user, caller.name, caller.role, caller.namespaces)
        prototype = self._prototypes.get(key)
        if prototype and prototype.rules is await self._rules.of_pool(options.pool or DEFAULT):
            check_command(command, bool(options.script))
            task = Task()
            task.CopyFrom(prototype.spec.task)
            task.command.extend(command)
            return NewTask(
                task, queue=prototype.queue, array=prototype.array, prototype=prototype.spec
            )

        new, rules = await self._fill_in(encoded, caller, user)
        options.CopyFrom(new.task)
        options.ClearField("command")
        self._prototypes[key] = _Prototype(Spec(options, len(asked)), rules, new.queue, new.array)
        if len(self._prototypes) > _PROTOTYPES_KEPT:
            del self._prototypes[next(iter(self._prototypes))]
        return new

    async def _check_dependencies(
        self, task: Task, array: ArraySpec | None, caller: Caller
    ) -> None:
        ids = {parse_task_id(one.id): one.id async for one in in_slices(task.after) if one.id}
        views = await read_views(self._store, ids) if ids else {}
        async for key, task_id in in_slices(ids.items()):
            if key not in views or not caller.sees(views[key].spec.task.namespace):
                raise not_found("task.after", f"there is no task {task_id}")
        for after in task.after:
            after.condition = after.condition or Dependency.SUCCESS
            if after.passes_files and after.id:
                source = views[parse_task_id(after.id)].spec.task
                if not caller.owns(owner := source.user):
                    raise denied(f"only {owner} or an admin may use the files of task {after.id}")
                check_source(source, after.id, "task.after")
        if paired := [one for one in task.after if one.paired]:
            if not array:
                raise invalid("task.after", "only an array can be paired with another")
            if array.size * len(paired) > MAX_DEPENDENCIES:
                raise invalid("task.after", f"it may pair at most {MAX_DEPENDENCIES:,} elements")
            for other in (views[parse_task_id(one.id)] for one in paired if one.id):
                theirs = other.spec.array if other.is_array else None
                _check_pair(array, theirs, format_task_id(other.key), "task.after")
            task.after.sort(key=lambda one: not one.paired)


def _check_pair(array: ArraySpec, theirs: ArraySpec | None, other: str, field: str) -> None:
    if not theirs:
        raise invalid(field, f"task {other} is not an array, so it can't be paired")
    indices = set(array.indices())
    if missing := indices - theirs.among(indices):
        raise invalid(field, f"array {other} has no element {min(missing)} to pair")


def _default_namespace(rules: PoolRules, queue: str, caller: Caller) -> str:
    """The first of the token's namespaces that the queue admits, with `default` ahead."""
    usual = DEFAULT if caller.sees(DEFAULT) else caller.namespaces[0]
    for namespace in (usual, *caller.namespaces) if len(caller.namespaces) > 1 else ():
        name = rules.farm.cluster_queue(namespace, queue)
        if name and rules.farm.admits(name, namespace):
            return namespace
    return usual


def _check(task: Task) -> ArraySpec | None:
    """Checks the task, and gives its parsed array if it has one."""
    check_task(task)
    return parse_array(task.array) if task.array else None


async def _apply_rules(rules: PoolRules, task: Task, caller: Caller, *, is_retry: bool) -> None:
    if not task.namespace:
        task.namespace = _default_namespace(rules, task.queue or DEFAULT, caller)
    elif not caller.sees(task.namespace):
        raise denied(f"task.namespace: this token is confined to {', '.join(caller.namespaces)}")
    task.queue = task.queue or (task.slices[0].queue if task.slices else "") or DEFAULT
    name = rules.queue_name(task.namespace, task.queue)
    queue = rules.farm.queues[name]

    if not task.HasField("priority"):
        task.priority = queue.default_priority
    if queue.implied_time_limit and not task.HasField("time_limit"):
        task.time_limit.FromMilliseconds(int(queue.implied_time_limit * 1000))
    if not task.HasField("grace"):
        task.grace.FromMilliseconds(int(min(DEFAULT_GRACE_SECONDS, queue.max_grace) * 1000))
    elif (most := rules.cap_grace(task, name)) and not is_retry:
        raise invalid("task.grace", f"the max_grace of the queue {quoted(name)} is {most}")
    if (most := rules.cap_overtime(task, name)) and not is_retry:
        cause = f"its overtime may be {most} at most, the max_grace of the queue {quoted(name)}"
        raise invalid("task.warning_signal", cause)
    check_caps(rules, task, caller)

    if task.notify:
        with reading("task.notify"):
            in_full = [recipient(rules.farm.notify, one, task.user) for one in task.notify]
        task.notify[:] = dict.fromkeys(in_full)

    if not task.slices:
        task.slices.add()
    elif any(part.queue for part in task.slices):
        if not is_retry and all((part.queue or task.queue) != task.queue for part in task.slices):
            raise invalid("task.queue", "none of the task's slices would wait in it")
        _check_queues_of_slices(rules, task, caller)
    for position, part in enumerate(task.slices):
        if queue.default_expire and not part.HasField("expire"):
            part.expire.FromMilliseconds(int(queue.default_expire * 1000))
        if part.request or part.max_slots:
            with reading(f"task.slices[{position}].{'request' if part.request else 'max_slots'}"):
                await rules.read_request(part, caller.name)


def _check_queues_of_slices(rules: PoolRules, task: Task, caller: Caller) -> None:
    """The task must keep to the rules of every queue that it may wait in."""
    for position, part in enumerate(task.slices):
        field = f"task.slices[{position}].queue"
        part.queue = part.queue or task.queue
        with reading(field):
            check_text(part.queue)
            part.cluster_queue = rules.farm.require_queue(task.namespace, part.queue)
        there = Task(namespace=task.namespace, queue=part.queue, priority=task.priority)
        there.time_limit.CopyFrom(task.time_limit)
        check_caps(rules, there, caller, field)


def link_names(batch: Sequence[NewTask]) -> None:
    """Ties each dependency by name to a task of the batch, and refuses a cycle."""
    positions = defaultdict(list)
    for position, new in enumerate(batch):
        positions[new.task.name].append(position)
    graph = graphlib.TopologicalSorter[int]()
    for position, new in enumerate(batch):
        for slot, after in enumerate(new.task.after):
            if not after.name:
                continue
            matches, field = positions[after.name], f"requests[{position}].task.after"
            if len(matches) != 1:
                count = "several tasks" if matches else "no task"
                raise invalid(field, f"this batch has {count} named {quoted(after.name)}")
            if after.passes_files:
                check_source(batch[matches[0]].task, quoted(after.name), field)
            if after.paired and new.array:
                _check_pair(new.array, batch[matches[0]].array, quoted(after.name), field)
            new.named.append((slot, batch[matches[0]]))
            graph.add(position, matches[0])
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(quoted(batch[position].task.name) for position in error.args[1])
        raise invalid("requests", f"the dependencies form a cycle: {cycle}") from None


def _fingerprint(sent: Task, encoded: bytes) -> str:
    """A digest of what was asked for. A repeat may come from another shell, with newer files."""
    if not any(field.name in _NOT_ASKED_FOR for field, _ in sent.ListFields()):
        return digest(encoded)
    asked = Task.FromString(encoded)
    for field in _NOT_ASKED_FOR:
        asked.ClearField(field)
    return digest(asked.SerializeToString(deterministic=True))
