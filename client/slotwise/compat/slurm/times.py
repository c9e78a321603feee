"""Slurm's ways of writing lengths of time and moments."""

import re
from datetime import datetime, time, timedelta

from slotwise.common.errors import InputError, quoted

_UNIT_SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 604800}
_NAMED_HOURS = {"midnight": 0, "elevenses": 11, "noon": 12, "fika": 15, "teatime": 16}
_NAMED_DAYS = {"today": 0, "tomorrow": 1}
_MOMENT = re.compile(
    r"(?P<day>today|tomorrow|\d{4}-\d\d-\d\d|\d\d([/.]?)\d\d(?:\2\d\d)?(?![:\d]))?[-t ]?"
    r"(?:(?P<named>[a-z]+)|(?P<clock>\d\d?:\d\d(?::\d\d)?) ?(?P<half>[ap]m)?)?"
)


def parse_limit(text: str) -> int | None:
    """Returns a time limit in seconds, rounded up to a minute, or None for no limit."""
    if text.upper() in ("UNLIMITED", "INFINITE", "-1"):
        return None
    match = re.fullmatch(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text)
    if not match:
        raise InputError(f"{quoted(text)} is not a time like 90, 1:30:00 or 2-12:00")
    numbers = [int(number) for number in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(numbers) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86400 + sum(map(int.__mul__, numbers, units))
    return -(-seconds // 60) * 60 or None


def parse_moment(text: str, now: datetime, *, is_past: bool = False) -> datetime:
    """Reads a local time. A time of day alone is the next one, or with `is_past` today's."""
    lower = text.strip().lower()
    if relative := re.fullmatch(r"now(?:([+-][0-9]{1,9}) ?([a-z]*))?", lower):
        units = [size for name, size in _UNIT_SECONDS.items() if name.startswith(relative[2] or "")]
        if units and abs(seconds := int(relative[1] or 0) * units[0]) < 10**10:
            return now + timedelta(seconds=seconds)
    elif lower and (match := _MOMENT.fullmatch(lower)):
        try:
            moment = datetime.combine(_day(match["day"] or "today", now), _time_of_day(match))
        except (ValueError, KeyError):
            pass
        else:
            return moment + timedelta(days=moment < now and not (is_past or match["day"]))
    raise InputError(f"{quoted(text)} is not a time like 16:00, now+1hour or 2030-01-20T12:34")


def _day(text: str, now: datetime) -> datetime:
    if text in _NAMED_DAYS:
        return now + timedelta(days=_NAMED_DAYS[text])
    if "-" in text:
        return datetime.fromisoformat(text)
    month, day, *year = map(int, re.findall(r"\d\d", text))
    return datetime(2000 + year[0] if year else now.year, month, day)


def _time_of_day(match: re.Match[str]) -> time:
    if match["named"]:
        return time(_NAMED_HOURS[match["named"]])
    hour, minute, second, *_ = map(int, f"{match['clock'] or '0:0'}:0".split(":"))
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"] == "pm")
    return time(hour, minute, second)


def long_duration(seconds: float) -> str:
    """Gives `[DAYS-]HH:MM:SS`."""
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    return f"{days}-" * bool(days) + f"{hour:02}:{minute:02}:{second:02}"


def short_duration(seconds: float) -> str:
    """Gives `[[DAYS-]H:]M:SS`."""
    return long_duration(seconds).removeprefix("00:").removeprefix("0")


def moment_text(seconds: float, unknown: str) -> str:
    return datetime.fromtimestamp(seconds).isoformat(timespec="seconds") if seconds else unknown
