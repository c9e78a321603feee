"""Moments as people type them. One with no zone is local."""

from collections.abc import Iterator
from datetime import datetime, time, timedelta

from slotwise.common.errors import InputError, quoted
from slotwise.common.units import parse_duration

_ERRORS = (ValueError, IndexError, OverflowError)


def parse_past(text: str, now: datetime) -> datetime:
    """Reads a time such as `10m ago`. With no date, it is the latest that has passed."""
    cleaned = text.strip().upper()
    try:
        if cleaned == "NOW":
            return now
        if cleaned.endswith("AGO") or cleaned[-1:] in tuple("SMHDW"):
            return now - timedelta(seconds=parse_duration(cleaned.removesuffix("AGO")))
        if ":" in cleaned[:3]:
            return max(moment for moment in _on_days_around(cleaned, now) if moment <= now)
        return datetime.fromisoformat(cleaned).astimezone()
    except _ERRORS:
        raise _not_a_time(text, "now, 10m ago, 14:05") from None


def parse_future(text: str, now: datetime) -> datetime | timedelta:
    """Reads a time, or a delay such as `+2h`. With no date, it is the next that comes."""
    cleaned = text.strip().upper()
    try:
        if cleaned == "NOW":
            return timedelta()
        if cleaned.startswith("+"):
            return timedelta(seconds=parse_duration(cleaned[1:]))
        if ":" in cleaned[:3]:
            return min(moment for moment in _on_days_around(cleaned, now) if moment >= now)
        return datetime.fromisoformat(cleaned).astimezone()
    except _ERRORS:
        raise _not_a_time(text, "+2h, 18:00") from None


def _on_days_around(text: str, now: datetime) -> Iterator[datetime]:
    clock = time.fromisoformat(text if text[2] == ":" else f"0{text}")
    for days in range(-2, 3):
        yield datetime.combine(now.date() + timedelta(days=days), clock).astimezone()


def _not_a_time(text: str, examples: str) -> InputError:
    return InputError(
        f"{quoted(text)} is not a time; write it like {examples} or 2030-05-17T14:05Z"
    )
