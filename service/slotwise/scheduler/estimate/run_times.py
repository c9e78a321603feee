"""How long each user's recent jobs ran, and so how long the next are likely to."""

from collections import deque
from statistics import median

from slotwise.scheduler.events import Shape

_RECENT = 8
_MAX_KINDS = 10_000
_ANY_LIMIT = -1


class RunTimes:
    """The latest run times of each user: of those with each time limit, and of all."""

    def __init__(self) -> None:
        self._recent: dict[tuple[str, int], deque[int]] = {}
        """From the kind that was added to longest ago."""

    def add(self, shape: Shape, ran_ms: int) -> None:
        recent = self._recent
        for kind in (shape.user, shape.time_limit_ms), (shape.user, _ANY_LIMIT):
            recent[kind] = recent.pop(kind) if kind in recent else deque(maxlen=_RECENT)
            recent[kind].append(ran_ms)
        while len(recent) > _MAX_KINDS:
            del recent[next(iter(recent))]

    def copy(self) -> "RunTimes":
        other = RunTimes()
        other._recent = {kind: times_ms.copy() for kind, times_ms in self._recent.items()}
        return other

    def likely_ms(self, shape: Shape, so_far_ms: int = 0) -> int | None:
        """The median of like jobs that ran for longer than this one has. None if none did.

        Jobs with its time limit are like it. If the user has had none, all of theirs are.
        """
        user, limit_ms = shape.user, shape.time_limit_ms
        like = self._recent.get((user, limit_ms)) or self._recent.get((user, _ANY_LIMIT))
        longer = [ran_ms for ran_ms in like or () if ran_ms > so_far_ms]
        if not longer:
            return None
        return min(round(median(longer)), limit_ms) if limit_ms else round(median(longer))
