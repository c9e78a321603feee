"""Counters and logs of how items ended."""

import collections
import time
from collections.abc import Sequence

import structlog
from prometheus_client import Counter

from slotwise.common.ids import format_task_id
from slotwise.pushqueue.outcomes import Item, Outcome, Verdict

log = structlog.get_logger()

ITEMS = Counter(
    "slotwise_push_items",
    "Push-queue items handled",
    ["handler", "outcome", "code"],
)
REPAIRS = Counter("slotwise_sweeper_repairs", "Tasks that the sweeper had to move on", ["action"])

_WARNING_INTERVAL_SECONDS = 10.0


class Warnings:
    """A log that writes each sort of warning now and then, with how often it occurred."""

    def __init__(self) -> None:
        self._quiet_until: dict[tuple[str, str, str], float] = {}
        self._occurrences: collections.Counter[tuple[str, str, str]] = collections.Counter()

    def warn(self, event: str, *, pool: str, code: str, **details: object) -> None:
        sort = (event, pool, code)
        self._occurrences[sort] += 1
        now = time.monotonic()
        if self._quiet_until.get(sort, now) <= now:
            self._quiet_until[sort] = now + _WARNING_INTERVAL_SECONDS
            log.warning(event, pool=pool, code=code, times=self._occurrences.pop(sort), **details)


def report(items: list[Item], verdicts: Sequence[Verdict], warnings: Warnings) -> None:
    """Counts and logs the verdicts on items of one kind."""
    kind = items[0].kind
    for verdict, count in collections.Counter(verdicts).items():
        ITEMS.labels(kind, verdict.outcome, verdict.code).inc(count)
    for item, verdict in zip(items, verdicts, strict=True):
        if verdict.outcome is Outcome.TRANSIENT:
            event = f"an item will be tried again: {kind}"
            warnings.warn(event, pool=item.pool, code=verdict.code, **_details(item, verdict))
        elif verdict.outcome is Outcome.FATAL:
            event = f"an item is now a dead letter: {kind}"
            log.error(event, pool=item.pool, code=verdict.code, **_details(item, verdict))


def _details(item: Item, verdict: Verdict) -> dict[str, object]:
    return {
        "task_id": None if item.task_key is None else format_task_id(item.task_key),
        "reservation_id": item.reservation_id,
        "tries": item.tries,
        "error": verdict.message,
    }
