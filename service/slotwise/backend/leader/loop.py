"""The leader's loop. Calls queue their work; a tick does it, commits it, and only then answers."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from slotwise.backend import metrics
from slotwise.backend.bots import drains, sessions
from slotwise.backend.bots.polls import answer_polls
from slotwise.backend.leader.election import Term
from slotwise.backend.parsing.parser import RequestParse, RequestParser
from slotwise.backend.reservations import assignments, queueing
from slotwise.backend.reservations.scheduling import schedule
from slotwise.backend.settings import BackendSettings
from slotwise.backend.state.ended import EndedIds
from slotwise.backend.state.pool import PoolState
from slotwise.backend.state.unparsed import UnparsedReservations
from slotwise.backend.store.archive import Archive
from slotwise.backend.store.reads import PoolReader
from slotwise.db.bulk import Writes
from slotwise.db.database import Database
from slotwise.recording.recorder import Chunk
from slotwise.server.errors import RefusedError, overloaded, unavailable

Answer = TypeVar("Answer")

_TICK_WEIGHT = 2000
"""About how many reservations one tick creates, cancels or times out."""
_LONG_SECONDS = 0.05
"""The most time that a tick spends on questions. The rest wait for the next tick."""
_PAUSE_SECONDS = 0.003
_PUT_OFF_MS = 100
"""How long the ends of settled reservations may wait to share the next commit."""
MAX_BACKLOG = 100_000
_SLOW_SNAPSHOT_RESERVATIONS = 200_000
_LONGEST_SLEEP_MS = 3_600_000


@dataclass(slots=True)
class _Work:
    do: Callable[[PoolState], Any]
    answer: asyncio.Future[Any]
    ids: Sequence[str] = ()
    weight: int = 1


def _not_leading(pool: str) -> RefusedError:
    return unavailable(f"this backend does not lead the pool {pool} just now")


class Leader:
    """The loop that leads a pool for one term. Calls that come before `run` wait for it."""

    def __init__(self, database: Database, settings: BackendSettings, term: Term) -> None:
        self.term = term
        self.reader = PoolReader(database, settings.pool)
        self._pool = settings.pool
        self._archive = Archive(database, settings.pool)
        self._state: PoolState | None = None
        self._closed = False
        self._woken = asyncio.Event()
        self._alarm: tuple[int, asyncio.TimerHandle] | None = None
        self._commit_by_ms: int | None = None
        self._from_bots: list[_Work] = []
        self._from_others: deque[_Work] = deque()
        self._backlog = 0
        self._questions: deque[_Work] = deque()
        self._under_way: list[_Work] = []
        self.unparsed = UnparsedReservations()
        self.ended_ids = EndedIds()
        self.parser = RequestParser(self._note_parsed)

    def _note_parsed(self, parse: RequestParse) -> None:
        self.unparsed.note_finished(parse)
        self._woken.set()

    def change(
        self, do: Callable[[PoolState], Answer], ids: Sequence[str] = (), weight: int = 1
    ) -> asyncio.Future[Answer]:
        """Queues `do` for a tick. It may refuse only before it changes anything.

        It may ask `ReservationTable.has_ended` about the reservations in `ids`.
        """
        if self._backlog > MAX_BACKLOG:
            raise overloaded(f"the backend has {MAX_BACKLOG:,} changes waiting; try again shortly")
        work = self._work(do, ids, weight)
        self._from_others.append(work)
        self._backlog += weight
        return work.answer

    def hear_bot(self, do: Callable[[PoolState], Answer]) -> asyncio.Future[Answer]:
        """Queues a bot's change for the next tick, ahead of any backlog."""
        work = self._work(do)
        self._from_bots.append(work)
        return work.answer

    def ask(self, do: Callable[[PoolState], Answer]) -> asyncio.Future[Answer]:
        """Reads memory at a moment when all of it is committed."""
        work = self._work(do)
        self._questions.append(work)
        return work.answer

    def _work(
        self, do: Callable[[PoolState], Any], ids: Sequence[str] = (), weight: int = 1
    ) -> _Work:
        if self._closed:
            raise _not_leading(self._pool)
        self._woken.set()
        return _Work(do, asyncio.get_running_loop().create_future(), ids, weight)

    async def run(self, state: PoolState) -> None:
        """Ticks until something raises. Memory is then in doubt, so the next term rebuilds it."""
        self._state = state
        while True:
            self._woken.clear()
            began = time.monotonic()
            await self._tick(state)
            waiting = self._from_others or self._questions or state.reservations.unparsed.ready
            if (
                waiting
                or state.bots.changed
                or (state.scheduler.cycle_due and not state.regrouping.absent)
            ):
                # A call takes many turns of the event loop to arrive, so a long tick leaves a gap.
                was_long = time.monotonic() - began > _LONG_SECONDS
                await asyncio.sleep(_PAUSE_SECONDS if was_long else 0)
            else:
                self._set_alarm(state)
                await self._woken.wait()

    async def _tick(self, state: PoolState) -> None:
        from_others = self._take_from_others()
        await self._look_up_ended(state, from_others)
        await self.term.confirm()
        from_bots, self._from_bots = self._from_bots, []
        self._under_way += from_bots
        state.now_ms, state.awake_ms = self.term.now_ms(), self.term.awake_ms()

        results = [_attempt(work, state, RefusedError) for work in from_bots + from_others]
        queueing.let_in_parsed(state, _TICK_WEIGHT)
        _review_deadlines(state)
        schedule(state)
        says_nothing = not from_others and all(result is None for result in results)
        ended = () if says_nothing and self._put_off_commit(state) else await self._commit(state)

        # Bots are answered first, as tasks wait for them.
        answer_polls(state)
        for work, result in zip(from_bots + from_others, results, strict=True):
            _resolve(work.answer, result)
        self._under_way = []
        for watcher in state.end_watchers.take(ended):
            _resolve(watcher, None)
        until = time.monotonic() + _LONG_SECONDS
        while self._questions and time.monotonic() < until:
            work = self._questions.popleft()
            if not work.answer.done():
                _resolve(work.answer, _attempt(work, state, Exception))

    def _take_from_others(self) -> list[_Work]:
        taken: list[_Work] = []
        room = _TICK_WEIGHT
        while self._from_others and room > 0:
            taken.append(self._from_others.popleft())
            room -= taken[-1].weight
        self._backlog -= _TICK_WEIGHT - room
        self._under_way += taken
        return taken

    async def _look_up_ended(self, state: PoolState, taken: list[_Work]) -> None:
        ids = [one for work in taken for one in self.ended_ids.maybe_stored(work.ids)]
        state.reservations.start_tick(await self.reader.ended(ids) if ids else {})

    def _put_off_commit(self, state: PoolState) -> bool:
        """Leaves settled ends for the next commit, if nobody is to hear of anything just now.

        A bot repeats its completions until a poll is answered, so a failover loses none of them.
        """
        changes, answers = state.journal.changes, state.answers
        if changes.ended or not changes.dropped:
            return False
        if answers.bots or answers.replaced or self._questions or any(state.end_watchers):
            return False
        if self._commit_by_ms is None:
            self._commit_by_ms = state.awake_ms + _PUT_OFF_MS
        return state.awake_ms < self._commit_by_ms

    async def _commit(self, state: PoolState) -> Sequence[str]:
        """Stores the changes so far, and returns the ids of the reservations that ended."""
        self._commit_by_ms = None
        chunks = await _take_recording(state)
        if not (state.journal.changes or chunks):
            return ()
        changes = state.journal.take()
        if ids := [key for key, one in changes.reservations.items() if one.body is None]:
            for key, body in (await self.reader.bodies(ids)).items():
                changes.reservations[key].body = body
        writes = Writes()
        changes.add_to(writes, self._pool, state.now_ms)
        state.recorded_bytes = self._archive.append(writes, state.recorded_bytes, chunks)
        with metrics.COMMIT_SECONDS.time():
            await self.term.commit(writes)
        for reservation in changes.reservations.values():
            reservation.mark_stored(len(state.reservations))
        for reservation in changes.dropped.values():
            reservation.take_apart()
        self.ended_ids.note_stored(changes.ended, state.now_ms)
        return [*changes.ended, *changes.dropped]

    def _set_alarm(self, state: PoolState) -> None:
        now_ms, awake_ms = self.term.now_ms(), self.term.awake_ms()
        times = (
            (state.regrouping.until_ms if state.regrouping.absent else None, awake_ms),
            (None if state.regrouping.absent else state.core.next_wake_ms(), now_ms),
            (state.reservations.deadlines.next_ms(), now_ms),
            (state.bots.drain_deadlines.next_ms(), now_ms),
            (state.suspects.deadlines.next_ms(), now_ms),
            (self._commit_by_ms, awake_ms),
            (state.bots.deadlines.next_ms(), awake_ms),
            (state.reservations.gang_deadlines.next_ms(), awake_ms),
        )
        wait_ms = min([_LONGEST_SLEEP_MS, *(due - now for due, now in times if due is not None)])
        if self._alarm:
            if self._alarm[0] <= awake_ms + wait_ms + 1:
                return
            self._alarm[1].cancel()
        timer = asyncio.get_running_loop().call_later(max(1, wait_ms) / 1000, self._ring)
        self._alarm = (awake_ms + wait_ms, timer)

    def _ring(self) -> None:
        self._alarm = None
        self._woken.set()

    def close(self) -> None:
        """Fails every call that waits. What it asked for may or may not have been committed."""
        self._closed = True
        if self._alarm:
            self._alarm[1].cancel()
        queued = (*self._under_way, *self._from_bots, *self._from_others, *self._questions)
        answers = [work.answer for work in queued]
        if state := self._state:
            answers += [bot.poll.answer for bot in state.bots.values() if bot.poll]
            answers += [poll.answer for _, poll in state.answers.replaced]
            answers += state.end_watchers
        for answer in answers:
            _resolve(answer, _Failure(_not_leading(self._pool)))
        self._state = None


