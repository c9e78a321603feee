"""When a bot sends its next update. Each costs the backend a tick, and most cost it a commit."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

Reply = TypeVar("Reply")

_UNHURRIED_SECONDS = 0.05
"""How long an update may wait while the bot has work to go on with."""
_REPLY_SECONDS = 0.005
"""How long an update has for its reply, before news cancels it."""
_SECONDS_PER_LEASE = 0.00005
"""Both are longer for a bot with many leases, since each update lists them all."""
_NEVER = float("inf")


class UpdatePacer:
    def __init__(self) -> None:
        self._due_at = self._least_delay = _NEVER
        self._not_before = 0.0
        self._timeout: asyncio.Timeout | None = None

    def send_now(self) -> None:
        self._send_within(0)

    def send_soon(self) -> None:
        self._send_within(_UNHURRIED_SECONDS)

    async def reply_unless_news(self, call: Awaitable[Reply], leases: int) -> Reply | None:
        """Waits for the reply to an update that has all the news so far.

        If more news falls due first, it cancels the call and returns None.
        """
        self._due_at = self._least_delay = _NEVER
        return await self._until_due(call, _REPLY_SECONDS + leases * _SECONDS_PER_LEASE)

    async def rest(self, until: Awaitable[object], leases: int) -> None:
        """Puts the next update off for a while, unless news falls due."""
        self._send_within(_UNHURRIED_SECONDS + leases * _SECONDS_PER_LEASE)
        await self._until_due(until, 0)

    def _send_within(self, seconds: float) -> None:
        if seconds < self._least_delay:
            self._least_delay = seconds
            due_at = max(asyncio.get_running_loop().time() + seconds, self._not_before)
            self._due_at = min(self._due_at, due_at)
            if self._timeout and not self._timeout.expired():
                self._timeout.reschedule(self._due_at)

    async def _until_due(self, answer: Awaitable[Reply], least_seconds: float) -> Reply | None:
        self._not_before = asyncio.get_running_loop().time() + least_seconds
        self._timeout = asyncio.timeout_at(None if self._due_at == _NEVER else self._due_at)
        try:
            async with self._timeout:
                return await answer
        except TimeoutError:
            return None
        finally:
            self._timeout, self._not_before = None, 0.0
