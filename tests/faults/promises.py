"""The promises, checked against what the commands themselves wrote down."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from slotwise.v1.task_pb2 import Attempt, Task
from tests.faults import workload

_EXITED = (Attempt.SUCCEEDED, Attempt.FAILED)
_SPEND_NO_RETRY = (Attempt.EVICTED, Attempt.SETUP_FAILED)


@dataclass
class Evidence:
    orders: dict
    """By id, for each acknowledged task and each element of an acknowledged array."""
    tasks: dict
    """By id, all that the farm lists."""
    runs: list
    cancel_replies: dict
    first_seen_ended: dict
    bot_outages: dict
    """For each bot, the times from a fault that may lose it until its next session."""
    outputs: dict
    """By id and attempt."""
    slots: int
    wrong_files: dict = field(default_factory=dict)
    """By id and attempt, the names of the files that are missing or differ. Most have none."""
    relays: list = field(default_factory=list)
    notes: dict = field(default_factory=dict)
    """The journal's, with the numbers of their lines."""
    stranded: list = field(default_factory=list)

    @cached_property
    def _started(self):
        return {(run.task_id, run.attempt) for run in self.runs}

    def attempt(self, run):
        attempts = self.tasks[run.task_id].attempts if run.task_id in self.tasks else ()
        return next((one for one in attempts if one.number == run.attempt), None)

    def was_cancelled(self, task_id):
        return task_id.partition("[")[0] in self.cancel_replies

    def lost_a_bot(self, task, attempt):
        """Whether a fault took away one of its bots, after it was leased and before its result."""
        # An attempt's own end is its command's, and the result may have been on its way for long.
        later = task.attempts[attempt.number :]
        end = _seconds(later[0].start_time if later else task.end_time)
        # A claim can commit long after its bot died, and so can the last claim of a gang.
        is_plain = (task.id, attempt.number) in self._started and len(attempt.allocation.hosts) == 1
        start = _seconds(attempt.start_time if is_plain else attempt.queue_time)
        return any(
            began <= end and start <= ended
            for share in attempt.allocation.hosts
            for began, ended in self.bot_outages.get(share.host, ())
        )


def _seconds(time):
    return time.ToNanoseconds() / 1e9


def _story(task):
    attempts = ", ".join(Attempt.State.Name(attempt.state) for attempt in task.attempts)
    return f"{task.id} is {Task.State.Name(task.state)} after [{attempts}] {task.message}".strip()


def nothing_is_lost(evidence):
    for task_id in evidence.orders.keys() - evidence.tasks.keys():
        yield f"{task_id} was acknowledged and is gone"
    for task_id in evidence.tasks.keys() - evidence.orders.keys():
        yield f"{task_id} was never acknowledged, so a repeated submit made a second task"
    finished = {(run.task_id, run.attempt) for run in evidence.runs if run.finished}
    for task_id in evidence.orders.keys() & evidence.tasks.keys():
        task, order = evidence.tasks[task_id], evidence.orders[task_id]
        ending = (task.state, task.end_time.ToNanoseconds())
        if task.state < Task.SUCCEEDED:
            yield f"it never ended: {_story(task)}"
        elif evidence.first_seen_ended.get(task_id, ending) != ending:
            yield f"it ended twice: {_story(task)}"
        elif not order.elements and not _ended_rightly(evidence, task, order):
            yield f"it has the wrong end, with {order.retries} retries: {_story(task)}"
        for attempt in task.attempts:
            if attempt.state in _EXITED and (task_id, attempt.number) not in finished:
                yield f"attempt {attempt.number} has a result and never finished: {_story(task)}"


def _ended_rightly(evidence, task, order):
    spent = [attempt for attempt in task.attempts if attempt.state not in _SPEND_NO_RETRY]
    if len(spent) > order.retries + 1 or any(one.state == Attempt.SUCCEEDED for one in spent[:-1]):
        return False
    if task.state == Task.CANCELLED:
        return evidence.was_cancelled(task.id)
    if not spent or Task.State.Name(task.state) != Attempt.State.Name(spent[-1].state):
        return False
    if task.state == Task.SUCCEEDED:
        return spent[-1].number > order.failing
    return len(spent) == order.retries + 1 or evidence.was_cancelled(task.id)


def nothing_starts_twice(evidence):
    starts = Counter((run.task_id, run.attempt, run.rank) for run in evidence.runs)
    for (task_id, attempt, rank), count in starts.items():
        if count > 1:
            yield f"attempt {attempt} of {task_id} started {count} times on rank {rank}"
    for run in evidence.runs:
        reply = evidence.cancel_replies.get(run.task_id)
        if reply and run.attempt > len(reply.attempts):
            yield f"attempt {run.attempt} of {run.task_id} started after the task was cancelled"
        elif not evidence.attempt(run):
            yield f"attempt {run.attempt} of {run.task_id} started, and the farm has no record"


def peaks(evidence):
    """For each thing that has a cap: the most that commands used at once, and the cap."""
    changes, caps = defaultdict(list), {}
    for run in evidence.runs:
        for name, amount, cap in _uses(evidence, run):
            caps[name] = cap
            changes[name] += [(run.first, amount), (run.last + 0.5, -amount)]
    found = {}
    for name, steps in changes.items():
        used = peak = 0
        for _, amount in sorted(steps):
            used += amount
            peak = max(peak, used)
        found[name] = (peak, caps[name])
    return found


