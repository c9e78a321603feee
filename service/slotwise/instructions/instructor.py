"""Giving an instruction, and waiting for its answers."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from slotwise.common.waiting import wait_for
from slotwise.db.database import OUTAGE_ERRORS, Database
from slotwise.db.notifications import Channel, Listener
from slotwise.instructions import store
from slotwise.instructions.members import Member
from slotwise.v1.instructions_pb2 import Answer, Instruction


class Instructor:
    def __init__(self, database: Database, listener: Listener) -> None:
        self._database = database
        self._waiting: set[asyncio.Event] = set()
        listener.subscribe(Channel.ANSWERS, self._wake_all)

    async def ask(
        self, members: Sequence[Member], instruction: Instruction, seconds: float
    ) -> list[Answer | None]:
        """Gives each member's answer, or None if it gave none in time. It may still have obeyed."""
        deadline, news = time.monotonic() + seconds, asyncio.Event()
        answers: dict[int, Answer] = {}
        self._waiting.add(news)
        try:
            ids = await store.ask(self._database, members, instruction, seconds)
            while len(answers) < len(ids) and (left := deadline - time.monotonic()) > 0:
                await wait_for(news, left)
                news.clear()
                answers |= await store.answers(self._database, set(ids) - answers.keys())
        finally:
            self._waiting.remove(news)
        with suppress(*OUTAGE_ERRORS):
            await store.withdraw(self._database, ids)
        return [answers.get(one) for one in ids]

    def _wake_all(self) -> None:
        for news in self._waiting:
            news.set()
