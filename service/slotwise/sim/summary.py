"""The figures of one run, or of two side by side, as a table and as JSON."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from slotwise.common.units import format_duration
from slotwise.sim.tally import Figures, Tally

ALL_QUEUES = "(all)"

_COLUMNS: dict[str, Callable[[Figures], str]] = {
    "TASKS": lambda figures: f"{figures.tasks:,}",
    "STARTED": lambda figures: f"{figures.started:,}",
    "MEAN WAIT": lambda figures: format_duration(figures.mean_wait),
    "MAX WAIT": lambda figures: format_duration(figures.max_wait),
    "SLOWDOWN": lambda figures: f"{figures.mean_bounded_slowdown:.2f}",
    "UTILIZATION": lambda figures: f"{figures.utilization:.1%}",
    "EVICTIONS": lambda figures: f"{figures.evictions:,}",
}


def summary_table(runs: Mapping[str, Tally]) -> tuple[list[str], list[list[str]]]:
    """Headings, and a row for each queue. With two runs each cell reads `first -> second`."""
    by_queue = [tally.figures_by_queue() for tally in runs.values()]
    queues = sorted({queue for figures in by_queue for queue in figures})
    rows = [_row(queue, [figures.get(queue) for figures in by_queue]) for queue in queues]
    if len(queues) != 1:
        rows.append(_row(ALL_QUEUES, [tally.figures() for tally in runs.values()]))
    return ["QUEUE", *_COLUMNS], rows


def _row(queue: str, runs: list[Figures | None]) -> list[str]:
    cells = [" -> ".join(show(run) if run else "-" for run in runs) for show in _COLUMNS.values()]
    return [queue, *cells]


def summary_json(tally: Tally) -> dict[str, Any]:
    queues = {queue: asdict(figures) for queue, figures in tally.figures_by_queue().items()}
    return {**asdict(tally.figures()), "queues": queues}
