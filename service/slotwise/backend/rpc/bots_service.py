"""The Bots service."""

import asyncio
import contextlib

from slotwise.backend.bots import polls, sessions
from slotwise.backend.leader.loop import CurrentLeader
from slotwise.backend.model.records import Poll
from slotwise.backend.model.validation import MAX_LEASES, check_bot_id, check_parent
from slotwise.backend.state.pool import PoolState, ms
from slotwise.remoteworkers import bots_pb2
from slotwise.server.errors import RefusedError, invalid
from slotwise.server.rpc import Call, allow
from slotwise.server.tokens import Role

_MAX_DEADLINE_MARGIN_SECONDS = 5.0


class BotsService:
    def __init__(self, current: CurrentLeader) -> None:
        self._current = current
        self._settings = current.settings

    @allow(Role.BOT)
    async def create_bot_session(
        self, request: bots_pb2.CreateBotSessionRequest, call: Call
    ) -> bots_pb2.BotSession:
        check_parent(self._settings.pool, request.parent)
        check_bot_id(request.bot_session.bot_id)

        def open_session(state: PoolState) -> bots_pb2.BotSession:
            earlier = state.bots.get(request.bot_session.bot_id)
            was_open = bool(earlier and earlier.session)
            bot = sessions.open_session(state, request.bot_session, call.caller.token_id)
            reply = polls.describe(state, bot)
            reply.replaced_another = was_open
            return reply

        return await self._current.leader.hear_bot(open_session)

    @allow(Role.BOT)
    async def update_bot_session(
        self, request: bots_pb2.UpdateBotSessionRequest, call: Call
    ) -> bots_pb2.BotSession:
        if len(request.bot_session.leases) > MAX_LEASES:
            raise invalid("bot_session.leases", f"at most {MAX_LEASES:,} are allowed")
        leader = self._current.leader
        until_ms = leader.term.awake_ms() + ms(self._poll_seconds(call))
        poll = Poll(asyncio.get_running_loop().create_future(), request.bot_session.hold, until_ms)
        token_id = call.caller.token_id
        try:
            await leader.hear_bot(lambda state: sessions.update(state, request, token_id, poll))
            return await poll.answer
        except asyncio.CancelledError:
            poll.answer.cancel()
            with contextlib.suppress(RefusedError):
                leader.hear_bot(lambda state: sessions.hang_up(state, request.name, poll))
            raise

    def _poll_seconds(self, call: Call) -> float:
        seconds = min(self._settings.poll_timeout, self._settings.session_timeout / 2)
        if call.seconds_left is None:
            return seconds
        margin = min(_MAX_DEADLINE_MARGIN_SECONDS, call.seconds_left / 2)
        return min(seconds, call.seconds_left - margin)
