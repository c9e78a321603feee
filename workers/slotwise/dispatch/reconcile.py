"""Reconcile items: what the end of a reservation means for its task."""

from collections.abc import Mapping
from typing import NamedTuple

from google.protobuf.message import DecodeError
from grpc import StatusCode

from slotwise.common.errors import InputError
from slotwise.common.ids import parse_task_id
from slotwise.dispatch.backends import Backends
from slotwise.dispatch.calls import Reply
from slotwise.dispatch.reports import Warnings
from slotwise.dispatch.slices import Slices, expiry
from slotwise.dispatch.statuses import (
    bot_internal_error,
    classify,
    classify_ending,
    has_ended,
    was_waiting_its_turn,
)
from slotwise.pushqueue.items import Kind
from slotwise.pushqueue.outcomes import DONE, Item, Outcome, Verdict
from slotwise.remoteworkers.reservations_pb2 import RESERVATION_CANCELLED, Reservation
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.transitions.locking import change_tasks
from slotwise.tasks.transitions.requeue import end_abandoned_attempt, requeue_evicted_gang, resubmit
from slotwise.v1.payload_pb2 import TaskPayload
from slotwise.v1.scheduling_pb2 import Eviction

_NOT_OURS = Verdict(Outcome.IGNORE, message="its payload is not a task")


class _Ending(NamedTuple):
    reservation_id: str
    reservation: Reservation
    payload: TaskPayload
    key: int


class Reconciler:
    def __init__(
        self, store: TaskStore, backends: Backends, slices: Slices, warnings: Warnings
    ) -> None:
        self._store = store
        self._backends = backends
        self._slices = slices
        self._warnings = warnings

    async def handle(self, items: list[Item]) -> list[Verdict]:
        """Fetches the reservations of one pool's items, and moves their tasks on."""
        pool, ids = items[0].pool, list({item.reservation_id: None for item in items})
        replies = dict(zip(ids, await self._backends.get(pool, ids), strict=True))
        verdicts = await self.reconcile(pool, replies)
        return [verdicts[item.reservation_id] for item in items]

    async def reconcile(self, pool: str, replies: Mapping[str, Reply]) -> dict[str, Verdict]:
        """Acts on the answers to a get. Both they and the verdicts are keyed by reservation id."""
        verdicts, endings = {}, []
        for reservation_id, reply in replies.items():
            verdicts[reservation_id] = reply.verdict(classify(Kind.RECONCILE, reply.code).outcome)
            if reply.reservation and has_ended(reply.reservation):
                if ending := _ending(reservation_id, reply.reservation):
                    endings.append(ending)
                else:
                    verdicts[reservation_id] = _NOT_OURS
        return verdicts | await self._apply(pool, endings) if endings else verdicts

    async def _apply(self, pool: str, endings: list[_Ending]) -> dict[str, Verdict]:
        rows = await self._store.read(ending.key for ending in endings)
        interrupted, unclaimed = [], []
        for ending in endings:
            row = rows.get(ending.key)
            if row is None or (row.pool, row.reservation_id) != (pool, ending.reservation_id):
                continue
            reservation = ending.reservation
            is_blameless = reservation.HasField("eviction") or was_waiting_its_turn(reservation)
            if row.reapable and not is_blameless:
                unclaimed.append(ending)
            else:
                interrupted.append(ending)
        if interrupted:
            async with change_tasks(self._store, [ending.key for ending in interrupted]) as change:
                for ending in interrupted:
                    _interrupt(change, ending)
        return await self._expire(pool, unclaimed)

    async def _expire(self, pool: str, endings: list[_Ending]) -> dict[str, Verdict]:
        requests = {}
        for reservation_id, reservation, payload, _ in endings:
            status = Reply.of(reservation.status)
            if cause := classify_ending(reservation):
                requests[reservation_id] = expiry(payload, *cause)
            elif reservation.state != RESERVATION_CANCELLED and status.code != StatusCode.CANCELLED:
                self._warnings.warn(
                    "a reservation ended in an unexpected way",
                    pool=pool,
                    code=status.code.name,
                    task_id=payload.task_id,
                    error=status.message,
                )
        replies = await self._slices.expire([*requests.values()])
        return {
            reservation_id: DONE
            if reply.code is StatusCode.OK
            else reply.verdict(Outcome.TRANSIENT)
            for reservation_id, reply in zip(requests, replies, strict=True)
        }


def _ending(reservation_id: str, reservation: Reservation) -> _Ending | None:
    payload = TaskPayload()
    try:
        if reservation.payload.Unpack(payload):
            return _Ending(reservation_id, reservation, payload, parse_task_id(payload.task_id))
    except (DecodeError, InputError):
        pass
    return None


def _interrupt(change: Change, ending: _Ending) -> None:
    """Requeues a task or ends its attempt. It may have been claimed since, so both are tried."""
    reservation_id, reservation, _, key = ending
    if reservation.HasField("eviction"):
        eviction = reservation.eviction
        never_ready = eviction.cause == Eviction.GANG_NOT_READY
        requeue_evicted_gang(change, key, reservation_id, backoff=never_ready)
        end_abandoned_attempt(change, key, reservation_id, eviction.message, eviction)
    else:
        if was_waiting_its_turn(reservation):
            resubmit(change, key, reservation_id)
        cause = bot_internal_error(reservation) or reservation.status.message
        message, answered = cause or "the bot gave no result", reservation.HasField("result")
        end_abandoned_attempt(change, key, reservation_id, message, bot_answered=answered)
