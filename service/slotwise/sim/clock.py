"""Times as `sim` and `replay` show and read them: seconds if simulated, local time if live."""

import contextlib
from dataclasses import dataclass
from datetime import datetime, time

from slotwise.common.errors import InputError, quoted
from slotwise.common.units import parse_duration, seconds
from slotwise.sim.workload import milliseconds


@dataclass(frozen=True, slots=True)
class Clock:
    live: bool

    def show(self, time_ms: int) -> str:
        if not self.live:
            return str(seconds(time_ms))
        return datetime.fromtimestamp(time_ms / 1000).isoformat(" ", "milliseconds")

    def parse(self, text: str, now_ms: int) -> int:
        """`+10m` and `-10m` count from `now_ms`; a time of day is on its date."""
        if text[0] in "+-":
            return now_ms + milliseconds(parse_duration(text[1:])) * (1 if text[0] == "+" else -1)
        if not self.live or text.replace(".", "", 1).isdigit():
            return milliseconds(parse_duration(text))
        with contextlib.suppress(ValueError, OverflowError):
            if "-" in text[:5]:
                return milliseconds(datetime.fromisoformat(text).timestamp())
            today = datetime.fromtimestamp(now_ms / 1000).date()
            return milliseconds(datetime.combine(today, time.fromisoformat(text)).timestamp())
        raise InputError(f"{quoted(text)} is not a time; write 14:05, 2030-01-31 14:05:30 or +10m")
