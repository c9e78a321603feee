import csv
import io
import json
import random
import sys
from collections import Counter
from datetime import UTC, datetime
from itertools import pairwise

import pytest

from slotwise.cli.commands.usage import _request
from slotwise.client import SlotwiseError, TaskSpec
from slotwise.common.errors import InputError
from slotwise.common.ids import INDEX_BITS
from slotwise.common.times import to_timestamp
from slotwise.tasks.store.rates import Rates, rates_of
from slotwise.v1.admin_pb2 import GetUsageRequest
from slotwise.v1.task_pb2 import Attempt, Task
from tests.support.waiting import wait_until

DAY = 86400
LOGGING = """
import sys, time
began = time.time()
while time.process_time() < 0.1:
    pass
time.sleep(float(sys.argv[1]))
print(began, time.time(), time.process_time())
"""


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


def stamp(time):
    return to_timestamp(datetime.fromtimestamp(time, UTC))


def overlap(began, ended, start, end):
    return max(0, min(ended, end) - max(began, start))


def purge(farm, ids):
    """Has the worker clear these tasks' attempts, as it does after their retention."""
    farm.sql("INSERT INTO purge (task_id) SELECT unnest(%s::bigint[])", ids)
    farm.sql("DELETE FROM task WHERE id = ANY(%s::bigint[])", ids)
    (worker,) = farm.all("worker")
    worker.stop()
    farm.sql("UPDATE chore SET due_at = now() WHERE name = 'delete tasks'")
    worker.start()
    wait_until(lambda: not farm.sql("SELECT 1 FROM purge"))
    left = f"SELECT 1 FROM ended_attempt WHERE key >> {INDEX_BITS} = ANY(%s::bigint[])"
    assert not farm.sql(left, ids)


def test_a_months_bill_agrees_with_the_commands_own_logs(farm):
    """Real commands run for seconds, and then their clock is stretched over 50 days."""
    client = farm.client(farm.token("user", "billed"))
    plan = [("a", 1, 2.0), ("a", 2, 0.7), ("b", 3, 1.5), ("b", 1, 1.0)]
    ids = [
        client.submit(
            TaskSpec(
                [sys.executable, "-S", "-c", LOGGING, str(rest)],
                project=project,
                slots=slots,
                request="rusage[vcs=2:mem=128]",
            )
        )
        for project, slots, rest in plan
    ]
    attempts = [task.attempts[0] for task in client.wait_all(ids)]
    printed = [b"".join(piece.data for piece in client.stream_output(one)) for one in ids]
    logs = [[float(word) for word in line.split()] for line in printed]
    cpu_hours = sum(row["cpu_hours"] for row in farm.json("usage") if row["user"] == "billed")
    assert sum(log[2] for log in logs) * 0.9 <= cpu_hours * 3600
    assert cpu_hours * 3600 == pytest.approx(
        sum(one.cpu_time.ToNanoseconds() for one in attempts) / 1e9, rel=1e-3
    )

    first, last = min(log[0] for log in logs), max(log[1] for log in logs)
    origin, stretch = seconds("2020-11-20T00:00Z"), 50 * DAY / (last - first)
    moved = "to_timestamp(%s + (date_part('epoch', {}) - %s) * %s)".format
    farm.sql(
        f"UPDATE task_result SET started_at = {moved('started_at')}, "
        f"attempt_ended_at = {moved('attempt_ended_at')} "
        "WHERE user_name = 'billed'",
        *(origin, first, stretch) * 2,
    )
    month = seconds("2020-12-01T00:00+05:30"), seconds("2021-01-01T00:00+05:30")
    logged, unseen = Counter(), Counter()
    for (project, slots, _), (began, ended, _), attempt in zip(plan, logs, attempts, strict=True):
        span = (origin + (one - first) * stretch for one in (began, ended))
        hours = overlap(*span, *month) / 3600
        # A command can't log the moments that it takes to start and to exit.
        edges = abs(began - attempt.start_time.ToNanoseconds() / 1e9)
        edges += abs(ended - attempt.end_time.ToNanoseconds() / 1e9)
        for measure, amount in (("slots", slots), ("vcs", 2)):
            logged[project, measure] += amount * hours
            unseen[project, measure] += amount * edges * stretch / 3600

    def bill():
        dates = ["--since", "2020-12-01", "--until", "20210101"]
        rows = farm.json("usage", "--by", "project", *dates, env={"TZ": "IST-5:30"})
        for row in rows:
            assert row["memory_gib_hours"] == pytest.approx(row["slot_hours"] / 8)
        slots = {(row["project"], "slots"): row["slot_hours"] for row in rows}
        return slots | {(row["project"], "vcs"): row["licence_hours"]["vcs"] for row in rows}

    billed = bill()
    assert billed
    for key, hours in logged.items():
        assert billed.get(key, 0) == pytest.approx(hours, abs=unseen[key] + 0.01)
    purge(farm, ids)
    assert bill() == pytest.approx(billed)


