"""The Instructions service, which bots call."""

from collections.abc import AsyncIterator

from slotwise.db.database import Database
from slotwise.instructions import store
from slotwise.instructions.courier import Courier
from slotwise.server.errors import invalid, reading
from slotwise.server.rpc import Call, allow
from slotwise.server.tokens import Role
from slotwise.tasks.checks import check_text
from slotwise.v1.instructions_pb2 import (
    AnswerInstructionRequest,
    AnswerInstructionResponse,
    Delivery,
    WatchInstructionsRequest,
)


class InstructionsService:
    def __init__(self, database: Database, courier: Courier) -> None:
        self._database = database
        self._courier = courier

    @allow(Role.BOT)
    def watch_instructions(
        self, request: WatchInstructionsRequest, call: Call
    ) -> AsyncIterator[Delivery]:
        if not request.bot_id:
            raise invalid("bot_id", "it must name the bot")
        with reading("bot_id"):
            check_text(request.bot_id)
        return self._courier.watch(request.bot_id)

    @allow(Role.BOT)
    async def answer_instruction(
        self, request: AnswerInstructionRequest, call: Call
    ) -> AnswerInstructionResponse:
        with reading("attempt_token"):
            check_text(request.attempt_token)
        await store.answer(self._database, request.id, request.attempt_token, request.answer)
        return AnswerInstructionResponse()
