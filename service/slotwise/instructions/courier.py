"""Carrying instructions from the table to the bots whose streams this API has."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from slotwise.db.database import OUTAGE_ERRORS, Database
from slotwise.db.notifications import Channel, Listener
from slotwise.instructions import store
from slotwise.v1.instructions_pb2 import Delivery

_RETRY_SECONDS = 0.5
_TIDY_SECONDS = 60.0


@dataclass(slots=True, eq=False)
class _Watch:
    """One bot's stream."""

    unanswered: list[Delivery] = field(default_factory=list)
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class Courier:
    """The courier makes one query for each wake-up, however many bots watch."""

    def __init__(self, database: Database, listener: Listener) -> None:
        self._database = database
        self._watches: dict[_Watch, str] = {}
        self._unread_bots: set[str] = set()
        self._wake = asyncio.Event()
        self._is_closed = False
        self._tidy_at = time.monotonic() + _TIDY_SECONDS
        listener.subscribe(Channel.INSTRUCTIONS, lambda: self._read_for(*self._watches.values()))

    async def watch(self, bot: str) -> AsyncIterator[Delivery]:
        """Gives each of the bot's unanswered instructions once, until the courier is closed."""
        watch = _Watch()
        sent: set[int] = set()
        self._watches[watch] = bot
        self._read_for(bot)
        try:
            while not self._is_closed:
                await watch.changed.wait()
                watch.changed.clear()
                fresh = [one for one in watch.unanswered if one.id not in sent]
                sent = {one.id for one in watch.unanswered}
                for delivery in fresh:
                    yield delivery
        finally:
            del self._watches[watch]

    def close(self) -> None:
        """Ends the streams, so that their bots move to another API at once."""
        self._is_closed = True
        for watch in self._watches:
            watch.changed.set()

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            bots, self._unread_bots = self._unread_bots, set()
            try:
                await self._hand_out(bots)
                if time.monotonic() > self._tidy_at:
                    self._tidy_at = time.monotonic() + _TIDY_SECONDS
                    await store.forget_stale(self._database)
            except OUTAGE_ERRORS:
                await asyncio.sleep(_RETRY_SECONDS)
                self._read_for(*bots)

    def _read_for(self, *bots: str) -> None:
        if bots:
            self._unread_bots.update(bots)
            self._wake.set()

    async def _hand_out(self, bots: set[str]) -> None:
        by_bot = defaultdict(list)
        for bot, delivery in await store.unanswered(self._database, bots):
            by_bot[bot].append(delivery)
        for watch, bot in self._watches.items():
            if bot in by_bot:
                watch.unanswered = by_bot[bot]
                watch.changed.set()
