"""Giving each kind of item in a batch to its handler."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from traceback import format_exception

from slotwise.common.batching import split_on_failure
from slotwise.db.database import OUTAGE_ERRORS, is_statement_fault
from slotwise.dispatch.calls import CallError
from slotwise.dispatch.reports import Warnings, report
from slotwise.pushqueue.consumer import Handler
from slotwise.pushqueue.items import Kind
from slotwise.pushqueue.outcomes import Item, Outcome, Verdict

HANDLER_SECONDS = 30.0

# Their pool may be gone for good. If it does return, the sweeper sees to its unfinished tasks.
_PERISHABLE = (Kind.CANCEL, Kind.RECONCILE, Kind.RETIME)
_SHELF_LIFE_SECONDS = 7 * 86400


class Dispatcher:
    """The dispatcher gives each item a verdict in time, whatever its handler does."""

    def __init__(self, handlers: Mapping[str, Handler], warnings: Warnings) -> None:
        self._handlers = handlers
        self._warnings = warnings

    async def handle(self, items: list[Item]) -> Sequence[Verdict]:
        by_kind = defaultdict(list)
        for item in items:
            by_kind[item.kind].append(item)
        if len(by_kind) == 1:
            return await self._handle_kind(items)
        judged = await asyncio.gather(*map(self._handle_kind, by_kind.values()))
        remaining = dict(zip(by_kind, map(iter, judged), strict=True))
        return [next(remaining[item.kind]) for item in items]

    async def _handle_kind(self, items: list[Item]) -> Sequence[Verdict]:
        try:
            async with asyncio.timeout(HANDLER_SECONDS):
                verdicts = await split_on_failure(self._try, items, is_statement_fault, _crashed)
        except TimeoutError:
            late = Verdict(Outcome.TRANSIENT, "DEADLINE_EXCEEDED", "the handler ran out of time")
            verdicts = [late] * len(items)
        if items[0].kind in _PERISHABLE:
            verdicts = list(map(_unless_stale, items, verdicts))
        report(items, verdicts, self._warnings)
        return verdicts

    async def _try(self, items: list[Item]) -> Sequence[Verdict]:
        try:
            return await self._handlers[items[0].kind](items)
        except CallError as error:
            return [error.verdict()] * len(items)
        except OUTAGE_ERRORS as error:
            return [Verdict(Outcome.TRANSIENT, "UNAVAILABLE", str(error))] * len(items)


def _crashed(_item: Item, error: Exception) -> Verdict:
    return Verdict(Outcome.TRANSIENT, "UNKNOWN", "".join(format_exception(error, limit=-3)))


def _unless_stale(item: Item, verdict: Verdict) -> Verdict:
    if verdict.outcome is Outcome.TRANSIENT and item.age_seconds > _SHELF_LIFE_SECONDS:
        return verdict._replace(outcome=Outcome.IGNORE)
    return verdict
