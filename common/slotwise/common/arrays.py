"""Array specifications such as `1-1000:2,2001%50`."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from slotwise.common.errors import InputError, quoted

MAX_ARRAY_SIZE = 1_000_000
MAX_ARRAY_INDEX = 2**31 - 1
MAX_ARRAY_RANGES = 100_000

_QUICK_LENGTH = 1000
_RANGE = re.compile(r"([0-9]{1,20})(?:\s*-\s*([0-9]{1,20})(?:\s*:\s*([0-9]{1,20}))?)?")


@dataclass(frozen=True, slots=True)
class ArraySpec:
    """Ranges that share no index, in the order they were written."""

    ranges: tuple[range, ...]
    size: int
    throttle: int = 0
    """How many elements may run at once; 0 for any number."""

    def indices(self, start: int = 0, stop: int | None = None) -> Iterator[int]:
        """The indexes at positions `start` up to `stop`, counting from 0."""
        stop = self.size if stop is None else stop
        for part in self.ranges:
            if stop <= 0:
                return
            yield from part[start:stop]
            start, stop = max(0, start - len(part)), stop - len(part)

    def __contains__(self, index: int) -> bool:
        return any(index in part for part in self.ranges)

    def among(self, indices: set[int]) -> set[int]:
        """The given indexes that the array has, found in one pass over its ranges."""
        found: set[int] = set()
        for part in self.ranges:
            if len(part) < len(indices):
                found |= indices.intersection(part)
            else:
                found.update(index for index in indices if index in part)
        return found

    def __str__(self) -> str:
        throttle = f"%{self.throttle}" if self.throttle else ""
        return ",".join(map(_format_range, self.ranges)) + throttle


def parse_array(text: str) -> ArraySpec:
    body, percent, throttle = text.partition("%")
    if body.count(",") >= MAX_ARRAY_RANGES:
        raise InputError(f"an array may list at most {MAX_ARRAY_RANGES:,} ranges")
    ranges = tuple(_parse_range(part.strip()) for part in body.split(","))
    size = sum(map(len, ranges))
    if size > MAX_ARRAY_SIZE:
        raise InputError(f"the array has {size:,} elements; the limit is {MAX_ARRAY_SIZE:,}")
    _refuse_overlaps(ranges)
    return ArraySpec(ranges, size, _parse_throttle(throttle.strip()) if percent else 0)


def is_slow_to_parse(text: str) -> bool:
    """Whether the array has many ranges, or ranges with steps, which may interleave."""
    return len(text) > _QUICK_LENGTH or (":" in text and "," in text)


def _parse_range(text: str) -> range:
    match = _RANGE.fullmatch(text)
    if not match:
        raise InputError(f"{quoted(text)} is not an array range; write it like 1-100:2,200%10")
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if max(first, last, step) > MAX_ARRAY_INDEX:
        raise InputError(f"array range {quoted(text)} is over the limit of {MAX_ARRAY_INDEX:,}")
    if last < first:
        raise InputError(f"array range {quoted(text)} ends before it starts")
    if step == 0:
        raise InputError(f"array range {quoted(text)} has a step of 0")
    return range(first, last + 1, step)


def _parse_throttle(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) == 0:
        raise InputError(f"an array's % takes a whole number above 0, not {quoted(text)}")
    return int(text)


def _refuse_overlaps(ranges: tuple[range, ...]) -> None:
    """Checks that no index repeats. Only interleaved ranges (`1-9:2,2-8:2`) are expanded."""
    ordered = sorted(ranges, key=lambda part: part.start)
    if all(earlier[-1] < later.start for earlier, later in itertools.pairwise(ordered)):
        return
    seen: set[int] = set()
    for part in ordered:
        if twice := seen.intersection(part):
            raise InputError(f"the array lists index {min(twice)} twice")
        seen.update(part)


def format_indices(indices: Iterable[int]) -> str:
    """The indexes in ascending order as ranges, such as `1-3,7,10-20:5`."""
    values = sorted(set(indices))
    parts = []
    first = 0
    while first < len(values):
        last = _end_of_run(values, first)
        step = values[first + 1] - values[first] if last > first else 1
        parts.append(_format_range(range(values[first], values[last] + 1, step)))
        first = last + 1
    return ",".join(parts)


def _end_of_run(values: list[int], first: int) -> int:
    """Where the evenly spaced run from `first` ends. Two values far apart are not a run."""
    if first + 1 == len(values):
        return first
    step = values[first + 1] - values[first]
    last = next(
        position
        for position in itertools.count(first + 1)
        if position + 1 == len(values) or values[position + 1] - values[position] != step
    )
    return last if step == 1 or last - first > 1 else first


def _format_range(part: range) -> str:
    if len(part) == 1:
        return str(part.start)
    return f"{part.start}-{part[-1]}" + (f":{part.step}" if part.step > 1 else "")
