"""Wake-ups through LISTEN and NOTIFY. They carry nothing: whoever wakes reads the tables."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from enum import StrEnum

import psycopg
import structlog

from slotwise.db.connections import Connections, ask

log = structlog.get_logger()

_RECONNECT_SECONDS = 0.5
_PROBE_SECONDS = 5.0


class Channel(StrEnum):
    PUSH_QUEUE = "slotwise_push_queue"
    TASKS_ENDED = "slotwise_tasks_ended"
    OUTPUT = "slotwise_output"
    TOKENS = "slotwise_tokens"
    POOLS = "slotwise_pools"
    """A pool's farm file, known resources or leader changed."""
    ROLL_CALL = "slotwise_roll_call"
    """A new leader asks whether any API is up."""
    API_PRESENT = "slotwise_api_present"
    INSTRUCTIONS = "slotwise_instructions"
    ANSWERS = "slotwise_answers"
    """A bot answered an instruction that a caller waits for."""


class Listener:
    """A connection that listens for wake-ups. Subscribe first, then keep `run` going."""

    def __init__(self, url: str) -> None:
        self._connections = Connections(url)
        self._callbacks: defaultdict[str, list[Callable[[], object]]] = defaultdict(list)

    def subscribe(self, channel: Channel, callback: Callable[[], object]) -> None:
        """`callback` also runs on each new connection, for what was missed without one."""
        self._callbacks[channel].append(callback)

    async def run(self) -> None:
        while True:
            try:
                await self._listen()
            except psycopg.Error as error:
                log.debug("listening for notifications failed", error=str(error))
                await asyncio.sleep(_RECONNECT_SECONDS)

    async def _listen(self) -> None:
        connection = await self._connections.open()
        try:
            await connection.execute("; ".join(f"LISTEN {name}" for name in self._callbacks))
            for channel in self._callbacks:
                self._wake(channel)
            while True:
                async for notification in connection.notifies(timeout=_PROBE_SECONDS):
                    self._wake(notification.channel)
                # A connection that died in silence looks just like one with no news.
                # A server that has been made read-only may have a successor, where the news is.
                if await ask(connection, "SHOW transaction_read_only") == "on":
                    return
        finally:
            await connection.close()

    def _wake(self, channel: str) -> None:
        for callback in self._callbacks[channel]:
            callback()
