"""Answering bots, once all that the answers say has been committed."""

import functools

from google.protobuf.duration_pb2 import Duration

from slotwise.backend.bots import sessions
from slotwise.backend.model.records import Bot, Lease, Poll
from slotwise.backend.model.wire import forms_of
from slotwise.backend.state.pool import PoolState, ms
from slotwise.remoteworkers import bots_pb2, reservations_pb2
from slotwise.v1.scheduling_pb2 import Revocation

_MAX_OFFER_BYTES = 2 * 1024 * 1024
"""The most bytes of new leases in a reply, under gRPC's default limit. The rest go in the next."""
_TAKEN_BACK = Revocation(cause=Revocation.TAKEN_BACK)


def answer_polls(state: PoolState) -> None:
    for bot, poll in state.answers.replaced:
        if poll.answer.done():
            continue
        if poll.refusal:
            poll.answer.set_exception(poll.refusal)
        else:
            poll.answer.set_result(_reply(state, bot, poll, with_news=False))
    for bot in state.answers.bots:
        if bot.poll and not bot.poll.answer.done():
            bot.poll.answer.set_result(_reply(state, bot, bot.poll, with_news=True))
            bot.strays_told, bot.poll = bot.poll.strays, None
            if bot.polling_until_ms is not None:
                bot.polling_until_ms = state.awake_ms + ms(state.settings.poll_gap)
        sessions.arm(state, bot)
    state.answers.clear()


def describe(state: PoolState, bot: Bot, *, brief: bool = False) -> bots_pb2.BotSession:
    reply = bots_pb2.BotSession(
        name=bot.session or "", bot_id=bot.name, status=bot.description.status
    )
    if not brief:
        reply.MergeFrom(bot.description)
    expiry_ms = bot.last_seen_ms + ms(state.settings.session_timeout)
    reply.expire_time.seconds, reply.expire_time.nanos = expiry_ms // 1000, expiry_ms % 1000 * 10**6
    return reply


def _reply(state: PoolState, bot: Bot, poll: Poll, *, with_news: bool) -> bots_pb2.BotSession:
    """Builds a poll's answer. A replaced poll gets no new lease, as its caller may not read it."""
    reply = describe(state, bot, brief=poll.brief)
    room_bytes = _MAX_OFFER_BYTES if with_news else 0
    claim_within_ms = state.lines.claim_within_ms
    for lease_id, lease in bot.leases.items():
        listed = lease.listed or lease_id in poll.listed
        if lease.revocation:
            reply.leases.add(id=lease_id, state=bots_pb2.CANCELLED, revocation=lease.revocation)
            lease.revocation_sent |= with_news
        elif lease.acknowledged:
            entry = reply.leases.add(id=lease_id, state=bots_pb2.ACTIVE)
            if not poll.brief:
                _fill(entry, lease)
        elif listed and lease.taken_back:
            reply.leases.add(id=lease_id, state=bots_pb2.CANCELLED, revocation=_TAKEN_BACK)
            lease.revocation_sent |= with_news
        elif listed and lease.assignment.behind and poll.brief:
            reply.leases.add(id=lease_id, state=bots_pb2.PENDING)
        elif room_bytes > 0 or listed:
            entry = reply.leases.add(id=lease_id, state=bots_pb2.PENDING)
            room_bytes -= _fill(entry, lease)
            if behind := lease.assignment.behind:
                entry.behind, entry.offer = behind, lease.assignment.started_ms
                # Only the bot's word frees a lease that may have reached it, so it is sent anyway.
                entry.claim_within.CopyFrom(_duration(0 if lease.taken_back else claim_within_ms))
            lease.sent = True
    for lease_id in poll.strays:
        if lease_id not in bot.leases:
            stray = reply.leases.add(id=lease_id, state=bots_pb2.CANCELLED)
            stray.revocation.cause = Revocation.ABANDONED
    return reply


@functools.cache
def _duration(milliseconds: int) -> Duration:
    return Duration(seconds=milliseconds // 1000, nanos=milliseconds % 1000 * 10**6)


def _fill(entry: bots_pb2.Lease, lease: Lease) -> int:
    """Adds the lease's payload and placement to `entry`, and returns about how many bytes."""
    body = lease.reservation.body
    assert body is not None
    forms = forms_of(lease.assignment.allocation)
    entry.payload.CopyFrom(reservations_pb2.Reservation.FromString(body).payload)
    entry.placement.CopyFrom(forms.placement)
    entry.placement.rank = lease.rank
    return len(body) + len(forms.outcome)
