"""Measures the host's load indexes."""

import os
import time

import psutil

_SAMPLE_SECONDS = 5


class LoadMeter:
    def __init__(self) -> None:
        self._load: dict[str, float] = {}
        self._due = 0.0
        self._busy_seconds = self._all_seconds = 0.0

    def read(self) -> dict[str, float]:
        """Returns the latest sample. A busy bot polls too often to take a new one each time."""
        if (now := time.monotonic()) >= self._due:
            self._due = now + _SAMPLE_SECONDS
            one, _, fifteen = (length / (os.cpu_count() or 1) for length in os.getloadavg())
            # The kernel keeps no average that is shorter than a minute.
            self._load = {"r15s": one, "r1m": one, "r15m": fifteen, "ut": self._busy_share()}
        return self._load

    def _busy_share(self) -> float:
        """Since the last sample; at first, since the host started."""
        times = psutil.cpu_times()
        busy = times.user + times.nice + times.system
        total = busy + times.idle + getattr(times, "iowait", 0.0)
        passed = total - self._all_seconds
        share = (busy - self._busy_seconds) / passed if passed > 0 else 0.0
        self._busy_seconds, self._all_seconds = busy, total
        return min(1.0, max(0.0, share))
