"""One self-contained HTML page about a run or a what-if."""

from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined

from slotwise.common.units import format_duration
from slotwise.sim.charts import TIME_STEPS, Axis, Point, Series, averaged, line_chart
from slotwise.sim.findings import HOW_TO_READ, findings_of
from slotwise.sim.summary import summary_table
from slotwise.sim.tally import Level, Tally
from slotwise.sim.whatif import Answer

_POINTS_ACROSS = 240
_CHART_WIDTH = 450
"""Two such charts fit side by side, and one is still legible on a phone."""
_TIME = Axis(format_duration, TIME_STEPS)
_PERCENT = Axis("{:g}%".format, at_least=100)


def render_run(title: str, tally: Tally, notes: Sequence[str] = ()) -> str:
    return _render(title, {"run": tally}, notes, findings=None, summary=summary_table(tally))


def render_what_if(title: str, answer: Answer) -> str:
    runs = {"unchanged": answer.effect.before, "changed": answer.effect.after}
    return _render(
        title, runs, answer.assumptions, findings=findings_of(answer), how_to_read=HOW_TO_READ
    )


def _render(title: str, runs: Mapping[str, Tally], notes: Sequence[str], **parts: Any) -> str:
    levels = {name: tally.levels() for name, tally in runs.items()}
    origin_ms = min((one[0].time_ms for one in levels.values() if one), default=0)

    def over_time(value: Callable[[Level], float]) -> list[Series]:
        return [Series(name, _outline(one, value, origin_ms)) for name, one in levels.items()]

    use = over_time(lambda level: 100 * level.busy / max(level.capacity, level.busy, 1))
    backlog = over_time(lambda level: level.pending)
    waits = [Series(name, _wait_percentiles(tally)) for name, tally in runs.items()]
    charts = [
        ("Utilization", "Slots in use, from the first arrival on.", use, _TIME, _PERCENT),
        ("Backlog", "Tasks that are waiting.", backlog, _TIME, Axis(at_least=5)),
        (
            "Waits",
            "From the shortest to the longest. The line stops short if some tasks never start.",
            waits,
            _PERCENT,
            _TIME,
        ),
    ]
    source = files("slotwise.sim").joinpath("report.html").read_text(encoding="utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(source)
    return template.render(
        title=title,
        **parts,
        notes=notes,
        charts=[
            (name, caption, line_chart(name, series, x=x, y=y, width=_CHART_WIDTH))
            for name, caption, series, x, y in charts
        ],
    )


def _outline(levels: list[Level], value: Callable[[Level], float], origin_ms: int) -> list[Point]:
    steps = [((level.time_ms - origin_ms) / 1000, value(level)) for level in levels]
    return averaged(steps[:-1], steps[-1][0], _POINTS_ACROSS) if steps else []


def _wait_percentiles(tally: Tally) -> list[Point]:
    tasks = tally.tasks.values()
    waits = sorted(one.waited_ms / 1000 for one in tasks if one.started and one.counted)
    percent = 100 * len(waits) / (sum(one.counted for one in tasks) or 1)
    if len(waits) <= _POINTS_ACROSS:
        steps = [(percent * position / len(waits), wait) for position, wait in enumerate(waits)]
        return averaged(steps, percent, _POINTS_ACROSS)
    return [
        (percent * step / _POINTS_ACROSS, waits[(len(waits) - 1) * step // _POINTS_ACROSS])
        for step in range(_POINTS_ACROSS + 1)
    ]
