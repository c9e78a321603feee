"""The Relays service."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

import structlog

from slotwise.common.command_tokens import task_key_in
from slotwise.relays.switchboard import Switchboard
from slotwise.relays.targets import check_target, target_member
from slotwise.server.errors import reading
from slotwise.server.rpc import Call, allow
from slotwise.server.tokens import Role
from slotwise.tasks.checks import check_text
from slotwise.tasks.queries.finder import TaskFinder
from slotwise.v1.relays_pb2 import BotFrame, ClientFrame

log = structlog.get_logger()


class RelaysService:
    def __init__(self, finder: TaskFinder, switchboard: Switchboard) -> None:
        self._finder = finder
        self._switchboard = switchboard

    @allow(Role.USER)
    async def open_relay(
        self, frames: AsyncIterator[ClientFrame], call: Call
    ) -> AsyncGenerator[BotFrame]:
        first = await anext(frames, ClientFrame())
        target = first.open
        check_target(target)
        view = await self._finder.owned(target.task_id, call.caller, "reach into")
        member = target_member(view, target)
        if target.validate_only:
            yield BotFrame(end=BotFrame.End())
            return
        # A task's launcher must last as long as the task, which no revocation ends.
        call.outlives_token = task_key_in(call.caller.secret) == view.key
        to = target.WhichOneof("kind")
        log.info("opening a relay", task=target.task_id, user=call.caller.name, to=to)
        async with aclosing(self._switchboard.open(member, first, frames)) as replies:
            async for reply in replies:
                yield reply

    @allow(Role.BOT)
    async def join_relay(
        self, frames: AsyncIterator[BotFrame], call: Call
    ) -> AsyncGenerator[ClientFrame]:
        first = await anext(frames, BotFrame())
        with reading("join.attempt_token"):
            check_text(first.join.attempt_token)
        replies = await self._switchboard.join(first, frames, call.caller.secret)
        async with aclosing(replies):
            async for reply in replies:
                yield reply
