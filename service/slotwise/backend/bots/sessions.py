"""Bots' sessions: opening them, taking in their updates, and losing them."""

import secrets
from collections.abc import Collection, Iterator

import structlog

from slotwise.backend.model.records import Bot, Lease, Poll
from slotwise.backend.model.validation import MAX_MESSAGE_LENGTH, check_description
from slotwise.backend.model.wire import host_of
from slotwise.backend.reservations import assignments
from slotwise.backend.state.load import hear_load
from slotwise.backend.state.pool import PoolState, ms
from slotwise.common.errors import printable, quoted
from slotwise.common.ids import instance_name
from slotwise.common.units import format_duration
from slotwise.remoteworkers import bots_pb2
from slotwise.server.errors import RefusedError, denied, failed_precondition, not_found

log = structlog.get_logger()

_UNDER_WAY = (bots_pb2.PENDING, bots_pb2.ACTIVE)
_REPEAT_REVOCATION_MS = 1000
"""How soon a bot that may have missed a revocation is told again."""
_REDIAL_MS = 50
"""How long a bot that hung up still counts as polling. It may have done so just to send news."""


def open_session(state: PoolState, message: bots_pb2.BotSession, token_id: int) -> Bot:
    check_description(message, state.core.farm)
    name = message.bot_id
    bot = state.bots.get(name)
    if bot is None:
        bot = Bot(name, token_id, message, host_of(name, message.worker))
        state.bots.add(bot)
    elif bot.session:
        _check_owner(bot, token_id)
        close_session(state, bot, f"bot {name} restarted", may_still_run=False)
    for lease in list(bot.lost_leases.values()):
        assignments.release(state, lease)
    # The bot's name is in the session's, so an ended session is known without being kept.
    prefix = f"{instance_name(state.settings.pool)}/botSessions/"
    bot.session = f"{prefix}{name.encode().hex()}-{secrets.token_hex(8)}"
    bot.token_id, bot.takes_leases_ahead = token_id, message.takes_leases_ahead
    _describe(state, bot, message)
    _hear(state, bot)
    hear_load(state, bot, message.load)
    arm(state, bot)
    log.info("a bot joined", bot=name)
    return bot


def _check_owner(bot: Bot, token_id: int) -> None:
    if bot.token_id != token_id:
        raise denied(f"the bot name {quoted(bot.name)} is in use by another token")


def _ended(bot: Bot) -> RefusedError:
    return failed_precondition(f"this session of {quoted(bot.name)} has ended; open a new one")


def _owner(state: PoolState, session: str) -> Bot | None:
    try:
        return state.bots.get(bytes.fromhex(session.rpartition("/")[2].partition("-")[0]).decode())
    except ValueError:
        return None


def _find(state: PoolState, session: str, token_id: int) -> Bot:
    bot = _owner(state, session)
    if bot is None:
        raise not_found("name", f"there is no session {quoted(session)}")
    if bot.session != session:
        raise _ended(bot)
    _check_owner(bot, token_id)
    return bot


def _describe(state: PoolState, bot: Bot, message: bots_pb2.BotSession) -> None:
    bot.description = bots_pb2.BotSession(
        status=message.status,
        status_message=printable(message.status_message[:MAX_MESSAGE_LENGTH]),
        version=message.version,
        worker=message.worker,
    )
    host = host_of(bot.name, message.worker)
    if bot.leases and host.resources != bot.host.resources:
        state.configuration.mark_reconfigured(state.now_ms)
    bot.host = host
    state.configuration.learn_resources(host.resources)


def _hear(state: PoolState, bot: Bot) -> None:
    bot.heard_ms, bot.last_seen_ms = state.awake_ms, state.now_ms
    state.regrouping.unheard.discard(bot)
    if bot.online:
        bot.online_ms, bot.lately_online = state.awake_ms, True


def _redescribe(
    state: PoolState, bot: Bot, message: bots_pb2.BotSession, mask: Collection[str]
) -> bool:
    """Takes in the bot's status and description, and returns whether they changed."""
    old = bot.description
    status, text, worker = old.status, old.status_message, old.worker
    if message.status and (not mask or "status" in mask):
        status, text = message.status, printable(message.status_message[:MAX_MESSAGE_LENGTH])
    if message.HasField("worker") and (not mask or "worker" in mask):
        worker = message.worker
    if (status, text, worker) == (old.status, old.status_message, old.worker):
        return False
    new = bots_pb2.BotSession(
        status=status, status_message=text, version=old.version, worker=worker
    )
    check_description(new, state.core.farm)
    _hear(state, bot)
    _describe(state, bot, new)
    return True


