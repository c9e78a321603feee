"""One run of the fault suite: load and faults, then healing, draining and the checks."""

import json
import shutil
import signal
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import dataclass, field, replace
from random import Random
from subprocess import TimeoutExpired

from google.protobuf.empty_pb2 import Empty

from slotwise.client import Client, task_filter
from slotwise.v1.pools_pb2 import ApplyFarmRequest, GetPoolUsageRequest
from slotwise.v1.task_pb2 import Attempt, Task
from tests.faults import faults, promises
from tests.faults.journal import Journal
from tests.faults.rig import running_rig
from tests.faults.workload import FARM_FILE, Workload, plan_rounds

_SLOTS = 12
_STUCK_SECONDS = 90
"""A healed farm whose backlog stands still for this long has failed to drain."""
_SLOW_COMMAND_SECONDS = 1800
_MAX_AUDIT_REST_SECONDS = 10
_EXAMPLES = 5


@dataclass
class Report:
    figures: dict = field(default_factory=dict)
    violations: dict = field(default_factory=dict)
    """What breaks each check. Empty for one that holds."""

    @property
    def failures(self):
        return {name: found for name, found in self.violations.items() if found}

    def __str__(self):
        lines = [f"{name}: {_spelled(value)}" for name, value in self.figures.items()]
        for name, found in self.violations.items():
            lines.append(f"{name}: BROKEN, {len(found):,} times" if found else f"{name}: holds")
            lines += [f"    {one}" for one in found[:_EXAMPLES]]
        return "\n".join(lines)


def _spelled(value):
    if isinstance(value, dict):
        return ", ".join(f"{name} {_spelled(one)}" for name, one in sorted(value.items()))
    return f"{value:,}" if isinstance(value, int) else value


def run_suite(
    *,
    tasks,
    fault_count,
    seed,
    gap_seconds,
    kinds=faults.KINDS,
    say=print,
    keep=None,
    recording=True,
):
    """`keep` is a folder for the logs, the journal and the recording."""
    plan = faults.plan_faults(Random(seed), fault_count, gap_seconds, kinds)
    seconds = max(fault.end_seconds for fault in plan)
    rounds = plan_rounds(Random(seed), tasks, seconds)
    sizes = {"apis": faults.APIS, "backends": faults.BACKENDS, "workers": faults.WORKERS}
    settings = faults.SETTINGS | {"SLOTWISE_RECORDING": str(recording)}
    with (
        running_rig(**sizes, bots=faults.BOTS, slots=_SLOTS, settings=settings) as rig,
        Client(rig.server, rig.farm.admin_token, retry_seconds=_SLOW_COMMAND_SECONDS) as client,
    ):
        try:
            return _run(rig, client, plan, rounds, say, recording)
        finally:
            if keep:
                for path in (*rig.farm.folder.glob("*.*"), rig.postgres.log):
                    shutil.copy(path, keep)


def _run(rig, client, plan, rounds, say, recording):
    farm, report = rig.farm, Report()
    farm.client().pools.ApplyFarm(ApplyFarmRequest(text=FARM_FILE))
    journal = Journal(farm.folder / "journal.txt")
    workload = Workload(client, journal, rounds)
    injector = faults.Injector(rig, journal, plan, say)

    began = time.monotonic()
    following = _in_background(workload.follow)
    submitting = [_in_background(workload.submit), _in_background(workload.cancel)]
    has_healed = threading.Event()
    auditing = _in_background(lambda: _audit(client, has_healed))
    _finish(list(map(_in_background, injector.jobs())))
    has_healed.set()
    journal.note("healed")
    healed = time.monotonic()
    say("healed; draining")
    farm.wait_ready()
    _finish(submitting)
    report.violations["drain"] = _drain(farm.client())
    drained = time.monotonic()
    if not report.failures:
        following.result(_STUCK_SECONDS)

    # A bot that is told to leave first delivers the results that nothing waits for any more.
    unclean_exits = list(_stop_all(farm, "bot"))
    runs, notes = journal.read()
    evidence = _gather(farm.client(), workload, runs, injector.bot_outages)
    for name, promise in promises.PROMISES.items():
        report.violations[name] = sorted(promise(evidence))
    audits, report.violations["check under faults"] = auditing.result()
    report.violations["slotwise check"] = _complaints(farm, "check")
    if recording:
        exporting = _complaints(farm, "record", "--output", "run.rec")
        replaying = exporting or _complaints(farm, "replay", "run.rec", "--verify")
        report.violations["replay --verify"] = replaying
    ((terms,),) = farm.sql("SELECT epoch FROM leader")
    report.violations["SIGTERM"] = [*unclean_exits, *_stop_all(farm, "worker", "backend", "api")]
    report.violations["logs"] = list(_logged_errors(farm))

    report.figures = _figures(evidence, notes["healed"][0]) | {
        "faults": injector.injected.total(),
        "faults by kind": dict(injector.injected),
        "checks under faults": audits,
        "leaders' terms": terms,
        "seconds of faults": round(healed - began),
        "seconds to drain": round(drained - healed),
    }
    return report


