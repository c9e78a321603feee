"""Reading what the farm has, once it has healed and drained."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from slotwise.client import task_filter
from tests.faults.promises import Evidence

_CALLS_AT_ONCE = 6


def gather(client, workload, runs, **more):
    def elements(array_id):
        return list(client.list_tasks(task_filter(array=array_id)))

    def output(key):
        return client.read_output(key[0], attempt=key[1])

    def wrong_files(key):
        with tempfile.TemporaryDirectory() as folder:
            paths = client.fetch(tasks[key[0]], folder, attempt=key[1])
            found = {path.name: path.read_bytes() for path in paths}
        return sorted({name for name, _ in found.items() ^ orders[key[0]].files(*key).items()})

    orders = dict(workload.acknowledged)
    tasks = {task.id: task for task in client.list_tasks()}
    arrays = [one for one, order in orders.items() if order.elements and one in tasks]
    with ThreadPoolExecutor(_CALLS_AT_ONCE) as threads:
        for array_id, listed in zip(arrays, threads.map(elements, arrays), strict=True):
            element, count = replace(orders[array_id], elements=0), orders[array_id].elements
            orders |= {f"{array_id}[{index + 1}]": element for index in range(count)}
            tasks |= {task.id: task for task in listed}
        finished = {
            (run.task_id, run.attempt): orders[run.task_id]
            for run in runs
            if run.finished and run.task_id in orders and run.task_id in tasks
            if run.attempt <= len(tasks[run.task_id].attempts)
        }
        printing = [key for key, order in finished.items() if order.lines]
        collecting = [key for key, order in finished.items() if order.has_files]
        return Evidence(
            orders=orders,
            tasks=tasks,
            runs=runs,
            cancel_replies=workload.cancel_replies,
            first_seen_ended=workload.first_seen_ended,
            outputs=dict(zip(printing, threads.map(output, printing), strict=True)),
            wrong_files=dict(zip(collecting, threads.map(wrong_files, collecting), strict=True)),
            **more,
        )


def logged_errors(farm):
    """An outage is worth a warning. An error is a dead letter, or a fault in the code."""
    for role in farm.roles:
        for line in role.output().splitlines():
            if line.startswith("Traceback"):
                yield f"{role.name} printed a traceback"
            elif '"error"' in line:
                # A line may have been cut short by a kill.
                with suppress(json.JSONDecodeError):
                    if (entry := json.loads(line))["level"] == "error":
                        cause = entry.get("exception", "").strip().rpartition("\n")[2]
                        yield f"{role.name}: {entry['event']} {cause}"
