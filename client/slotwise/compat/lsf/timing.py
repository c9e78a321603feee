"""The options of `bsub` that say when a job starts, how long it runs, and when it runs again."""

import re
from contextlib import suppress
from datetime import datetime

from slotwise.common.errors import InputError, quoted
from slotwise.compat.options import Options, last, last_given

MOST_RERUNS = 100

_AT_RUN_LIMIT = "all:limit:USR2+10m"
_EXIT_CODES = range(1, 256)
# Enough to reach the next 29 February.
_MONTHS_SEARCHED = 8 * 12


def limit_seconds(options: Options, name: str) -> int | None:
    if name not in options:
        return None
    match = re.fullmatch(r"(?:([0-9]{1,6}):)?([0-9]{1,9})", text := last(options, name))
    if not match:
        raise InputError(f"{name} takes minutes, or hours:minutes, not {quoted(text)}")
    return int(match[1] or 0) * 3600 + int(match[2]) * 60


def warning_signal(options: Options) -> str:
    if ("-wa" in options) != ("-wt" in options):
        raise InputError("-wa and -wt go together")
    if "-wa" in options:
        return f"all:limit:{last(options, '-wa')}@{limit_seconds(options, '-wt')}"
    return _AT_RUN_LIMIT if "-W" in options else ""


def begin_time(text: str, now: datetime) -> str | datetime:
    """The next moment that fits `[[[year:]month:]day:]hour:minute`."""
    if re.fullmatch(r"[0-9]{1,4}(:[0-9]{1,2}){1,4}", text):
        minute, hour, *date = map(int, reversed(text.split(":")))
        if not date:
            return f"{hour:02}:{minute:02}"
        for months in range(now.year * 12, now.year * 12 + _MONTHS_SEARCHED):
            day, month, year = (*date, *(0, months % 12 + 1, months // 12)[len(date) :])
            with suppress(ValueError):
                moment = datetime(year, month, day, hour, minute)
                if moment >= now.replace(second=0, microsecond=0) or date[2:]:
                    return moment
    raise InputError(f"-b takes [[[year:]month:]day:]hour:minute, not {quoted(text)}")


def rerun_endings(options: Options) -> list[str]:
    """The endings after which the job runs again: a lost host with -r, and the codes of -Q."""
    codes: set[int] = set()
    for word in last(options, "-Q").split():
        if word == "all":
            codes.update(_EXIT_CODES)
        elif not re.fullmatch(r"~?[0-9]{1,3}", word):
            raise InputError(f"-Q takes exit codes, or all and ~CODE, not {quoted(word)}")
        elif word[0] == "~":
            codes.discard(int(word[1:]))
        else:
            codes.add(int(word))
    lost = ["lost"] if last_given(options, "-r", "-rn") == "-r" else []
    return [*lost, *(f"exit={code}" for code in sorted(codes))]
