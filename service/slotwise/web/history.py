"""Charts of a pool's recent past, from the samples that its backend keeps."""

from markupsafe import Markup

from slotwise.common.units import format_duration
from slotwise.sim.charts import TIME_STEPS, Axis, Series, line_chart
from slotwise.web.store import Point

_TIME = Axis(lambda seconds: format_duration(seconds) if seconds else "now", TIME_STEPS, 60)
_CHARTS = {
    "Utilization": ("utilization", Axis("{:.0%}".format, (0.25,))),
    "Backlog": ("pending", Axis(at_least=5)),
    "Oldest wait": ("oldest_wait_seconds", Axis(format_duration, TIME_STEPS, 5)),
}


def draw_history(history: list[Point]) -> dict[str, Markup | None]:
    """The charts by title. Each is None until there are two points."""
    if len(history) < 2:
        return dict.fromkeys(_CHARTS)
    return {
        title: line_chart(
            title,
            [Series(title, [(-point.seconds_ago, getattr(point, name)) for point in history])],
            x=_TIME,
            y=axis,
            width=400,
            height=190,
        )
        for title, (name, axis) in _CHARTS.items()
    }
