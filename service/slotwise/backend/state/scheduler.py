"""The leader's way of driving the scheduler."""

from slotwise.backend import metrics
from slotwise.backend.state.journal import Journal
from slotwise.backend.store.changes import ValueKind
from slotwise.recording.recorder import Recorder
from slotwise.scheduler.core import Core
from slotwise.scheduler.cycle import CycleResult
from slotwise.scheduler.events import Event, JobEnded, JobsLinedUp


class SchedulerFeed:
    """The one way to change the scheduler, so that the recording misses nothing."""

    def __init__(self, core: Core, recorder: Recorder | None, journal: Journal) -> None:
        self.recorder = recorder
        self.cycle_due = True
        self.lines_in_doubt = False
        """Whether anything has happened that could change who should have a room next."""
        self._core = core
        self._journal = journal

    def tell(self, event: Event, now_ms: int) -> None:
        (self.recorder or self._core).apply(event, now_ms)
        if type(event) is not JobsLinedUp:
            self.cycle_due = True
            self.lines_in_doubt |= not (type(event) is JobEnded and event.heir)

    def cycle_if_due(self, now_ms: int, max_starts: int | None) -> CycleResult | None:
        if not self.cycle_due:
            wake_ms = self._core.next_wake_ms()
            if wake_ms is None or wake_ms > now_ms:
                return None
        with metrics.CYCLE_SECONDS.time():
            result = (self.recorder or self._core).cycle(now_ms, max_starts=max_starts)
        self.cycle_due = result.more
        self.lines_in_doubt |= bool(result.starts or result.evictions or result.reasons)
        for key, value in result.memory.items():
            self._journal.changes.values[ValueKind.MEMORY, key] = value
        return result
