"""How a new leader learns whether any API is up to tell the bots where it is."""

import asyncio
import contextlib

from slotwise.db.database import OUTAGE_ERRORS, Database
from slotwise.db.notifications import Channel, Listener
from slotwise.server import store


async def _notify(database: Database, channel: Channel) -> None:
    with contextlib.suppress(*OUTAGE_ERRORS):
        await database.execute(store.NOTIFY, channel=channel.value)


class RollCall:
    """The backend's side of the roll call, which asks."""

    def __init__(self, database: Database, listener: Listener) -> None:
        self._database = database
        self._answered = asyncio.Event()
        listener.subscribe(Channel.API_PRESENT, self._answered.set)

    async def call(self, seconds: float) -> bool:
        """Waits that long, and says whether an API answered meanwhile."""
        self._answered.clear()
        await _notify(self._database, Channel.ROLL_CALL)
        await asyncio.sleep(seconds)
        return self._answered.is_set()


class Presence:
    """The API's side of the roll call, which answers."""

    def __init__(self, database: Database, listener: Listener) -> None:
        self._database = database
        self._called = asyncio.Event()
        listener.subscribe(Channel.ROLL_CALL, self._called.set)

    async def run(self) -> None:
        while True:
            await self._called.wait()
            self._called.clear()
            await _notify(self._database, Channel.API_PRESENT)
