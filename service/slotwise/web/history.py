"""Charts of a pool's recent past, from the samples that its backend keeps."""

from itertools import pairwise
from statistics import median

from markupsafe import Markup

from slotwise.common.units import format_duration
from slotwise.sim.charts import TIME_STEPS, Axis, Series, line_chart
from slotwise.web.store import MAX_POINTS, Point

_TIME = Axis(lambda seconds: format_duration(seconds) if seconds else "now", TIME_STEPS, 60)
_CHARTS = {
    "Utilization": ("utilization", Axis("{:.0%}".format, (0.25,))),
    "Backlog": ("pending", Axis(at_least=5)),
    "Oldest wait": ("oldest_wait_seconds", Axis(format_duration, TIME_STEPS, 5)),
}
_MISSED_SAMPLES = 3
_LEAST_GAP_SECONDS, _SURE_GAP_SECONDS = 45, 900


def draw_history(history: list[Point], span_seconds: float) -> dict[str, Markup | None]:
    """The charts by title. Each is None until there is a sample."""
    if not history:
        return dict.fromkeys(_CHARTS)
    breaks = _breaks(history, span_seconds)
    return {
        title: line_chart(
            title,
            [Series(title, [(-one.seconds_ago, getattr(one, name)) for one in history], breaks)],
            x=_TIME,
            x_span=(-span_seconds, 0),
            y=axis,
            width=400,
            height=190,
        )
        for title, (name, axis) in _CHARTS.items()
    }


def _breaks(history: list[Point], span_seconds: float) -> list[int]:
    """The positions of the points that follow an outage.

    Only the backend knows how often it samples, so the usual silence stands for that.
    """
    silences = [one.seconds_ago - later.first_seconds_ago for one, later in pairwise(history)]
    usual = median(silences or [0])
    gap = min(max(_MISSED_SAMPLES * usual, _LEAST_GAP_SECONDS), _SURE_GAP_SECONDS)
    gap = max(gap, span_seconds / MAX_POINTS)
    return [position for position, silence in enumerate(silences, 1) if silence > gap]