def _uses(evidence, run):
    yield f"slots of {run.host}", run.slots, evidence.slots
    order = evidence.orders.get(run.task_id)
    if order and order.licensed:
        yield "licences", 1, workload.LICENCES
    if not order:
        return
    if order.options.get("queue") == "limited":
        yield "the limit", 1, workload.LIMITED_TASKS
    if order.options.get("queue") == "rationed":
        yield "the quota", run.slots, workload.QUOTA_SLOTS
    if order.throttled:
        yield f"the throttle of {run.task_id.partition('[')[0]}", 1, workload.THROTTLE


def nothing_is_over_committed(evidence):
    for name, (peak, cap) in peaks(evidence).items():
        if peak > cap:
            yield f"{name}: {peak} in use at once, of {cap}"


def servers_cost_no_command(evidence):
    for task in evidence.tasks.values():
        for attempt in task.attempts:
            if attempt.state in _EXITED or evidence.lost_a_bot(task, attempt):
                continue
            if attempt.state == Attempt.SETUP_FAILED and "No space left" in attempt.message:
                continue
            if attempt.state != Attempt.CANCELLED or not evidence.was_cancelled(task.id):
                yield (
                    f"attempt {attempt.number} on {attempt.bot} lost no bot, yet: "
                    f"{attempt.message}; {_story(task)}"
                )
    for task_id, number in evidence.outputs:
        if task_id in evidence.tasks and _succeeded(evidence.tasks[task_id], number):
            yield from _wrong_output(evidence, task_id, number)


def _succeeded(task, number):
    return any(one.number == number and one.state == Attempt.SUCCEEDED for one in task.attempts)


def _wrong_output(evidence, task_id, number):
    found = evidence.outputs[task_id, number]
    if found != (wanted := evidence.orders[task_id].output(task_id, number)):
        sizes = [sum(map(len, streams)) for streams in (found, wanted)]
        yield f"attempt {number} of {task_id} has wrong output: {sizes[0]} B of {sizes[1]}"


def no_result_is_lost(evidence):
    """Whatever became of its bot, a command that reached its end has its whole result."""
    for run in evidence.runs:
        order, attempt = evidence.orders.get(run.task_id), evidence.attempt(run)
        # The ranks of one attempt have a single exit code between them.
        if not (run.finished and order and attempt) or order.options.get("launch") == "all":
            continue
        if not attempt.HasField("exit_code"):
            story = _story(evidence.tasks[run.task_id])
            yield f"attempt {run.attempt} ran to its end, and has no exit code: {story}"
        elif (run.task_id, run.attempt) in evidence.outputs:
            yield from _wrong_output(evidence, run.task_id, run.attempt)
        # A command that is stopped between its last line and its exit collects nothing.
        has_exited = attempt.state in _EXITED or "came later" in attempt.message
        if has_exited and (names := evidence.wrong_files.get((run.task_id, run.attempt))):
            yield f"attempt {run.attempt} of {run.task_id} has wrong or missing files: {names}"


def suspended_commands_stand_still(evidence):
    for run in evidence.runs:
        # A write that was under way when the signal came still ends.
        if run.signs_while_suspended > 1:
            signs = f"{run.signs_while_suspended} signs of life"
            yield f"attempt {run.attempt} of {run.task_id} gave {signs} while it was suspended"


def relays_tell_the_truth(evidence):
    for relay in evidence.relays:
        sizes = f"{len(relay.arrived)} B of {len(relay.wanted)}"
        has_failed = relay.error or relay.exit_code
        if not relay.wanted.startswith(relay.arrived):
            yield f"a relay to {relay.task_id} brought wrong bytes, {sizes}"
        elif not has_failed and not relay.is_whole:
            yield f"a relay to {relay.task_id} ended with {relay.exit_code} after {sizes}"


def unclaimed_on_killed_bots(evidence):
    """The leases ahead whose turn had not come when their bot froze, each with its restart."""
    first_ends = {}
    for run in evidence.runs:
        if run.finished:
            first_ends.setdefault((run.task_id, run.host), run.last)
    return [
        (lease, one.restarted_at)
        for one in evidence.stranded
        for lease in one.leases
        if first_ends.get((lease.behind, lease.bot), math.inf) > evidence.notes[one.note][0]
        # On a full disk, a task with files gives way without having run.
        and not evidence.orders[lease.behind].has_files
    ]


def waiting_ahead_costs_nothing(evidence):
    """With no attempt on the killed bot, the task has spent no retry. Promise 1 covers its end."""
    for lease, restarted_at in unclaimed_on_killed_bots(evidence):
        task = evidence.tasks[lease.task_id]
        for attempt in task.attempts:
            if attempt.bot == lease.bot and _seconds(attempt.start_time) < restarted_at:
                yield f"it was claimed while it waited behind {lease.behind}: {_story(task)}"


PROMISES = {
    "promise 1": nothing_is_lost,
    "promise 2": nothing_starts_twice,
    "promise 3": nothing_is_over_committed,
    "promise 4": servers_cost_no_command,
    "promise 5": no_result_is_lost,
    "leases ahead": waiting_ahead_costs_nothing,
    "suspension": suspended_commands_stand_still,
    "relays": relays_tell_the_truth,
}
