"""Tasks as Slurm's jobs: finding them, and their states, reasons, times and sizes."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

from slotwise.client import Client, Task, has_ended, task_filter
from slotwise.client.tasks import is_array
from slotwise.common.arrays import ArraySpec, format_indices, parse_array
from slotwise.common.errors import InputError, quoted
from slotwise.compat.jobs import UNFINISHED, farm_user, recent_jobs
from slotwise.compat.options import Options
from slotwise.compat.slurm.hostlists import compress_hosts, expand_hosts
from slotwise.compat.slurm.ids import find_task, job_number, split_id, split_list, task_ids
from slotwise.compat.slurm.submission import read_cluster
from slotwise.v1.task_pb2 import Attempt

REMEMBERED_SECONDS = 300
"""How long `squeue` and `scontrol` list a job that has ended: Slurm's MinJobAge."""

SHORT_STATES = {
    "PENDING": "PD",
    "RUNNING": "R",
    "SUSPENDED": "S",
    "COMPLETING": "CG",
    "COMPLETED": "CD",
    "FAILED": "F",
    "TIMEOUT": "TO",
    "CANCELLED": "CA",
    "NODE_FAIL": "NF",
    "DEADLINE": "DL",
    "PREEMPTED": "PR",
    "OUT_OF_MEMORY": "OOM",
    "CONFIGURING": "CF",
    "BOOT_FAIL": "BF",
    "REQUEUED": "RQ",
    "RESIZING": "RS",
    "REVOKED": "RV",
    "STOPPED": "ST",
    "SPECIAL_EXIT": "SE",
    "REQUEUE_FED": "RF",
    "REQUEUE_HOLD": "RH",
    "RESV_DEL_HOLD": "RD",
    "SIGNALING": "SI",
    "STAGE_OUT": "SO",
}
UNFINISHED_STATES = frozenset({"PENDING", "RUNNING", "SUSPENDED", "COMPLETING"})

_STATES = {
    Task.WAITING: "PENDING",
    Task.PENDING: "PENDING",
    Task.RUNNING: "RUNNING",
    Task.SUCCEEDED: "COMPLETED",
    Task.TIMED_OUT: "TIMEOUT",
    Task.CANCELLED: "CANCELLED",
    Task.SKIPPED: "CANCELLED",
    Task.EXPIRED: "DEADLINE",
    Task.BOT_DIED: "NODE_FAIL",
}
_PENDING_REASONS = {
    "HELD": "JobHeldUser",
    "BEGIN_TIME": "BeginTime",
    "ARRAY_THROTTLE": "JobArrayTaskLimit",
    "QUEUE_STOPPED": "PartitionDown",
    "SHARED_RESOURCE": "Licenses",
    **dict.fromkeys(("NO_HOST_MATCHES", "TOO_BIG"), "BadConstraints"),
    **dict.fromkeys(("LIMIT", "QUOTA"), "QOSResourceLimit"),
    **dict.fromkeys(("BEHIND", "RESERVED"), "Priority"),
    **dict.fromkeys(("HOST_RESOURCES", "TOPOLOGY", "AWAITING_EVICTION", "LINED_UP"), "Resources"),
}
_ENDED_REASONS = {"TIMEOUT": "TimeLimit", "NODE_FAIL": "NodeDown", "OUT_OF_MEMORY": "OutOfMemory"}
_STARTED = tuple(name for name, state in Task.State.items() if state >= Task.RUNNING)
_MOST_PENDING_READ = 2000
_LOOKUPS_AT_ONCE = 16
_SIGNALLED = range(129, 193)


