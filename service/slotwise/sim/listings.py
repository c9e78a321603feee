"""The core's state as the tables that the replay prompt prints."""

import fnmatch
from collections.abc import Iterator, Mapping, Sequence

from slotwise.common.units import format_amount, format_duration
from slotwise.recording.narrator import name_of
from slotwise.scheduler.core import Core
from slotwise.scheduler.model.views import JobView

Rows = Iterator[Sequence[object]]
"""The headings, then the rows."""


def tasks(core: Core, pattern: str) -> Rows:
    """Those whose name, state, queue, user or reason matches the pattern."""
    yield "TASK", "STATE", "QUEUE", "USER", "WHERE OR WHY"
    for view in core.jobs():
        state = "running" if view.running else "pending"
        cells = (name_of(view.job), state, view.queue, view.job.shape.user)
        if _matches(pattern, *cells, view.why.reason if view.why else ""):
            yield *cells, _where_or_why(view)


def hosts(core: Core, pattern: str) -> Rows:
    yield "HOST", "TASKS", "IN USE", "LABELS"
    for view in core.hosts():
        host = view.host
        if _matches(pattern, host.name):
            labels = " ".join(f"{key}={'|'.join(values)}" for key, values in host.labels.items())
            name = host.name if host.accepting else f"{host.name} (not accepting)"
            yield name, view.jobs, _use(view.used, host.resources), labels


def queues(core: Core, now_ms: int) -> Rows:
    yield "QUEUE", "POLICY", "RUNNING", "PENDING", "OLDEST WAIT", "QUOTA IN USE", "BORROWED"
    for view in core.queues(now_ms):
        yield (
            "  " * view.depth + view.name + (" (stopped)" if view.stopped else ""),
            f"{view.strategy}, {view.order}",
            view.running,
            view.pending,
            format_duration(view.oldest_wait_ms / 1000) if view.pending else "",
            _use(view.used, view.quota),
            ", ".join(f"{name} {format_amount(name, n)}" for name, n in view.borrowed.items() if n),
        )


def limits(core: Core) -> Rows:
    yield "LIMIT", "FOR", "IN USE"
    for view in core.limits():
        use = _use({view.resource: view.used}, {view.resource: view.cap})
        yield view.name, f"{view.per} {view.subject}".strip(), use


def licences(core: Core) -> Rows:
    yield "RESOURCE", "IN USE", "TOTAL"
    for view in core.shared():
        yield view.resource, view.used, view.total


def _matches(pattern: str, *texts: str) -> bool:
    return not pattern or any(
        pattern.lower() == text.lower() or fnmatch.fnmatchcase(text, pattern) for text in texts
    )


def _where_or_why(view: JobView) -> str:
    if view.running:
        return ", ".join(f"{share.host}: {share.slots}" for share in view.running.allocation.hosts)
    return f"{view.why.reason}: {view.why.message}" if view.why else "not tried yet"


def _use(used: Mapping[str, float], totals: Mapping[str, float]) -> str:
    return ", ".join(
        f"{name} {format_amount(name, used.get(name, 0))} of {format_amount(name, total)}"
        for name, total in totals.items()
    )
