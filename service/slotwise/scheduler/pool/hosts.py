"""The hosts as arrays, one column each, in order of name."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from slotwise.common.dimensions import SUBMITTERS_PROPERTY
from slotwise.common.units import to_count
from slotwise.request.model import HOST_NAME
from slotwise.scheduler.events import Host
from slotwise.scheduler.pool.calendar import Calendar

Amounts = NDArray[np.int64]
Columns = NDArray[np.intp]
Mask = NDArray[np.bool_]
Scores = NDArray[np.float64]
T = TypeVar("T")

_MAX_DERIVED = 2048
_NO_LABEL = "\0"
_SUBMITTERS = f"property:{SUBMITTERS_PROPERTY}"


class Label(NamedTuple):
    """One label across all hosts. Host `h` has `values[codes[h]]`, which may be empty."""

    codes: Columns
    values: list[tuple[str, ...]]

    def where(self, accepts: Callable[[str], bool]) -> Mask:
        """The hosts with any value that is accepted."""
        accepted = [any(map(accepts, values)) for values in self.values]
        return np.array(accepted, dtype=bool)[self.codes]


class HostTable:
    """A pool's hosts. Its arrays are built on first use, so many joins cost one build."""

    def __init__(self) -> None:
        self.by_name: dict[str, Host] = {}
        self.layout = 0
        """A version number, which goes up when a host joins, leaves, or changes what it has."""
        self.closed: set[str] = set()
        """The hosts that are not accepting."""
        self.restricted: set[str] = set()
        """The hosts that take only some users' jobs."""
        self.with_windows: set[str] = set()
        self.set_aside: set[str] = set()
        """The hosts that are set aside, for everyone or for some users."""
        self.now_ms = 0
        """The time from which a search counts a job's time limit."""
        self._derived: dict[Hashable, Any] = {}
        self._until_change: dict[Hashable, Any] = {}

    def put(self, host: Host) -> None:
        old = self.by_name.get(host.name)
        self.by_name[host.name] = host
        (self.closed.discard if host.accepting else self.closed.add)(host.name)
        (self.restricted.add if _SUBMITTERS in host.labels else self.restricted.discard)(host.name)
        (self.with_windows.add if host.windows else self.with_windows.discard)(host.name)
        is_set_aside = host.set_aside or host.set_aside_for
        (self.set_aside.add if is_set_aside else self.set_aside.discard)(host.name)
        self._until_change.clear()
        if old and old.windows != host.windows:
            self._derived.pop("calendar", None)
        if old is None or old.resources != host.resources or old.labels != host.labels:
            self.invalidate()
        elif "accepting" in self._derived:
            self.accepting[self.column[host.name]] = host.accepting

    def remove(self, name: str) -> None:
        if self.by_name.pop(name, None):
            for names in (self.closed, self.restricted, self.with_windows, self.set_aside):
                names.discard(name)
            self.invalidate()

    def invalidate(self) -> None:
        self.layout += 1
        self._derived.clear()
        self._until_change.clear()

    def derived(self, key: Hashable, build: Callable[[], T]) -> T:
        """A value that depends only on the layout. Callers must not change it."""
        value: T | None = self._derived.get(key)
        return _keep(self._derived, key, build()) if value is None else value

    def until_change(self, key: Hashable, build: Callable[[], T]) -> T:
        """As `derived`, for a value that depends on anything about the hosts."""
        value: T | None = self._until_change.get(key)
        return _keep(self._until_change, key, build()) if value is None else value

    @property
    def calendar(self) -> Calendar:
        hosts = map(self.by_name.__getitem__, self.with_windows)
        return self.derived("calendar", lambda: Calendar(hosts, self.column))

    def set_aside_for(self, user: str) -> list[str]:
        hosts = map(self.by_name.__getitem__, self.set_aside)
        return [host.name for host in hosts if host.set_aside or user in host.set_aside_for]

    @property
    def names(self) -> list[str]:
        return self.derived("names", lambda: sorted(self.by_name))

    @property
    def column(self) -> dict[str, int]:
        return self.derived("column", lambda: {name: at for at, name in enumerate(self.names)})

    @property
    def accepting(self) -> Mask:
        return self.derived("accepting", lambda: ~self.named(self.closed))

    @property
    def everywhere(self) -> Mask:
        return self.derived("everywhere", lambda: np.ones(len(self.by_name), dtype=bool))

    @property
    def resources(self) -> frozenset[str]:
        return self.derived(
            "resources",
            lambda: frozenset().union(*(host.resources for host in self.by_name.values())),
        )

    def taking(self, user: str) -> Mask:
        """The hosts that take this user's jobs."""
        return self.derived(
            ("taking", user),
            lambda: ~self.named(self.restricted) | self.having(_SUBMITTERS, (user,)),
        )

    def in_order(self) -> list[Host]:
        return self.derived("in order", lambda: [self.by_name[name] for name in self.names])

    def named(self, names: Iterable[str]) -> Mask:
        column = self.column
        mask = np.zeros(len(column), dtype=bool)
        mask[[column[name] for name in names if name in column]] = True
        return mask

    def total(self, resource: str) -> Amounts:
        """What each host has, as `to_count` counts it."""
        return self.derived(("total", resource), lambda: self._read_total(resource))

    def _read_total(self, resource: str) -> Amounts:
        amounts = [host.resources.get(resource, 0) for host in self.in_order()]
        return np.array(amounts, np.int64) * to_count(resource, 1)

    def label_name(self, key: str) -> str:
        """The key, or one name for all the labels that no host has, so they share their arrays."""
        known = self.derived(
            "label names",
            lambda: frozenset({HOST_NAME}).union(*(host.labels for host in self.by_name.values())),
        )
        return key if key in known else _NO_LABEL

    def label(self, key: str) -> Label:
        key = self.label_name(key)
        return self.derived(("label", key), lambda: self._read_label(key))

    def _read_label(self, key: str) -> Label:
        if key == HOST_NAME:
            return Label(np.arange(len(self.names)), [(name,) for name in self.names])
        of_host = [host.labels.get(key, ()) for host in self.in_order()]
        as_set = {values: tuple(sorted(set(values))) for values in set(of_host)}
        distinct = sorted(set(as_set.values()))
        code = {values: at for at, values in enumerate(distinct)}
        return Label(np.array([code[as_set[values]] for values in of_host], np.intp), distinct)

    def having(self, key: str, values: tuple[str, ...]) -> Mask:
        """The hosts whose label has one of these values."""
        if key == HOST_NAME:
            return self.named(values)
        return self.label(key).where(frozenset(values).__contains__)

    def matches(self, pairs: tuple[tuple[str, tuple[str, ...]], ...]) -> Amounts:
        """For each host, how many of these pairs of a label and its values hold."""
        none = np.zeros(len(self.by_name), np.int64)
        each = (self.having(*pair).astype(np.int64) for pair in pairs)
        return self.derived(("matches", pairs), lambda: sum(each, none))


def _keep(values: dict[Hashable, Any], key: Hashable, value: T) -> T:
    if len(values) >= _MAX_DERIVED:
        values.clear()
    values[key] = value
    return value