class CurrentLeader:
    """The place where the services find the present term's leader, if this process leads."""

    def __init__(self, settings: BackendSettings) -> None:
        self.settings = settings
        self.active: Leader | None = None

    @property
    def leader(self) -> Leader:
        if self.active is None:
            raise _not_leading(self.settings.pool)
        return self.active


@dataclass(slots=True)
class _Failure:
    error: Exception


def _attempt(work: _Work, state: PoolState, harmless: type[Exception]) -> object:
    try:
        return work.do(state)
    except harmless as error:
        return _Failure(error)


def _resolve(answer: asyncio.Future[Any], result: object) -> None:
    if answer.done():
        return
    if isinstance(result, _Failure):
        answer.set_exception(result.error)
        # Its caller may have gone, and that is no fault to log.
        answer.exception()
    else:
        answer.set_result(result)


async def _take_recording(state: PoolState) -> list[Chunk]:
    if state.scheduler.recorder is None:
        return []
    if len(state.reservations) < _SLOW_SNAPSHOT_RESERVATIONS:
        return state.scheduler.recorder.take()
    # A snapshot may be due, and calls must be taken in while it is made.
    return await asyncio.to_thread(state.scheduler.recorder.take)


def _review_deadlines(state: PoolState) -> None:
    for bot in state.bots.deadlines.take_due(state.awake_ms, _TICK_WEIGHT):
        sessions.review(state, bot)
    for reservation in state.reservations.gang_deadlines.take_due(state.awake_ms, _TICK_WEIGHT):
        assignments.time_out_gang(state, reservation)
    for bot in state.bots.drain_deadlines.take_due(state.now_ms, _TICK_WEIGHT):
        drains.review(state, bot)
    for streak in state.suspects.deadlines.take_due(state.now_ms, _TICK_WEIGHT):
        state.suspects.review(streak, state.now_ms)
    for reservation in state.reservations.deadlines.take_due(state.now_ms, _TICK_WEIGHT):
        queueing.review(state, reservation)
