"""Durations and amounts as people type and read them."""

import math
import re

from slotwise.common.errors import InputError, quoted

MAX_AMOUNT = 2**40
"""The largest amount of a resource. Times a million slots, it still fits in 64 bits."""
MAX_DURATION_SECONDS = 100 * 365 * 86400
MEMORY_RESOURCES = frozenset({"mem", "tmp", "swp"})
"""The resources that are counted in MiB."""
GPU = "gpu"
"""The one resource whose amounts need not be whole."""
PARTS_PER_GPU = 1000

_NUMBER = r"(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})"
_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_DURATION_PART = re.compile(
    rf"({_NUMBER})\s*(ms|s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?"
    r"|w(?:eeks?)?)\s*"
)
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgtpe])(?:i?b|i)?)?")
_UNIT_MEBIBYTES = {"k": 2**-10, "m": 1, "g": 2**10, "t": 2**20, "p": 2**30, "e": 2**40}
_RESOURCE_ALIASES = {
    "ngpus": "gpu",
    "ngpus_physical": "gpu",
    "ngpus_excl_p": "gpu",
    "swap": "swp",
}


def parse_duration(text: str) -> float:
    """Seconds, from `90`, `1h30m`, `1.5d` or `100ms`."""
    cleaned = text.strip().lower()
    seconds = float(cleaned) if re.fullmatch(_NUMBER, cleaned) else _sum_of_parts(cleaned)
    if seconds is None:
        raise InputError(f"{quoted(text)} is not a duration; write it like 30s, 10m, 1h30m or 2d")
    if seconds > MAX_DURATION_SECONDS:
        raise InputError(f"the duration {quoted(text)} is over the limit of 100 years")
    return seconds


def _sum_of_parts(text: str) -> float | None:
    parts: dict[str, float] = {}
    position = 0
    while match := _DURATION_PART.match(text, position):
        unit = "ms" if match[2] == "ms" else match[2][0]
        if unit in parts:
            return None
        parts[unit] = float(match[1]) * _UNIT_SECONDS[unit]
        position = match.end()
    return round(sum(parts.values()), 9) if parts and position == len(text) else None


def format_duration(seconds: float) -> str:
    """The two largest units, such as `1h30m`, `2.5s` or `100ms`. `parse_duration` reads it."""
    if seconds < 0:
        return "-" + format_duration(-seconds)
    if 0 < round(seconds, 3) < 1:
        return f"{round(seconds * 1000)}ms"
    if round(seconds, 1) < 60:
        return f"{round(seconds, 1):g}s"
    whole = round(seconds)
    large, small = "dh" if whole >= 86400 else "hm" if whole >= 3600 else "ms"
    count, rest = divmod(whole, int(_UNIT_SECONDS[large]))
    small_count = rest // int(_UNIT_SECONDS[small])
    return f"{count}{large}" + (f"{small_count}{small}" if small_count else "")


def parse_mebibytes(text: str) -> int:
    """MiB, rounded up, from `512`, `2G`, `1.5gb` or `64GiB`. Units are powers of 1,024."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        raise InputError(f"{quoted(text)} is not a size; write it like 512M or 16G")
    return _within_limit(math.ceil(float(match[1]) * _UNIT_MEBIBYTES[match[2] or "m"]), text)


def format_mebibytes(mebibytes: int) -> str:
    """Such as `512M`, `2G` or `15.6G`."""
    for unit in "tg":
        if mebibytes >= _UNIT_MEBIBYTES[unit]:
            return f"{round(mebibytes / _UNIT_MEBIBYTES[unit], 1):.15g}{unit.upper()}"
    return f"{mebibytes}M"


def canonical_resource(name: str) -> str:
    """Our name for a resource that LSF also knows by another, such as `ngpus_physical`."""
    return _RESOURCE_ALIASES.get(name, name)


def parse_amount(resource: str, text: str) -> int:
    """How much of a resource: a whole count, or a size in MiB for memory or with a unit."""
    match = _SIZE.fullmatch(text.strip().lower())
    if resource in MEMORY_RESOURCES or (match and match[2] and resource not in ("slots", GPU)):
        return parse_mebibytes(text)
    if not match or match[2] or not float(match[1]).is_integer():
        raise InputError(f"{quoted(text)} is not a whole number of 0 or more")
    return _within_limit(int(float(match[1])), text)


def parse_gpus(text: str) -> float:
    """A number of GPUs, to the thousandth. A whole number is an `int`."""
    if not re.fullmatch(_NUMBER, text.strip()):
        raise InputError(f"{quoted(text)} is not a number of GPUs, such as 2 or 0.5")
    whole, _, decimals = text.strip().partition(".")
    if decimals[3:].strip("0"):
        raise InputError(f"{quoted(text)} is finer than a thousandth of a GPU")
    count = _within_limit(int(whole or 0), text)
    return from_count(GPU, count * PARTS_PER_GPU + int(decimals[:3].ljust(3, "0")))


def parse_task_gpus(text: str) -> float:
    """What a task may ask for: whole GPUs, or a share of one."""
    gpus = parse_gpus(text)
    if gpus > 1 and gpus % 1:
        raise InputError(f"{quoted(text)} is neither a whole number of GPUs nor a share below 1")
    return gpus


def to_count(resource: str, amount: float) -> int:
    """An amount as a whole number, which adds up exactly: GPUs are counted in thousandths."""
    return round(amount * PARTS_PER_GPU if resource == GPU else amount)


def from_count(resource: str, count: int) -> float:
    """The reverse of `to_count`. A whole amount is an `int`, so that it prints as one."""
    if resource != GPU:
        return count
    return count / PARTS_PER_GPU if count % PARTS_PER_GPU else count // PARTS_PER_GPU


def format_amount(resource: str, amount: float) -> str:
    if resource in MEMORY_RESOURCES:
        return format_mebibytes(round(amount))
    return format_count(resource, to_count(resource, amount))


def format_count(resource: str, count: int) -> str:
    """As `format_amount`, for what `to_count` gives."""
    if resource in MEMORY_RESOURCES:
        return format_mebibytes(count)
    return str(from_count(resource, count))


def _within_limit(amount: int, text: str) -> int:
    if amount > MAX_AMOUNT:
        raise InputError(f"the amount {quoted(text)} is over the limit of {MAX_AMOUNT:,}")
    return amount


def seconds(time_ms: int) -> float:
    """A whole number where it can be, so that it prints as one."""
    return time_ms / 1000 if time_ms % 1000 else time_ms // 1000
