"""Line charts as inline SVG, with no script and no style sheet. Text takes the page's colour."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from markupsafe import Markup

COLOURS = ("#4e79d6", "#e8833a", "#3aa675", "#c4508f", "#8f6bd1", "#b59a28")
TIME_STEPS = (
    *(0.001, 0.01, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30),
    *(60 * minutes for minutes in (1, 2, 5, 10, 15, 30)),
    *(3600 * hours for hours in (1, 2, 3, 6, 12)),
    *(86400 * days for days in (1, 2, 5, 10, 30, 60, 120, 360, 1800, 18_000)),
)
"""Round distances between ticks, for an axis in seconds."""

_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 28, 28, 26

Point = tuple[float, float]


@dataclass(frozen=True, slots=True)
class Series:
    name: str
    points: Sequence[Point]
    breaks: Sequence[int] = ()
    """The positions of the points that are not joined to the one before."""


@dataclass(frozen=True, slots=True)
class Axis:
    label: Callable[[float], str] = "{:,.10g}".format
    steps: Sequence[float] = ()
    """The distances that ticks may be apart; by default 1, 2 or 5 times a power of ten."""
    at_least: float = 1
    """The least that it spans."""

    def ticks(self, low: float, high: float, most: int) -> list[float]:
        """Round values from `low` up to the first at or past `high`."""
        rough = max(high - low, self.at_least) / most
        power = 10.0 ** math.floor(math.log10(rough))
        steps = [*self.steps, *(power * factor for factor in (1, 2, 5, 10))]
        step = next(step for step in steps if step >= rough)
        last = math.ceil(max(high, low + self.at_least) / step - 1e-9)
        return [step * count for count in range(math.ceil(low / step), last + 1)]


_NUMBERS = Axis()


def line_chart(
    title: str,
    series: Sequence[Series],
    *,
    x: Axis = _NUMBERS,
    x_span: tuple[float, float] | None = None,
    y: Axis = _NUMBERS,
    width: int = 960,
    height: int = 240,
) -> Markup:
    """The y axis starts at 0. `title` is for screen readers; names are escaped."""
    points = [point for one in series for point in one.points] or [(0.0, 0.0)]
    x_low = min(point[0] for point in points)
    x_high = max(x_low + x.at_least, *(point[0] for point in points))
    x_low, x_high = x_span or (x_low, x_high)
    y_ticks = y.ticks(0, max(point[1] for point in points), most=5)
    right, bottom = width - _RIGHT, height - _BOTTOM

    def place(point: Point) -> Point:
        across = (point[0] - x_low) / (x_high - x_low)
        return _LEFT + across * (right - _LEFT), bottom - point[1] / y_ticks[-1] * (bottom - _TOP)

    parts = []
    for tick in y_ticks:
        level = place((x_low, tick))[1]
        grid = Markup('<path d="M{} {:.1f}H{}" stroke="currentColor" opacity=".15"/>')
        parts += [
            grid.format(_LEFT, level, right),
            _text(_LEFT - 8, level + 4, "end", y.label(tick)),
        ]
    parts += [
        _text(place((tick, 0))[0], height - 6, "middle", x.label(tick))
        for tick in x.ticks(x_low, x_high, most=width // 110)
        if tick <= x_high
    ]
    for position, one in enumerate(series):
        colour = COLOURS[position % len(COLOURS)]
        for start, stop in pairwise([0, *one.breaks, len(one.points)]):
            parts.append(_line([place(point) for point in one.points[start:stop]], colour, bottom))
        if len(series) > 1:
            parts.append(_legend_entry(_LEFT + 130 * position, one.name, colour))
    return Markup(
        '<svg viewBox="0 0 {} {}" width="100%" role="img" aria-label="{}" font-size="12">{}</svg>'
    ).format(width, height, title, Markup().join(parts))


def averaged(steps: Iterable[Point], end: float, buckets: int) -> list[Point]:
    """The outline of a quantity that holds each value until the next, up to `end`.

    With more steps than `buckets`, each bucket shows its average over time.
    """
    corners = list(steps)
    if not corners or end <= corners[0][0]:
        return corners[:1]
    spans = list(zip(corners, [*(time for time, _ in corners[1:]), end], strict=True))
    if len(corners) <= buckets:
        return [
            point for (time, value), until in spans for point in ((time, value), (until, value))
        ]
    start = corners[0][0]
    width = (end - start) / buckets
    areas = [0.0] * buckets
    for (time, value), until in spans:
        last = min(int((until - start) / width), buckets - 1)
        for bucket in range(int((time - start) / width), last + 1):
            left = start + bucket * width
            areas[bucket] += value * max(0.0, min(until, left + width) - max(time, left))
    middles = [(start + (bucket + 0.5) * width, area / width) for bucket, area in enumerate(areas)]
    return [(start, middles[0][1]), *middles, (end, middles[-1][1])]


def _line(points: Sequence[Point], colour: str, baseline: float) -> Markup:
    if not points:
        return Markup()
    # With its first point twice, a line of one point shows as a dot.
    path = "M" + "L".join(f"{across:.1f} {down:.1f}" for across, down in [points[0], *points])
    return Markup(
        '<path d="{0}V{2}H{3:.1f}Z" fill="{1}" opacity=".1"/>'
        '<path d="{0}" fill="none" stroke="{1}" stroke-width="1.6" stroke-linejoin="round" '
        'stroke-linecap="round"/>'
    ).format(path, colour, baseline, points[0][0])


def _legend_entry(across: float, name: str, colour: str) -> Markup:
    swatch = Markup('<rect x="{}" y="6" width="14" height="4" rx="2" fill="{}"/>')
    return swatch.format(across, colour) + _text(across + 20, 12, "start", name)


def _text(across: float, down: float, anchor: str, text: str) -> Markup:
    return Markup(
        '<text x="{:.1f}" y="{:.1f}" text-anchor="{}" fill="currentColor" opacity=".7">{}</text>'
    ).format(across, down, anchor, text)
