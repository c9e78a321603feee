"""What the fault suite submits, and what the farm acknowledged."""

import queue
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random

from slotwise.client.specs import TaskSpec

LICENCES = 5
LIMITED_TASKS = 2
QUOTA_SLOTS = 4
THROTTLE = 2
FARM_FILE = f"""
resources: {{vcs: {{shared: {LICENCES}}}}}
limits: {{few: {{queues: [limited], max: {{tasks: {LIMITED_TASKS}}}}}}}
queues: {{limited: {{}}, rationed: {{quota: {{slots: {QUOTA_SLOTS}}}}}}}
scheduler: {{placement: spread, ready_timeout: 5m, backoff_base: 200ms, max_backoffs: 20}}
"""

_COMMAND = Path(__file__).with_name("command.sh")
_ROUND_SECONDS = 0.25
_TICK_SECONDS = 0.25
_MOST_AT_ONCE = 500
_MOST_UNFINISHED = 8000
"""Past this the submits wait, so that a slow machine does not spend its time on a backlog."""
_VISIT_SECONDS = 8
_INPUT = Random(0).randbytes(300_000)


@dataclass(frozen=True)
class Order:
    """One task or array. See command.sh for `ticks`, `lines` and `failing`."""

    ticks: int = 0
    lines: int = 0
    failing: int = 0
    retries: int = 0
    elements: int = 0
    throttled: bool = False
    licensed: bool = False
    cancel_after_rounds: int | None = None
    follows_another: bool = False
    has_files: bool = False
    visit: str = ""
    """`suspension` or `relay`. The command runs until that is over: see visits.py."""
    options: dict = field(default_factory=dict)

    def spec(self, journal, earlier_id):
        command = ["sh", _COMMAND, journal.path, self.ticks, self.lines, self.failing]
        folder, options = journal.path.parent, dict(self.options)
        if self.ticks:
            # Tasks that last go ahead of any backlog, to be running when the faults come.
            options["priority"] = 50
        if self.has_files:
            command.append("files")
            options |= {"inputs": folder / "input", "collect": "*.out"}
        else:
            command += ["gate"] if self.visit else []
            options["cwd"] = folder
        if self.licensed:
            options["request"] = "rusage[vcs=1]"
        array = f"1-{self.elements}" + (f"%{THROTTLE}" if self.throttled else "")
        return TaskSpec(
            list(map(str, command)),
            retries=self.retries,
            array=array if self.elements else "",
            after_any=[earlier_id] if self.follows_another and earlier_id else [],
            **options,
        )

    def output(self, task_id, attempt):
        ticks = range(self.ticks, 0, -1) if self.lines else ()
        lines = range(1, self.lines + 1)
        stdout = "".join(f"{task_id} {attempt} {tick} {line}\n" for tick in ticks for line in lines)
        return stdout.encode(), "".join(f"{tick}\n" for tick in ticks).encode()

    def files(self, task_id, attempt):
        small = f"{task_id} {attempt}\n".encode()
        return {"small.out": small, "large.out": _INPUT + small}


_GANG = {"slots": 4, "request": "span[ptile=2]"}

# Tasks that last, so that every fault meets some: how often in a second, and how many at once.
_LASTING = (
    (0.3, 6, Order(ticks=2, licensed=True)),
    (0.2, 4, Order(ticks=2, options={"queue": "limited"})),
    (0.2, 4, Order(ticks=2, options={"queue": "rationed", "slots": 2})),
    (0.2, 1, Order(ticks=2, elements=6, throttled=True)),
    (1.5, 1, Order(ticks=16, lines=3)),
    (0.3, 1, Order(ticks=4, lines=3000)),
    (0.6, 1, Order(ticks=4, lines=600, has_files=True)),
    (0.25, 1, Order(ticks=2, lines=3, visit="suspension")),
    (0.3, 1, Order(ticks=2, lines=3, visit="relay")),
    (0.5, 1, Order(ticks=3, options=_GANG | {"launch": "all"})),
    (0.3, 1, Order(ticks=3, lines=3, options=_GANG)),
    (0.5, 1, Order(ticks=12, cancel_after_rounds=4)),
    (0.2, 1, Order(ticks=8, cancel_after_rounds=1, options=_GANG | {"launch": "all"})),
    (0.2, 1, Order(ticks=1, elements=10, cancel_after_rounds=1)),
)
# A run of tasks that outnumber the slots, so that bots are offered leases ahead. For that they go
# before all others, and their request gives them a shape that no lasting task has.
_RUNS_A_SECOND, _RUN_LENGTH = 0.15, 200
_IN_A_RUN = Order(options={"priority": 10, "request": "select[ncores>0]"})
# The rest end at once: their weights.
_BRIEF = (
    (70, Order()),
    (10, Order(failing=1)),
    (5, Order(failing=99)),
    (5, Order(cancel_after_rounds=0)),
    (5, Order(follows_another=True)),
    (2, Order(elements=40)),
)


