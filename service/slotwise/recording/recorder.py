"""Records a core: every event it takes in, every cycle, and a snapshot now and then.

Store each chunk from `Recorder.take` in order, with the decisions it holds. Then
`frames.header(pool)`, the chunks from any one that starts a segment, and `frames.end_mark()` make
a file. Old chunks can be deleted up to any one that starts a segment.
"""

from collections.abc import Collection
from typing import NamedTuple

from slotwise.recording.encode import SegmentEncoder
from slotwise.recording.frames import FrameKind, pack
from slotwise.scheduler.core import Core
from slotwise.scheduler.cycle import CycleResult
from slotwise.scheduler.events import Event

SEGMENT_STEPS = 20_000
SEGMENT_AGE_MS = 3_600_000
_STEPS_PER_SNAPSHOT_ITEM = 4


class Chunk(NamedTuple):
    data: bytes
    time_ms: int
    """The time of the last event or cycle in the chunk."""
    starts_segment: bool


class Recorder:
    """A wrapper that records a core. Call `apply` and `cycle` on it, and read from `core`.

    Give it a core fresh from `Core()` or `Core.restore`. If what `take` returned could not be
    stored, start again with a new core and a new recorder.
    """

    def __init__(
        self,
        core: Core,
        now_ms: int,
        *,
        segment_steps: int = SEGMENT_STEPS,
        segment_age_ms: int | None = SEGMENT_AGE_MS,
    ) -> None:
        """A segment ends after `segment_steps` events and cycles, or more on a big farm, so
        that snapshots stay a small part of the cost; or else at its first chunk past that age."""
        self.core = core
        self._segment_steps = segment_steps
        self._segment_age_ms = segment_age_ms
        self._now_ms = now_ms
        self._number = 0
        self._events: list[Event] = []
        self._times_ms: list[int] = []
        self._frames: list[bytes] = []
        self._first: list[Chunk] = [self._start_segment()]

    def apply(self, event: Event, now_ms: int) -> None:
        self.core.apply(event, now_ms)
        self._events.append(event)
        self._times_ms.append(now_ms)

    def cycle(
        self, now_ms: int, *, max_starts: int | None = None, trace: Collection[str] | bool = False
    ) -> CycleResult:
        result = self.core.cycle(now_ms, max_starts=max_starts, trace=trace)
        self._end_batch(now_ms, max_starts, result)
        return result

    def take(self) -> list[Chunk]:
        """What has happened since the last call; empty if nothing has."""
        if self._events:
            self._end_batch(self._times_ms[-1], None, None)
        chunks, self._first = self._first, []
        if self._frames:
            chunks.append(Chunk(b"".join(self._frames), self._now_ms, starts_segment=False))
            self._frames.clear()
            if self._steps_left <= 0 or self._segment_is_old():
                chunks.append(self._start_segment())
        return chunks

    def _segment_is_old(self) -> bool:
        age_ms = self._now_ms - self._segment_start_ms
        return self._segment_age_ms is not None and age_ms >= self._segment_age_ms

    def _start_segment(self) -> Chunk:
        state = self.core.snapshot()
        items = len(state.hosts) + len(state.pending) + len(state.running) + len(state.memory)
        self._steps_left = max(self._segment_steps, _STEPS_PER_SNAPSHOT_ITEM * items)
        self._segment_start_ms = self._now_ms
        self._encoder = SegmentEncoder()
        body = self._encoder.snapshot(self._number, state).SerializeToString()
        self._number += 1
        frame = pack(FrameKind.SNAPSHOT, self._now_ms, body)
        return Chunk(frame, self._now_ms, starts_segment=True)

    def _end_batch(self, now_ms: int, max_starts: int | None, result: CycleResult | None) -> None:
        ages_ms = [now_ms - time_ms for time_ms in self._times_ms]
        message = self._encoder.batch(self._number, self._events, ages_ms)
        if result is not None:
            self._encoder.add_cycle(message, max_starts, result)
        kind = FrameKind.EVENTS if result is None else FrameKind.CYCLE
        self._frames.append(pack(kind, now_ms, message.SerializeToString()))
        self._steps_left -= len(self._events) + 1
        self._now_ms = now_ms
        self._number += 1
        self._events.clear()
        self._times_ms.clear()
