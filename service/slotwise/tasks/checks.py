"""Checks of single values, for tasks, filters and bots' reports. Each raises `InputError`."""

from collections.abc import Sequence

from google.protobuf.duration_pb2 import Duration

from slotwise.common.errors import InputError
from slotwise.common.units import MAX_DURATION_SECONDS

MAX_PRIORITY = 1_000_000_000
MAX_TAGS = 64
MAX_LABEL_LENGTH = 500


def check_text(text: str, max_length: int = MAX_LABEL_LENGTH) -> None:
    if "\0" in text:
        raise InputError("it contains a NUL character")
    if len(text) > max_length:
        raise InputError(f"it is longer than the limit of {max_length:,} characters")


def check_range(number: int, most: int) -> None:
    if not 0 <= number <= most:
        raise InputError(f"it must be from 0 to {most:,}, not {number}")


def check_duration(duration: Duration) -> None:
    is_positive = duration.seconds >= 0 and 0 <= duration.nanos < 10**9
    if not is_positive or (duration.seconds, duration.nanos) > (MAX_DURATION_SECONDS, 0):
        raise InputError("it must be from 0 to 100 years")


def check_count(items: Sequence[object], most: int) -> None:
    if len(items) > most:
        raise InputError(f"there are {len(items):,}, and the limit is {most:,}")


def check_tags(tags: Sequence[str]) -> None:
    check_count(tags, MAX_TAGS)
    for tag in tags:
        check_text(tag)
