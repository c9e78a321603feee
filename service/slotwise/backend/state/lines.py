"""The rooms that have leases ahead, and the run times by which they get them."""

from dataclasses import dataclass

from slotwise.backend.model.records import Bot, Line
from slotwise.scheduler.events import Shape

SHORT_RUNS_NEEDED = 8
"""A shape gets leases ahead once so many of its runs in a row were short."""
_RUNS_AVERAGED = 32
_MAX_SHAPES = 1024


@dataclass(slots=True)
class _Pace:
    runs: int = 0
    mean_ms: float = 0
    latest_end_ms: int = 0


class Paces:
    """How long the shapes whose latest runs were all short hold their room. It is not stored."""

    def __init__(self, short_ms: int) -> None:
        self.short_ms = short_ms
        self._by_shape: dict[Shape, _Pace] = {}
        self._any_until_ms = 0

    def add(self, shape: Shape, ran_ms: int, now_ms: int) -> None:
        if ran_ms >= self.short_ms:
            self._by_shape.pop(shape, None)
            return
        pace = self._by_shape.get(shape)
        if pace is None or now_ms - pace.latest_end_ms > self.short_ms:
            if len(self._by_shape) >= _MAX_SHAPES:
                self._by_shape.clear()
            pace = self._by_shape[shape] = _Pace()
        pace.runs += 1
        pace.mean_ms += (ran_ms - pace.mean_ms) / min(pace.runs, _RUNS_AVERAGED)
        pace.latest_end_ms = now_ms
        if pace.runs >= SHORT_RUNS_NEEDED:
            self._any_until_ms = now_ms + self.short_ms

    def any_short(self, now_ms: int) -> bool:
        return now_ms < self._any_until_ms

    def mean_ms(self, shape: Shape, now_ms: int) -> float | None:
        """None unless the shape has just been seen to be short."""
        pace = self._by_shape.get(shape)
        if pace and pace.runs >= SHORT_RUNS_NEEDED and now_ms - pace.latest_end_ms < self.short_ms:
            return pace.mean_ms
        return None


class LineTable:
    """The open lines: those whose leases ahead stand, and that may get more."""

    def __init__(self, claim_within_ms: int) -> None:
        self.claim_within_ms = claim_within_ms
        self.paces = Paces(claim_within_ms // 2)
        self.by_kind: dict[object, dict[Line, None]] = {}
        self.to_fill: dict[Bot, None] = {}
        """The bots that take leases ahead, and were heard or given a lease in this tick."""

    def open(self, line: Line) -> None:
        line.is_open = True
        self.by_kind.setdefault(line.kind, {})[line] = None

    def close(self, line: Line) -> None:
        if line.is_open:
            line.is_open = False
            like = self.by_kind[line.kind]
            del like[line]
            if not like:
                del self.by_kind[line.kind]
