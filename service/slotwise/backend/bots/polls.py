"""Answering bots, once all that the answers say has been committed."""

from slotwise.backend.bots import sessions
from slotwise.backend.model.records import Bot, Lease, Poll
from slotwise.backend.model.wire import forms_of
from slotwise.backend.state.pool import PoolState, ms
from slotwise.remoteworkers import bots_pb2, reservations_pb2
from slotwise.v1.scheduling_pb2 import Revocation

_MAX_OFFER_BYTES = 2 * 1024 * 1024
"""The most bytes of new leases in a reply, under gRPC's default limit. The rest go in the next."""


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
    for lease_id, lease in bot.leases.items():
        if lease.revocation:
            reply.leases.add(id=lease_id, state=bots_pb2.CANCELLED, revocation=lease.revocation)
            lease.revocation_sent |= with_news
        elif lease.acknowledged:
            entry = reply.leases.add(id=lease_id, state=bots_pb2.ACTIVE)
            if not poll.brief:
                _fill(entry, lease)
        elif room_bytes > 0 or lease.listed:
            room_bytes -= _fill(reply.leases.add(id=lease_id, state=bots_pb2.PENDING), lease)
            lease.sent = True
    for lease_id in poll.strays:
        if lease_id not in bot.leases:
            stray = reply.leases.add(id=lease_id, state=bots_pb2.CANCELLED)
            stray.revocation.cause = Revocation.ABANDONED
    return reply


def _fill(entry: bots_pb2.Lease, lease: Lease) -> int:
    """Adds the lease's payload and placement to `entry`, and returns about how many bytes."""
    body = lease.reservation.body
    assert body is not None
    forms = forms_of(lease.assignment.allocation)
    entry.payload.CopyFrom(reservations_pb2.Reservation.FromString(body).payload)
    entry.placement.CopyFrom(forms.placement)
    entry.placement.rank = lease.rank
    return len(body) + len(forms.outcome)
