"""The bot's stream of instructions."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from weakref import WeakValueDictionary

import grpc
import structlog

from slotwise.bot.attempt import ClaimedAttempt
from slotwise.bot.instructions.handlers import Handler
from slotwise.bot.retries import Backoff, persist
from slotwise.bot.settings import BotSettings
from slotwise.common.channels import bearer
from slotwise.v1.instructions_pb2 import (
    Answer,
    AnswerInstructionRequest,
    Delivery,
    WatchInstructionsRequest,
)
from slotwise.v1.instructions_pb2_grpc import InstructionsStub

log = structlog.get_logger()

_CALL_TIMEOUT_SECONDS = 60
# An instruction can arrive before the reply to the claim that started its attempt.
_CLAIM_SECONDS = 60.0
_LOOK_AGAIN_SECONDS = 0.05

_MemberId = tuple[str, int, int]


class Inbox:
    """The inbox has each instruction obeyed once, in order for each attempt, and answers it."""

    def __init__(
        self,
        api: grpc.aio.Channel,
        settings: BotSettings,
        attempts: Callable[[], Iterable[ClaimedAttempt]],
        handlers: Mapping[str, Handler],
    ) -> None:
        self._stub = InstructionsStub(api)
        self._bot_id = settings.name
        self._metadata = bearer(settings.token)
        self._attempts = attempts
        self._handlers = handlers
        self._lines: WeakValueDictionary[_MemberId, asyncio.Lock] = WeakValueDictionary()

    async def run(self) -> None:
        backoff = Backoff("WatchInstructions")
        request = WatchInstructionsRequest(bot_id=self._bot_id)
        async with asyncio.TaskGroup() as under_way:
            while True:
                cause: str | None = "the API is stopping"
                try:
                    async for one in self._stub.WatchInstructions(request, metadata=self._metadata):
                        backoff.reset()
                        under_way.create_task(self._take(one))
                except grpc.aio.AioRpcError as error:
                    cause = error.details()
                await backoff.wait(cause)

    async def _take(self, delivery: Delivery) -> None:
        member = (delivery.task_id, delivery.attempt, delivery.rank)
        async with self._lines.setdefault(member, asyncio.Lock()):
            attempt = await self._find(member)
            if not attempt or delivery.id in attempt.obeyed:
                return
            attempt.obeyed.add(delivery.id)
            answer = await self._obey(attempt, delivery)
        request = AnswerInstructionRequest(
            id=delivery.id, attempt_token=attempt.token, answer=answer
        )
        send = partial(
            self._stub.AnswerInstruction,
            request,
            metadata=self._metadata,
            timeout=_CALL_TIMEOUT_SECONDS,
        )
        try:
            await persist("AnswerInstruction", send)
        except grpc.aio.AioRpcError as error:
            log.warning("an answer was refused", task=attempt.task_id, cause=error.details())

    async def _find(self, member: _MemberId) -> ClaimedAttempt | None:
        deadline = time.monotonic() + _CLAIM_SECONDS
        while time.monotonic() < deadline:
            for attempt in self._attempts():
                if (attempt.task_id, attempt.number, attempt.placement.rank) == member:
                    return attempt
            await asyncio.sleep(_LOOK_AGAIN_SECONDS)
        return None

    async def _obey(self, attempt: ClaimedAttempt, delivery: Delivery) -> Answer:
        handler = self._handlers.get(delivery.instruction.WhichOneof("kind") or "")
        if not handler:
            return Answer(error=f"the bot {self._bot_id} is too old for that; upgrade it")
        try:
            return await handler(attempt, delivery)
        except Exception as error:
            log.exception("an instruction failed", task=attempt.task_id)
            return Answer(error=f"the bot failed: {error!r}")
