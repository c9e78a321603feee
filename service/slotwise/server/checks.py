"""Checks of requests that the API and the backend both make."""

from collections.abc import Sized

from google.protobuf.duration_pb2 import Duration
from google.protobuf.timestamp_pb2 import Timestamp

from slotwise.common.errors import InputError
from slotwise.common.units import MAX_DURATION_SECONDS
from slotwise.server.errors import invalid

MAX_BATCH = 10_000
_LAST_SECOND = 253_402_300_799
"""The last second of the year 9999, where a `Timestamp` ends."""
_YEAR_2200 = 7_258_118_400


def check_count(items: Sized, most: int, field: str = "") -> None:
    if len(items) > most:
        raise _complaint(field, f"there are {len(items):,}, and the limit is {most:,}")


def check_batch(field: str, items: Sized) -> None:
    check_count(items, MAX_BATCH, field)


def check_duration(duration: Duration, field: str = "") -> None:
    is_positive = duration.seconds >= 0 and 0 <= duration.nanos < 10**9
    if not is_positive or (duration.seconds, duration.nanos) > (MAX_DURATION_SECONDS, 0):
        raise _complaint(field, "it must be from 0 to 100 years")


def check_time(time: Timestamp, field: str = "") -> None:
    if not 0 <= time.seconds <= _LAST_SECOND:
        raise _complaint(field, "must be from the year 1970 to 9999")


def check_start_time(time: Timestamp, field: str = "") -> None:
    """Checks a time to which durations will be added."""
    if not (0 <= time.seconds < _YEAR_2200 and 0 <= time.nanos < 10**9):
        raise _complaint(field, "it must be from the year 1970 to 2199")


def _complaint(field: str, message: str) -> Exception:
    """Without a field, the caller names it, as `reading` does."""
    return invalid(field, message) if field else InputError(message)
