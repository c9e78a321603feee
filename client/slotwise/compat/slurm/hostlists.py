"""Slurm's short forms for lists of hosts, such as `n[01-04]`, and of counts, such as `4(x2),1`."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence

from slotwise.common.errors import InputError, quoted
from slotwise.compat.slurm.ids import split_list

MAX_HOSTS = 100_000


def expand_hosts(text: str) -> list[str]:
    hosts: list[str] = []
    for pattern in split_list([text]):
        parts = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_numbers(part) if at % 2 else [part] for at, part in enumerate(parts)]
        _check_count(len(hosts) + math.prod(map(len, choices)))
        hosts += map("".join, itertools.product(*choices))
    return hosts


def _numbers(text: str) -> list[str]:
    numbers: list[str] = []
    for part in text.split(","):
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", part)
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise InputError(f"{quoted(part)} is not a range of hosts like 01-16")
        _check_count(len(numbers) + len(span))
        numbers += (str(number).zfill(len(match[1])) for number in span)
    return numbers


def _check_count(count: int) -> None:
    if count > MAX_HOSTS:
        raise InputError(f"a list may name at most {MAX_HOSTS:,} hosts")


def compress_hosts(hosts: Iterable[str]) -> str:
    """Keeps their order."""
    patterns = []
    for (prefix, is_numbered), group in itertools.groupby(hosts, _stem):
        names = list(group)
        if is_numbered and len(names) > 1:
            names = [f"{prefix}[{_ranges(name.removeprefix(prefix) for name in names)}]"]
        patterns += names
    return ",".join(patterns)


def _stem(host: str) -> tuple[str, bool]:
    prefix = host.rstrip("0123456789")
    return prefix, prefix != host


def _ranges(numbers: Iterable[str]) -> str:
    runs: list[list[str]] = []
    for number in numbers:
        if runs and number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    return ",".join(map("-".join, runs))


def compress_counts(counts: Sequence[int]) -> str:
    runs = ((count, len(list(run))) for count, run in itertools.groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