def update(
    state: PoolState,
    request: bots_pb2.UpdateBotSessionRequest,
    token_id: int,
    poll: Poll,
) -> None:
    """Takes in what the bot reports, and decides when `poll` is answered."""
    bot = _find(state, request.name, token_id)
    message = request.bot_session
    mask = {path.partition(".")[0] for path in request.update_mask.paths} - {"*"}
    reported = _redescribe(state, bot, message, mask)
    _hear(state, bot)
    hear_load(state, bot, message.load)
    if bot.poll:
        state.answers.add_replaced(bot, bot.poll)
    bot.poll = poll
    state.regrouping.absent.discard(bot)
    if bot.polling_until_ms is None:
        state.bots.mark_changed(bot)
    bot.polling_until_ms = poll.until_ms
    bot.takes_leases_ahead = message.takes_leases_ahead
    if bot.takes_leases_ahead:
        state.lines.to_fill[bot] = None
    if not mask or "leases" in mask:
        reported |= _take_leases(state, bot, message, poll)
        leaving = bot.description.status == bots_pb2.BOT_TERMINATING
        if leaving and all(_is_over(message, lease) for lease in message.leases):
            bot.poll = None
            state.answers.add_replaced(bot, poll)
            close_session(state, bot, f"bot {bot.name} shut down", may_still_run=False)
    if reported and not message.hold:
        state.answers.add(bot)
    arm(state, bot)


def _is_over(message: bots_pb2.BotSession, report: bots_pb2.Lease) -> bool:
    """Returns whether a report is the bot's last word on a lease.

    In the plain protocol, CANCELLED is final. A bot that sets `hold` says CANCELLED while it stops
    the command, and COMPLETED afterwards.
    """
    let_go = report.state == bots_pb2.CANCELLED and not message.hold
    return let_go or report.state == bots_pb2.COMPLETED


def _take_leases(state: PoolState, bot: Bot, message: bots_pb2.BotSession, poll: Poll) -> bool:
    """Takes in the leases that an update lists. Returns whether any was acknowledged or ended."""
    reported = False
    listed: dict[str, int] = {}
    strays = []
    over: list[tuple[Lease, bots_pb2.Lease]] = []
    for report in message.leases:
        lease_id, lease_state = report.id, report.state
        lease = bot.leases.get(lease_id)
        if lease and report.gang_ready:
            assignments.mark_ready(state, lease)
        if lease_state not in _UNDER_WAY and _is_over(message, report):
            reported = True
            if lease and (not report.given_back or _is_same_offer(lease, report)):
                over.append((lease, report))
        elif lease is None:
            strays.append(lease_id)
        else:
            listed[lease_id] = lease_state
            lease.sent = lease.listed = True
            if lease_state != bots_pb2.PENDING:
                reported |= not lease.acknowledged
                lease.acknowledged, lease.unreported_since_ms = True, None
                lease.taken_back = False
            elif lease.assignment.behind:
                lease.unreported_since_ms = None
    for lease, report in sorted(over, key=_turn):
        if bot.leases.get(report.id) is not lease:
            continue
        if report.given_back:
            assignments.give_back(state, lease)
        else:
            assignments.complete(state, lease, report)
    for lease_id, lease in list(bot.leases.items()):
        if lease_id not in listed:
            _miss(state, bot, lease)
        elif (lease.revocation or lease.taken_back) and (
            listed[lease_id] != bots_pb2.CANCELLED or (lease.revocation and lease.revocation.force)
        ):
            _repeat(state, bot, poll, told=lease.revocation_sent)
    poll.listed = listed
    if strays:
        poll.strays = tuple(strays)
        _repeat(state, bot, poll, told=set(strays).issubset(bot.strays_told))
    return reported


def _is_same_offer(lease: Lease, report: bots_pb2.Lease) -> bool:
    """A reservation that was given back may have come to the same bot again."""
    assignment = lease.assignment
    return bool(assignment.behind) and lease.sent and report.offer in (0, assignment.started_ms)


def _turn(ending: tuple[Lease, bots_pb2.Lease]) -> int:
    """Orders the ends in a line, so that its room passes through just the leases that had it."""
    lease, report = ending
    position = lease.line.leases.index(lease) if lease.line else 0
    return -position if report.given_back or report.refused else position


def _repeat(state: PoolState, bot: Bot, poll: Poll, *, told: bool) -> None:
    """Sends a revocation at once, or after a pause if the bot has been told before.

    A bot lists a revoked lease while it stops the command, and also if our reply was lost.
    """
    if told:
        poll.until_ms = min(poll.until_ms, state.awake_ms + _REPEAT_REVOCATION_MS)
    else:
        state.answers.add(bot)