@dataclass(frozen=True)
class Job:
    """One line of a listing: a task, an element, or the pending elements of an array."""

    task: Task
    indexes: str = ""
    """For pending elements, such as `3-9%2`. `task` is then the first of them."""

    @property
    def array_id(self) -> str:
        return split_id(self.task.id)[0]

    @property
    def index(self) -> str:
        return self.indexes or split_id(self.task.id)[1]

    @property
    def id(self) -> str:
        index = f"[{self.indexes}]" if self.indexes else self.index
        return f"{self.array_id}_{index}" if index else self.array_id

    @property
    def number(self) -> str:
        return self.array_id if self.indexes else job_number(self.task.id)

    @property
    def attempt(self) -> Attempt:
        """The latest. It is empty while the job is pending."""
        has_one = self.task.attempts and self.task.state >= Task.RUNNING
        return self.task.attempts[-1] if has_one else Attempt()

    @property
    def state(self) -> str:
        task = self.task
        if task.state == Task.RUNNING and (task.cancel_requested or task.requeue_requested):
            return "COMPLETING"
        if task.suspended:
            return "SUSPENDED"
        if task.state == Task.FAILED and self.attempt.killed_by_mem_limit:
            return "OUT_OF_MEMORY"
        if task.state == Task.FAILED and self.attempt.state == Attempt.EVICTED:
            return "PREEMPTED"
        return _STATES.get(task.state, "FAILED")

    @property
    def reason(self) -> str:
        task, state = self.task, self.state
        if state == "PENDING":
            unknown = "Dependency" if task.state == Task.WAITING else "None"
            return _PENDING_REASONS.get(task.pending_reason.reason, unknown)
        if state == "FAILED":
            return "NonZeroExitCode" if self.exit[0] else "JobLaunchFailure"
        if task.state == Task.SKIPPED:
            return "DependencyNeverSatisfied"
        return _ENDED_REASONS.get(state, "None")

    @property
    def exit(self) -> tuple[int, int]:
        """The exit code, and the signal that killed it."""
        code = self.attempt.exit_code
        if self.state == "FAILED" and not code:
            return 1, 0
        return (0, code - 128) if code in _SIGNALLED else (code, 0)

    @property
    def exit_text(self) -> str:
        return ":".join(map(str, self.exit))

    @property
    def hosts(self) -> list[str]:
        return [host.host for host in self.attempt.allocation.hosts]

    @property
    def host_list(self) -> str:
        return compress_hosts(self.hosts)

    @property
    def nodes(self) -> int | str:
        return len(self.hosts) or self.label("nodes") or 1

    @property
    def cpus(self) -> int:
        return self.allocated("slots") or max([1, *(one.slots for one in self.task.slices[:1])])

    def allocated(self, resource: str) -> int:
        return sum(host.resources.get(resource, 0) for host in self.attempt.allocation.hosts)

    @property
    def elapsed_seconds(self) -> int:
        attempt = self.attempt
        until = attempt.end_time.seconds or attempt.suspend_time.seconds or int(time.time())
        seconds = until - attempt.start_time.seconds - attempt.suspended_for.seconds
        return max(0, seconds) if attempt.number else 0

    @property
    def limit_seconds(self) -> int:
        return self.task.time_limit.seconds

    @property
    def end_seconds(self) -> int:
        """When it ended, or when its time limit will end it."""
        if self.task.state == Task.RUNNING and self.limit_seconds:
            return int(time.time()) + self.limit_seconds - self.elapsed_seconds
        return self.task.end_time.seconds

    @property
    def folder(self) -> str:
        return self.task.cwd or self.task.submit_dir

    @property
    def resources(self) -> str:
        """Slurm calls these trackable resources."""
        memory, gpus = self.allocated("mem") or self.task.mem_limit_mib, self.allocated("gpu")
        parts = [f"cpu={self.cpus}", f"gres/gpu={gpus}" * bool(gpus)]
        parts += [f"mem={size_text(memory)}" * bool(memory), f"node={self.nodes}"]
        return ",".join(filter(None, parts))

    def label(self, name: str) -> str:
        """The value of an option that was kept as a tag."""
        prefix = f"{name}="
        return next((tag[len(prefix) :] for tag in self.task.tags if tag.startswith(prefix)), "")


def size_text(mebibytes: int) -> str:
    return f"{mebibytes}M" if mebibytes % 1024 or not mebibytes else f"{mebibytes // 1024}G"


def listed(options: Options, name: str) -> list[str]:
    return split_list(options.get(name, []))


def read_states(options: Options, name: str) -> frozenset[str]:
    """Returns the long names of the states that an option lists."""
    long_names = {short: state for state, short in SHORT_STATES.items()}
    states = {long_names.get(word.upper(), word.upper()) for word in listed(options, name)}
    if unknown := states - {"ALL", *SHORT_STATES}:
        raise InputError(f"Invalid job state specified: {quoted(min(unknown))}")
    return frozenset(SHORT_STATES if "ALL" in states else states)


def find_jobs(
    client: Client,
    options: Options,
    ids: Sequence[str] = (),
    *,
    ended_within_seconds: float = 0,
    folds: bool = True,
) -> list[Job]:
    """The jobs that the ids, `--user`, `--name`, `--partition` and the like choose, oldest first.

    With `folds`, an array's pending elements are one job.
    """
    tasks = find_tasks(client, options, ids, ended_within_seconds)
    since = time.time() - ended_within_seconds
    jobs = (
        job
        for task in tasks
        for job in _lines(client, task, with_ended=bool(ended_within_seconds), folds=folds)
        if not has_ended(job.task) or job.task.end_time.seconds + 1 >= since
    )
    return list(_in_places(jobs, options))


