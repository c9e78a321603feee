"""Bills: what was reserved and used in a period, by group."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp

from slotwise.common.errors import quoted
from slotwise.db.database import Database
from slotwise.server.checks import check_count, check_duration
from slotwise.server.errors import invalid
from slotwise.server.tokens import Caller
from slotwise.server.turns import in_slices
from slotwise.tasks.store.rates import Rates, rates_of
from slotwise.tasks.store.rows import seconds_of, set_time
from slotwise.tasks.store.usage import COLUMNS, read_clock, read_use
from slotwise.v1.admin_pb2 import GetUsageRequest, Usage
from slotwise.v1.stored_pb2 import Claims

MAX_SPLITS = 1000
MAX_ROWS = 100_000
_DEFAULT_SECONDS = 30 * 86400
_DEFAULT_GROUPS = ("user", "queue")
_YEAR_9000 = 221_845_392_000
_HOUR = 3600


async def report_usage(database: Database, request: GetUsageRequest, caller: Caller) -> Usage:
    by = list(dict.fromkeys(request.by or _DEFAULT_GROUPS))
    for key in by:
        if key not in COLUMNS:
            raise invalid("by", f"use {', '.join(COLUMNS)}, not {quoted(key)}")
    edges = _edges(request, await read_clock(database))
    stored = await read_use(database, edges, by, caller.namespaces, MAX_ROWS + 1)
    _check_size(len(stored.ended))
    bill = _Bill(edges, by)
    async for sums in in_slices(stored.ended):
        row = bill.row(sums, sums.part)
        row.attempts += sums.attempts
        amounts = Rates(*(getattr(sums, name) for name in Rates._fields))
        _add(row, amounts, 1 / _HOUR)
        _add_licences(row, sums.licences or {}, sums.seconds / _HOUR)
    async for running in in_slices(stored.running):
        bill.add_running(running, stored.now)
    return Usage(rows=[bill.rows[key] for key in sorted(bill.rows)])


def _edges(request: GetUsageRequest, now: float) -> list[float]:
    """The period's start, the times that split it, and its end."""
    check_duration(request.since, "since")
    check_count(request.split_times, MAX_SPLITS, "split_times")
    # Nothing has run in the future, so a late end stands for the moment of reading.
    end = _seconds(request.end_time, "end_time") if request.HasField("end_time") else _YEAR_9000
    if not request.HasField("start_time"):
        start = now - (seconds_of(request.since) or _DEFAULT_SECONDS)
    elif request.HasField("since"):
        raise invalid("since", "give either it or start_time")
    else:
        start = _seconds(request.start_time, "start_time")
    if end <= start:
        raise invalid("end_time", "the period must end after it starts")
    edges = [max(start, 0), *(_seconds(one, "split_times") for one in request.split_times), end]
    if any(later <= earlier for earlier, later in pairwise(edges)):
        raise invalid("split_times", "they must rise, and lie inside the period")
    return [float(edge) for edge in edges]


def _seconds(time: Timestamp, field: str) -> float:
    if not 0 <= time.seconds < _YEAR_9000:
        raise invalid(field, "it must be from the year 1970 to 8999")
    return seconds_of(time)


def _check_size(rows: int) -> None:
    if rows > MAX_ROWS:
        raise invalid("by", f"it gives over {MAX_ROWS:,} rows; ask for fewer groups or less time")


class _Bill:
    """The rows so far. Part 1 of the period lies between the first two edges."""

    def __init__(self, edges: Sequence[float], by: Sequence[str]) -> None:
        self._edges, self._by = edges, by
        self.rows: dict[tuple[int, tuple[str, ...]], Usage.Row] = {}

    def row(self, whose: Any, part: int) -> Usage.Row:
        names = {key: getattr(whose, key) for key in self._by}
        key = (part, tuple(names.values()))
        if key not in self.rows:
            self.rows[key] = Usage.Row(**names)
            set_time(self.rows[key].start_time, self._edges[part - 1])
            _check_size(len(self.rows))
        return self.rows[key]

    def add_running(self, running: Any, now: float) -> None:
        attempt = Claims.FromString(running.claims).attempt
        began, edges, rates = seconds_of(attempt.start_time), self._edges, rates_of(attempt)
        for part in range(max(1, bisect_right(edges, began)), len(edges)):
            hours = (min(now, edges[part]) - max(began, edges[part - 1])) / _HOUR
            if hours <= 0:
                break
            row = self.row(running, part)
            row.attempts += now <= edges[part]
            _add(row, rates, hours)
            _add_licences(row, attempt.allocation.shared, hours)


def _add(row: Usage.Row, rates: Rates, hours: float) -> None:
    row.slot_hours += rates.slots * hours
    row.cpu_hours += rates.cpus * hours
    row.gpu_hours += rates.gpus * hours
    row.memory_gib_hours += rates.memory_mib / 1024 * hours
    row.idle_slot_hours += rates.idle_slots * hours
    row.idle_memory_gib_hours += rates.idle_memory_mib / 1024 * hours


def _add_licences(row: Usage.Row, licences: Mapping[str, int], hours: float) -> None:
    for name, count in licences.items():
        row.licence_hours[name] += count * hours
