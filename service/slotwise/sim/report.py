"""One self-contained HTML page about a run, or about two side by side."""

from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from slotwise.common.units import format_duration
from slotwise.sim.charts import TIME_STEPS, Axis, Point, Series, averaged, line_chart
from slotwise.sim.summary import summary_table
from slotwise.sim.tally import Level, Tally

_POINTS_ACROSS = 240
_TIME = Axis(format_duration, TIME_STEPS)
_PERCENT = Axis("{:g}%".format, at_least=100)


def render_report(title: str, runs: Mapping[str, Tally], notes: Sequence[str] = ()) -> str:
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
            "The tasks that started, from the shortest wait to the longest.",
            waits,
            _PERCENT,
            _TIME,
        ),
    ]
    headings, rows = summary_table(runs)
    source = files("slotwise.sim").joinpath("report.html").read_text(encoding="utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(source)
    return template.render(
        title=title,
        runs=list(runs),
        headings=headings,
        rows=rows,
        notes=notes,
        charts=[
            (name, caption, line_chart(name, series, x=x, y=y))
            for name, caption, series, x, y in charts
        ],
    )


def _outline(levels: list[Level], value: Callable[[Level], float], origin_ms: int) -> list[Point]:
    steps = [((level.time_ms - origin_ms) / 1000, value(level)) for level in levels]
    return averaged(steps[:-1], steps[-1][0], _POINTS_ACROSS) if steps else []


def _wait_percentiles(tally: Tally) -> list[Point]:
    tasks = tally.tasks.values()
    waits = sorted(one.waited_ms / 1000 for one in tasks if one.started and one.counted)
    if len(waits) <= _POINTS_ACROSS:
        steps = [(100 * position / len(waits), wait) for position, wait in enumerate(waits)]
        return averaged(steps, 100, _POINTS_ACROSS)
    return [
        (100 * step / _POINTS_ACROSS, waits[(len(waits) - 1) * step // _POINTS_ACROSS])
        for step in range(_POINTS_ACROSS + 1)
    ]
