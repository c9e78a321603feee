"""The hosts' maintenance windows."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from slotwise.scheduler.events import NEVER, Host, Window


class Calendar:
    """Every window of every host, as arrays with one entry for each."""

    def __init__(self, hosts: Iterable[Host], column: Mapping[str, int]) -> None:
        entries = sorted((window, column[host.name]) for host in hosts for window in host.windows)
        self._hosts = len(column)
        self._windows = [window for window, _ in entries]
        self._columns = np.array([at for _, at in entries], np.intp)
        self._starts_ms = np.array([window.start_ms for window in self._windows], np.int64)
        self._ends_ms = np.array([window.end_ms for window in self._windows], np.int64)

    def _clashes(self, start_ms: int, limit_ms: int) -> NDArray[np.bool_]:
        end_ms = start_ms + limit_ms if limit_ms else NEVER
        return (self._starts_ms < end_ms) & (self._ends_ms > start_ms)

    def _without(self, entries: NDArray[np.bool_]) -> NDArray[np.bool_]:
        hosts = np.ones(self._hosts, bool)
        hosts[self._columns[entries]] = False
        return hosts

    def clear_for(self, start_ms: int, limit_ms: int) -> NDArray[np.bool_]:
        """The hosts on which a job with this start and time limit would meet no window."""
        return self._without(self._clashes(start_ms, limit_ms))

    def staying(self) -> NDArray[np.bool_]:
        """The hosts whose windows all end."""
        return self._without(self._ends_ms == NEVER)

    def first_clash(self, hosts: list[int], start_ms: int, limit_ms: int) -> Window | None:
        """The earliest window that such a job would meet on the hosts in these columns."""
        found = (self._clashes(start_ms, limit_ms) & np.isin(self._columns, hosts)).nonzero()[0]
        return self._windows[found.item(0)] if found.size else None

    def next_end_ms(self, after_ms: int) -> int | None:
        end_ms = int(self._ends_ms.min(where=self._ends_ms > after_ms, initial=NEVER))
        return end_ms if end_ms < NEVER else None

    def closings(self, now_ms: int, most: int) -> list[tuple[int, list[int]]]:
        """The first few times at which hosts close, each with those hosts' columns.

        Windows that have begun all count as closing at 0, and those that have ended are left out.
        """
        live = self._ends_ms > now_ms
        starts_ms = np.where(self._starts_ms <= now_ms, 0, self._starts_ms)
        return [
            (time_ms, self._columns[live & (starts_ms == time_ms)].tolist())
            for time_ms in np.unique(starts_ms[live])[:most].tolist()
        ]
