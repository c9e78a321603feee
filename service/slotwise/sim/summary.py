"""The figures of one run, as a table and as JSON."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NamedTuple

from slotwise.common.units import format_duration
from slotwise.sim.tally import Figures, Tally

ALL = "(all)"


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[str]]


def _wait(seconds: float | None, figures: Figures) -> str:
    if seconds is None:
        return "never" if figures.tasks else "-"
    return format_duration(seconds)


def _slowdown(figures: Figures) -> str:
    return "-" if figures.mean_bounded_slowdown is None else f"{figures.mean_bounded_slowdown:.2f}"


COLUMNS: dict[str, Callable[[Figures], str]] = {
    "TASKS": lambda figures: f"{figures.tasks:,}",
    "STARTED": lambda figures: f"{figures.started:,}",
    "MEAN WAIT": lambda figures: _wait(figures.mean_wait, figures),
    "MAX WAIT": lambda figures: _wait(figures.max_wait, figures),
    "SLOWDOWN": _slowdown,
    "UTILIZATION": lambda figures: f"{figures.utilization:.1%}",
    "EVICTIONS": lambda figures: f"{figures.evictions:,}",
}


def summary_table(tally: Tally) -> Table:
    """A row for each queue."""
    rows = list(tally.figures_by(lambda entry: entry.queue).items())
    if len(rows) != 1:
        rows.append((ALL, tally.figures()))
    return Table(
        ["QUEUE", *COLUMNS],
        [[queue, *(show(figures) for show in COLUMNS.values())] for queue, figures in rows],
    )


def summary_json(tally: Tally) -> dict[str, Any]:
    def by(key: Callable[[Any], str]) -> dict[str, Any]:
        return {name: asdict(figures) for name, figures in tally.figures_by(key).items()}

    groups = {"queues": by(lambda entry: entry.queue), "users": by(lambda entry: entry.user)}
    return asdict(tally.figures()) | groups
