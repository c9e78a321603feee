"""The page that charts the bills, and names who reserves much more than they use."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from starlette.responses import Response

from slotwise.common.times import to_timestamp
from slotwise.sim.charts import COLOURS, Axis
from slotwise.v1.admin_pb2 import GetUsageRequest, Usage
from slotwise.web.visit import Visit

_DAYS = {"30d": 30, "7d": 7, "90d": 90}
_GROUPS = ("project", "user", "queue", "namespace")
_MEASURES: dict[str, Callable[[Usage.Row], float]] = {
    "slot": lambda row: row.slot_hours,
    "CPU": lambda row: row.cpu_hours,
    "GPU": lambda row: row.gpu_hours,
    "memory GiB": lambda row: row.memory_gib_hours,
    "licence": lambda row: sum(row.licence_hours.values()),
}
_GREY = "#98a1b0"
_MAX_GROUPS_LISTED = 200
_MAX_IDLERS = 10
_MUCH_IDLE = 0.5
_LEAST_IDLE_HOURS = 1


class Bar(NamedTuple):
    """One group's piece of a day's column. The name is None for all the smaller groups."""

    day: int
    name: str | None
    colour: str
    below: float
    hours: float


class Idler(NamedTuple):
    user: str
    reserved: float
    idle: float


async def usage(visit: Visit) -> Response:
    span, by = visit.choice("span", _DAYS), visit.choice("by", _GROUPS)
    measure = visit.choice("measure", _MEASURES)
    today = datetime.now(visit.zone).replace(hour=0, minute=0, second=0, microsecond=0)
    days = [today - timedelta(days=back) for back in reversed(range(_DAYS[span]))]
    start, *splits = map(to_timestamp, days)
    daily = GetUsageRequest(start_time=start, by=[by], split_times=splits)
    rows = (await visit.call(visit.admin.get_usage, daily)).rows
    by_user = GetUsageRequest(start_time=start, by=["user"])
    users = (await visit.call(visit.admin.get_usage, by_user)).rows

    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        totals[getattr(row, by)].update({name: of(row) for name, of in _MEASURES.items()})
    names = sorted(totals, key=lambda name: (-totals[name][measure], name))
    colours = dict(zip(names, COLOURS, strict=False))
    bars = stack_bars(rows, days, by, _MEASURES[measure], colours)
    return visit.page(
        "usage.html",
        spans=sorted(_DAYS, key=_DAYS.__getitem__),
        span=span,
        groups=_GROUPS,
        by=by,
        measures=_MEASURES,
        measure=measure,
        days=days,
        bars=bars,
        ticks=Axis(at_least=0.01).ticks(0, max((b.below + b.hours for b in bars), default=0), 5),
        colours=colours,
        grey=_GREY,
        totals={name: totals[name] for name in names[:_MAX_GROUPS_LISTED]},
        unlisted=len(names[_MAX_GROUPS_LISTED:]),
        idle_slots=most_idle(Idler(r.user, r.slot_hours, r.idle_slot_hours) for r in users),
        idle_memory=most_idle(
            Idler(r.user, r.memory_gib_hours, r.idle_memory_gib_hours) for r in users
        ),
    )


def stack_bars(
    rows: Iterable[Usage.Row],
    days: Sequence[datetime],
    by: str,
    measure: Callable[[Usage.Row], float],
    colours: dict[str, str],
) -> list[Bar]:
    day_of = {int(day.timestamp()): number for number, day in enumerate(days)}
    hours: defaultdict[tuple[int, str | None], float] = defaultdict(float)
    for row in rows:
        name = getattr(row, by)
        hours[day_of[row.start_time.seconds], name if name in colours else None] += measure(row)
    bars = []
    for day in range(len(days)):
        below = 0.0
        for group, colour in [*colours.items(), (None, _GREY)]:
            if height := hours.get((day, group)):
                bars.append(Bar(day, group, colour, below, height))
                below += height
    return bars


def most_idle(users: Iterable[Idler]) -> list[Idler]:
    idlers = [one for one in users if one.idle >= max(_LEAST_IDLE_HOURS, one.reserved * _MUCH_IDLE)]
    return sorted(idlers, key=lambda one: -one.idle)[:_MAX_IDLERS]