def find_tasks(
    client: Client, options: Options, ids: Sequence[str], ended_within_seconds: float = 0
) -> list[Task]:
    """The same, with each array as one task, and with no regard to partitions or nodes."""
    # Unlike other lists' items, a name may hold spaces.
    names = [name for text in options.get("--name", []) for name in text.split(",") if name]
    users, accounts = _users(client, options), listed(options, "--account")
    found: Iterable[Task | None]
    if ids:
        wanted = dict.fromkeys(one for text in ids for one in task_ids(client, text))
        with ThreadPoolExecutor(_LOOKUPS_AT_ONCE) as threads:
            found = list(threads.map(lambda one: find_task(client, one), wanted))
    else:
        found = (
            task
            for user, name in itertools.product(users or [""], dict.fromkeys(names or [""]))
            for where in [task_filter(user=user, name=name, pool=read_cluster(options))]
            for task in recent_jobs(client, where, ended_within_seconds)
        )
    return [
        task
        for task in found
        if task
        and (not users or task.user in users)
        and (not names or task.name in names)
        and (not accounts or task.project in accounts)
    ]


def _in_places(jobs: Iterable[Job], options: Options) -> Iterator[Job]:
    partitions, qos = listed(options, "--partition"), listed(options, "--qos")
    hosts = set(expand_hosts(",".join(options.get("--nodelist", []))))
    return (
        job
        for job in jobs
        if (not partitions or job.task.queue in partitions)
        and (not qos or (job.label("qos") or "normal") in qos)
        and (not hosts or not hosts.isdisjoint(job.hosts))
    )


def _users(client: Client, options: Options) -> list[str]:
    if "--me" in options:
        return [client.user_name()]
    return list(dict.fromkeys(farm_user(client, name) for name in listed(options, "--user")))


def _lines(client: Client, task: Task, *, with_ended: bool, folds: bool) -> Iterator[Job]:
    if not is_array(task):
        yield Job(task)
        return
    if not folds:
        states = () if with_ended else UNFINISHED
        yield from map(Job, client.list_tasks(task_filter(array=task.id, states=states)))
        return
    array = parse_array((client.get(task.id) if task.abridged else task).array)
    # The unfinished are read first, so that one that starts or ends meanwhile is not missed.
    elements, unread = ({}, []) if has_ended(task) else _first_unfinished(client, task.id, array)
    if with_ended or unread:
        where = task_filter(array=task.id, states=_STARTED if with_ended else ["RUNNING"])
        started = _by_index(client.list_tasks(where))
        elements = started | {i: one for i, one in elements.items() if i not in started}
    yield from (Job(one) for one in elements.values() if not is_pending(one))
    yield from _pending_lines(elements, unread, task.queue, array.throttle)


def is_pending(task: Task) -> bool:
    return task.state < Task.RUNNING


def _by_index(elements: Iterable[Task]) -> dict[int, Task]:
    return {int(split_id(one.id)[1]): one for one in elements}


def _first_unfinished(
    client: Client, task_id: str, array: ArraySpec
) -> tuple[dict[int, Task], list[int]]:
    """The unfinished elements, until a few thousand are pending; and the indexes after those."""
    found, pending = [], 0
    with closing(client.list_tasks(task_filter(array=task_id, states=UNFINISHED))) as elements:
        for one in elements:
            found.append(one)
            if (pending := pending + is_pending(one)) == _MOST_PENDING_READ:
                break
    read = _by_index(found)
    if pending < _MOST_PENDING_READ:
        return read, []
    return read, list(itertools.dropwhile(next(reversed(read)).__ne__, array.indices()))[1:]


def _pending_lines(
    elements: dict[int, Task], unread: list[int], usual_queue: str, throttle: int
) -> Iterator[Job]:
    """One line for each partition. Elements start in order, so the unread are taken as pending."""
    by_queue: dict[str, list[int]] = {}
    for index, one in elements.items():
        if is_pending(one):
            by_queue.setdefault(one.queue, []).append(index)
    if by_queue:
        usual = by_queue.get(usual_queue) or next(reversed(by_queue.values()))
        usual += (index for index in unread if index not in elements)
    for indexes in by_queue.values():
        # Tools read ranges here, but not steps.
        parts = format_indices(indexes).split(",")
        text = ",".join(_without_step(part) if ":" in part else part for part in parts)
        yield Job(elements[indexes[0]], text + f"%{throttle}" * bool(throttle))


def _without_step(part: str) -> str:
    array = parse_array(part)
    return ",".join(map(str, array.indices())) if array.size < _MOST_PENDING_READ else part