def test_attempts_are_split_exactly_before_and_after_they_are_purged(farm):
    chance, start = random.Random(1), seconds("2019-03-01T00:00Z")
    edges = [start + day * DAY for day in range(4)]
    attempts = []
    for number in range(300):
        began = chance.choice([*edges, *(start + chance.uniform(-DAY, 4 * DAY) for _ in range(9))])
        ended = began + chance.choice([1, 60, 900, DAY, chance.uniform(0, 2 * DAY)])
        gpus, licences = chance.choice([0, 0.46, 2]), chance.choice([None, {"vcs": 3}])
        attempts.append([number, chance.choice("ab"), began, ended, gpus, licences])
    farm.sql(
        f"""INSERT INTO attempt (key, number, user_name, queue, namespace, slots, queued_at,
            started_at, ended_at, gpus, licences, detail)
        SELECT 900000::bigint << {INDEX_BITS}, (a->>0)::int, a->>1, 'q', 'chip', 2, now(),
            to_timestamp((a->>2)::float8), to_timestamp((a->>3)::float8), (a->>4)::float8,
            nullif(a->5, 'null'), ''
        FROM jsonb_array_elements(%s::jsonb) AS a""",
        json.dumps(attempts),
    )
    expected = Counter()
    for _, user, began, ended, gpus, licences in attempts:
        for low, high in pairwise(edges):
            hours = overlap(began, ended, low, high) / 3600
            expected[user, low, "slots"] += 2 * hours
            expected[user, low, "gpus"] += gpus * hours
            expected[user, low, "vcs"] += 3 * hours if licences else 0
            expected[user, low, "attempts"] += low < ended <= high

    def bill(token=None):
        first, *splits, last = map(stamp, edges)
        request = GetUsageRequest(by=["user"], start_time=first, end_time=last, split_times=splits)
        return {
            (row.user, row.start_time.seconds, measure): amount
            for row in farm.client(token).admin.GetUsage(request).rows
            for measure, amount in [
                ("slots", row.slot_hours),
                ("gpus", row.gpu_hours),
                ("vcs", row.licence_hours["vcs"]),
                ("attempts", row.attempts),
            ]
        }

    assert bill() == pytest.approx(dict(expected))
    purge(farm, [900000])
    assert bill(farm.token("viewer", namespaces=["chip"])) == pytest.approx(dict(expected))
    assert bill(farm.token("viewer", namespaces=["default"])) == {}


def test_running_work_counts_and_a_name_stays_text_in_csv(farm):
    client, project = farm.client(farm.token("user", "runner")), '=1+2,"x"'
    task = client.submit(TaskSpec(["sleep", "600"], slots=2, project=project))
    wait_until(lambda: client.get(task).state == Task.RUNNING)
    began = client.get(task).start_time.ToNanoseconds() / 1e9
    split = farm.sql("SELECT date_part('epoch', clock_timestamp())")[0][0]
    request = GetUsageRequest(by=["project"], split_times=[stamp(split)])
    before, after = (row for row in client.admin.GetUsage(request).rows if row.project == project)
    printed = farm.cli("usage", "--by", "User, project", "--csv").stdout
    client.cancel(task)
    client.wait(task)

    assert before.slot_hours * 3600 == pytest.approx(2 * (split - began), abs=1e-4)
    assert (before.attempts, after.attempts) == (0, 1) and after.slot_hours > 0
    (row,) = (row for row in csv.DictReader(io.StringIO(printed)) if row["user"] == "runner")
    assert (row["project"], row["attempts"]) == (f"'{project}", "1")


def test_what_is_reserved_but_not_used_is_idle():
    attempt = Attempt(peak_memory_bytes=2**30, end_time={"seconds": 100})
    attempt.allocation.hosts.add(resources={"slots": 4, "mem": 4096, "gpu": 1})
    assert rates_of(attempt) == Rates(4, 1, 4096)
    attempt.cpu_time.seconds = 150
    assert rates_of(attempt) == Rates(4, 1, 4096, cpus=1.5, idle_slots=2.5, idle_memory_mib=3072)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"by": ["user; --"]}, "use project, user, queue, namespace"),
        ({"start_time": stamp(200), "end_time": stamp(100)}, "must end after it starts"),
        ({"split_times": [stamp(100)]}, "inside the period"),
    ],
)
def test_a_bad_request_is_refused(farm, fields, complaint):
    with pytest.raises(SlotwiseError, match=complaint):
        farm.client().admin.GetUsage(GetUsageRequest(**fields))


@pytest.mark.parametrize(
    ("since", "until", "complaint"),
    [
        ("0", None, "--since: it must be above zero"),
        ("2026", None, "--since: '2026' could be a date or seconds"),
        ("2020-01-01", "202612", "--until: '202612' could be a date or seconds"),
        ("30d", "2020-01-01", "--until must be after --since, which is '30d'"),
    ],
)
def test_a_period_that_would_be_misread_is_refused(since, until, complaint):
    with pytest.raises(InputError, match=complaint):
        _request(["user"], since, until)