def _miss(state: PoolState, bot: Bot, lease: Lease) -> None:
    """Handles a lease that an update leaves out. The update may just have been sent before it."""
    if lease.revocation and lease.revocation_sent and not lease.acknowledged:
        assignments.release(state, lease)
        return
    lease.listed = False
    if lease.unreported_since_ms is None:
        lease.unreported_since_ms = state.awake_ms
    if not lease.acknowledged or (lease.revocation and not lease.revocation_sent):
        state.answers.add(bot)


def hang_up(state: PoolState, session: str, poll: Poll) -> None:
    """Closes a poll whose caller has stopped waiting for the answer."""
    bot = _owner(state, session)
    if bot and bot.poll is poll:
        bot.poll = None
        if bot.polling_until_ms is not None:
            bot.polling_until_ms = state.awake_ms + _REDIAL_MS
        arm(state, bot)


def close_session(state: PoolState, bot: Bot, cause: str, *, may_still_run: bool) -> None:
    for lease in sorted(bot.leases.values(), key=lambda one: not one.is_waiting):
        assignments.lose(state, lease, cause, may_still_run=may_still_run)
    if bot.poll:
        state.answers.add_replaced(bot, bot.poll)
        bot.poll.refusal = _ended(bot)
    bot.session = bot.poll = bot.polling_until_ms = None
    state.regrouping.unheard.discard(bot)
    log.info("a bot's session ended", bot=bot.name, cause=cause)


def excuse_unheard(state: PoolState, spell_ms: int) -> None:
    """Takes `spell_ms`, in which no bot could find this leader, off the unheard bots' silence."""
    for bot in state.regrouping.unheard:
        bot.heard_ms = min(state.awake_ms, bot.heard_ms + spell_ms)


def _due_times_ms(state: PoolState, bot: Bot) -> Iterator[int]:
    settings = state.settings
    if bot.poll:
        yield bot.poll.until_ms
    elif bot.session:
        yield bot.heard_ms + ms(settings.session_timeout)
        if bot.polling_until_ms is not None:
            yield bot.polling_until_ms
    elif not bot.stays_listed:
        yield bot.heard_ms + ms(settings.bot_retention)
    if bot.lately_online and not bot.online and bot.online_ms is not None:
        yield bot.online_ms + ms(settings.online_window)
    leases = bot.leases.values()
    if unreported := [since for one in leases if (since := one.unreported_since_ms) is not None]:
        yield min(unreported) + ms(settings.ack_timeout)


def arm(state: PoolState, bot: Bot) -> None:
    later_ms = state.awake_ms + ms(state.settings.bot_retention)
    state.bots.deadlines.arm(bot, min(_due_times_ms(state, bot), default=later_ms))


def review(state: PoolState, bot: Bot) -> None:
    """Acts on a bot's timeouts that have run out. A bot with an open poll is never lost."""
    settings, awake_ms = state.settings, state.awake_ms
    silent_ms = awake_ms - bot.heard_ms
    if bot.poll:
        if bot.poll.until_ms <= awake_ms:
            state.answers.add(bot)
    elif bot.session and silent_ms >= ms(settings.session_timeout):
        cause = f"bot {bot.name} was silent for {format_duration(settings.session_timeout)}"
        close_session(state, bot, cause, may_still_run=True)
    elif bot.polling_until_ms is not None and bot.polling_until_ms <= awake_ms:
        assignments.stop_polling(state, bot)
    _abandon_unreported(state, bot)
    gone_ms = 0 if bot.online or bot.online_ms is None else awake_ms - bot.online_ms
    if bot.lately_online and not bot.online and gone_ms >= ms(settings.online_window):
        bot.lately_online = False
    in_use = bot.session or bot.stays_listed
    if in_use or silent_ms < ms(settings.bot_retention):
        if not (bot.poll and bot in state.answers.bots):
            arm(state, bot)
    else:
        state.bots.forget(bot)


def _abandon_unreported(state: PoolState, bot: Bot) -> None:
    timeout = state.settings.ack_timeout
    for lease in list(bot.leases.values()):
        since_ms = lease.unreported_since_ms
        if since_ms is None or state.awake_ms - since_ms < ms(timeout):
            continue
        fault = "stopped reporting" if lease.acknowledged else "did not acknowledge"
        lease.acknowledged, lease.unreported_since_ms = False, None
        assignments.stop_polling(state, bot)
        assignments.abandon(
            state, lease, f"bot {bot.name} {fault} its lease for {format_duration(timeout)}"
        )
        state.answers.add(bot)
