"""Checks of single values, for tasks, filters and bots' reports. Each raises `InputError`."""

from collections.abc import Sequence

from google.protobuf.duration_pb2 import Duration

from slotwise.common.errors import InputError
from slotwise.server.checks import check_count, check_duration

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


def check_tags(tags: Sequence[str]) -> None:
    check_count(tags, MAX_TAGS)
    for tag in tags:
        check_text(tag)


def check_time_limit(duration: Duration) -> None:
    check_duration(duration)
    if not duration.ToMilliseconds():
        raise InputError("it must be above zero; leave it out for no limit")
