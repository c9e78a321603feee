"""Checks of requests that the API and the backend both make."""

from collections.abc import Sized

from google.protobuf.duration_pb2 import Duration

from slotwise.common.errors import InputError
from slotwise.common.units import MAX_DURATION_SECONDS
from slotwise.server.errors import invalid

MAX_BATCH = 10_000


def check_count(items: Sized, most: int, field: str = "") -> None:
    if len(items) > most:
        raise _complaint(field, f"there are {len(items):,}, and the limit is {most:,}")


def check_batch(field: str, items: Sized) -> None:
    check_count(items, MAX_BATCH, field)


def check_duration(duration: Duration, field: str = "") -> None:
    is_positive = duration.seconds >= 0 and 0 <= duration.nanos < 10**9
    if not is_positive or (duration.seconds, duration.nanos) > (MAX_DURATION_SECONDS, 0):
        raise _complaint(field, "it must be from 0 to 100 years")


def _complaint(field: str, message: str) -> Exception:
    """Without a field, the caller names it, as `reading` does."""
    return invalid(field, message) if field else InputError(message)