def plan_rounds(random, tasks, seconds, session_seconds):
    """What to submit in each quarter of a second: at least `tasks` tasks in all."""
    rounds, planned = [], 0
    count = round(seconds / _ROUND_SECONDS)
    weights, brief = zip(*_BRIEF, strict=True)
    # These outlive the session of a bot that is cut off, which is when its licences must be held.
    long_seconds = session_seconds + 10
    long = Order(ticks=round(long_seconds / _TICK_SECONDS), licensed=True)
    lasting = (*_LASTING, (1.75 / long_seconds, 1, long))
    for number in range(count):
        orders = []
        for rate, together, order in lasting:
            lasts_seconds = order.ticks * _TICK_SECONDS + bool(order.visit) * _VISIT_SECONDS
            ends_in_time = lasts_seconds <= (count - number) * _ROUND_SECONDS
            if random.random() < rate * _ROUND_SECONDS and ends_in_time:
                orders += [order] * together
        has_room = planned + _RUN_LENGTH < min(tasks, tasks * number / count + 2 * _RUN_LENGTH)
        if random.random() < _RUNS_A_SECOND * _ROUND_SECONDS and has_room:
            orders += [_IN_A_RUN] * _RUN_LENGTH
        planned += sum(order.elements or 1 for order in orders)
        while planned < tasks * (number + 1) / count:
            orders += random.choices(brief, weights)
            planned += orders[-1].elements or 1
        rounds.append([replace(order, retries=random.choice((0, 1, 2))) for order in orders])
    return rounds


class Workload:
    """`client` goes through the proxy and never gives up. Each job has a thread, or several."""

    def __init__(self, client, rig, rounds):
        self._client, self._rig, self._journal, self._rounds = client, rig, rig.journal, rounds
        (rig.journal.path.parent / "input").write_bytes(_INPUT)
        self._to_cancel, self._to_follow = queue.Queue(), queue.Queue()
        self.to_visit = queue.Queue()
        """Pairs of an id and the kind of its visit, and then None."""
        self.acknowledged = {}
        """The order behind each id that a submit returned."""
        self.task_count = self._may_reach = 0
        self.cancel_replies = {}
        self.first_seen_ended = {}

    def submit(self):
        earlier_id, cancels = "", {}
        try:
            for numbers, orders in self._when_due():
                self._wait_for_room()
                specs = [order.spec(self._journal, earlier_id) for order in orders]
                for task_id, order in zip(self._client.submit_many(specs), orders, strict=True):
                    self._acknowledge(task_id, order)
                    self._to_follow.put(task_id)
                    if order.visit:
                        self.to_visit.put((task_id, order.visit))
                    if order.cancel_after_rounds is not None:
                        due = numbers[-1] + order.cancel_after_rounds
                        cancels.setdefault(due, []).append(task_id)
                    earlier_id = task_id
                for number in numbers:
                    for task_id in cancels.pop(number, ()):
                        self._to_cancel.put(task_id)
        finally:
            for waiting in (self._to_cancel, self._to_follow, self.to_visit):
                waiting.put(None)

    def submit_run(self):
        """For a fault that is about to need leases ahead."""
        ids = self._client.submit_many([_IN_A_RUN.spec(self._journal, "")] * _RUN_LENGTH)
        for task_id in ids:
            self._acknowledge(task_id, _IN_A_RUN)

    def _when_due(self):
        """Yields rounds' numbers and their orders. Those that are overdue go together."""
        began, numbers, orders = time.monotonic(), [], []
        for number, more in enumerate(self._rounds):
            seconds_left = began + number * _ROUND_SECONDS - time.monotonic()
            if numbers and (seconds_left > 0 or len(orders) > _MOST_AT_ONCE):
                yield numbers, orders
                numbers, orders = [], []
                time.sleep(max(0, began + number * _ROUND_SECONDS - time.monotonic()))
            numbers.append(number)
            orders += more
        if numbers:
            yield numbers, orders

    def _wait_for_room(self):
        while self.task_count >= self._may_reach:
            # A submit is still tried while the database is down.
            unfinished = self._rig.count_unfinished() or 0
            if unfinished < _MOST_UNFINISHED:
                self._may_reach = self.task_count + _MOST_AT_ONCE
            else:
                time.sleep(2 * _ROUND_SECONDS)

    def _acknowledge(self, task_id, order):
        assert task_id not in self.acknowledged, f"two tasks have the id {task_id}"
        self.acknowledged[task_id] = order
        self.task_count += order.elements or 1

    def cancel(self):
        for task_id in iter(self._to_cancel.get, None):
            self.cancel_replies[task_id] = self._client.cancel(task_id)
        self._to_cancel.put(None)

    def follow(self):
        """Notes how tasks end while the faults go on, to show later that they stayed that way."""
        while True:
            ids = [self._to_follow.get()]
            ids += [self._to_follow.get() for _ in range(self._to_follow.qsize())]
            for task in self._client.as_completed(filter(None, ids)):
                self.first_seen_ended[task.id] = (task.state, task.end_time.ToNanoseconds())
            if ids[-1] is None:
                return