def _in_background(job):
    """On a thread that nobody has to wait for, since a broken farm may never answer it."""
    future = Future()

    def run():
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _finish(futures):
    for future in wait(futures, return_when=FIRST_EXCEPTION).done:
        future.result()


def _audit(client, has_healed):
    """The invariants hold at every moment, and a farm can repair some damage before the end."""
    count, found, rest_seconds = 0, {}, 0
    while not has_healed.wait(rest_seconds):
        began = time.monotonic()
        for invariant in client.admin.CheckState(Empty()).invariants:
            found |= {f"{invariant.name}: {one}": None for one in invariant.violations}
        count += 1
        rest_seconds = min(1 + 3 * (time.monotonic() - began), _MAX_AUDIT_REST_SECONDS)
    return count, list(found)


def _drain(client):
    """Waits until nothing is unfinished and all usage is zero. Returns what is left instead."""
    before, since = None, time.monotonic()
    while left := _leftovers(client):
        if left != before:
            before, since = left, time.monotonic()
        if time.monotonic() - since > _STUCK_SECONDS:
            break
        time.sleep(0.5)
    return [f"{name}: {amount}" for name, amount in left.items()]


def _leftovers(client):
    status = client.admin.GetStatus(Empty())
    usage = client.pools.GetPoolUsage(GetPoolUsageRequest())
    amounts = {f"{state} tasks": count for state, count in status.tasks.items()}
    amounts["push-queue items"] = status.push_queue_items
    amounts |= {f"{name} in use": used for name, used in usage.used.items()}
    amounts |= {f"{one.name} in use": one.used for one in (*usage.shared, *usage.limits)}
    for queue in usage.queues:
        amounts[f"reservations in {queue.name}"] = queue.pending + queue.running
        amounts[f"quota in use in {queue.name}"] = sum(queue.used.values())
    return {name: amount for name, amount in amounts.items() if amount}


def _gather(client, workload, runs, bot_outages):
    orders = dict(workload.acknowledged)
    tasks = {task.id: task for task in client.list_tasks()}
    for array_id, order in workload.acknowledged.items():
        if order.elements and array_id in tasks:
            element = replace(order, elements=0)
            orders |= {f"{array_id}[{index + 1}]": element for index in range(order.elements)}
            tasks |= {task.id: task for task in client.list_tasks(task_filter(array=array_id))}
    finished = {(run.task_id, run.attempt) for run in runs if run.finished}
    outputs = {
        (task_id, attempt.number): client.read_output(task_id, attempt=attempt.number)
        for task_id, task in tasks.items()
        for attempt in task.attempts
        if task_id in orders and orders[task_id].lines and (task_id, attempt.number) in finished
    }
    return promises.Evidence(
        orders=orders,
        tasks=tasks,
        runs=runs,
        cancel_replies=workload.cancel_replies,
        first_seen_ended=workload.first_seen_ended,
        bot_outages=bot_outages,
        outputs=outputs,
        slots=_SLOTS,
    )


def _complaints(farm, *arguments):
    done = farm.cli(*arguments, check=False, timeout=_SLOW_COMMAND_SECONDS)
    lines = (done.stdout + done.stderr).splitlines()
    found = [line for line in lines if not line.startswith("ok")]
    return found or [f"it exited with {done.returncode}"] if done.returncode else []


def _stop_all(farm, *kinds):
    for kind in kinds:
        for role in farm.all(kind):
            role.send(signal.SIGTERM)
        for role in farm.all(kind):
            try:
                if code := role.process.wait(_STUCK_SECONDS):
                    yield f"{role.name} exited with {code}"
            except TimeoutExpired:
                yield f"{role.name} did not exit"


def _logged_errors(farm):
    """An outage is worth a warning. An error is a dead letter, or a fault in the code."""
    for role in farm.roles:
        for line in role.output().splitlines():
            if line.startswith("Traceback"):
                yield f"{role.name} printed a traceback"
            elif line.startswith("{") and (entry := json.loads(line))["level"] == "error":
                cause = entry.get("exception", "").strip().rpartition("\n")[2]
                yield f"{role.name}: {entry['event']} {cause}"


def _figures(evidence, healed_line):
    tasks = [task for task in evidence.tasks.values() if not task.array_counts]
    attempts = [attempt for task in tasks for attempt in task.attempts]
    peaks = promises.peaks(evidence)
    return {
        "tasks": len(tasks),
        "tasks by state": dict(Counter(Task.State.Name(task.state) for task in tasks)),
        "attempts by state": dict(Counter(Attempt.State.Name(one.state) for one in attempts)),
        "commands started": len(evidence.runs),
        "commands started before the last fault healed": sum(
            run.first < healed_line for run in evidence.runs
        ),
        "cancelled while pending": sum(
            not (reply.attempts or reply.array_counts) for reply in evidence.cancel_replies.values()
        ),
        "results that came late": sum("came later" in one.message for one in attempts),
        "outputs compared": len(evidence.outputs),
        "most in use at once": {
            name: f"{peak} of {cap}"
            for name, (peak, cap) in peaks.items()
            if "throttle" not in name
        },
    }
