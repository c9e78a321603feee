"""Ending the streams of a token that has been revoked or has expired."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from slotwise.common.waiting import wait_for
from slotwise.server.errors import RefusedError
from slotwise.server.tokens import Authenticator

_CHECK_SECONDS = 5.0


@dataclass(slots=True, eq=False)
class _Stream:
    interruption: asyncio.Timeout
    is_spared: Callable[[], bool]
    refusal: RefusedError | None = None


class TokenWatch:
    """The watch checks the tokens of open streams again, at each revocation and now and then."""

    def __init__(self, authenticator: Authenticator) -> None:
        self._authenticator = authenticator
        self._by_secret: dict[str, set[_Stream]] = {}

    @asynccontextmanager
    async def while_valid(self, secret: str, unless: Callable[[], bool]) -> AsyncIterator[None]:
        """Interrupts the block, and raises `RefusedError`, once the token is no longer good."""
        streams = self._by_secret.setdefault(secret, set())
        streams.add(stream := _Stream(asyncio.timeout(None), unless))
        try:
            async with stream.interruption:
                yield
        except TimeoutError:
            if stream.refusal:
                raise stream.refusal from None
            raise
        finally:
            streams.remove(stream)
            if not streams:
                del self._by_secret[secret]

    async def run(self) -> None:
        while True:
            await wait_for(self._authenticator.distrusted, _CHECK_SECONDS)
            self._authenticator.distrusted.clear()
            # A token that can't be checked, as while the database is down, is left for later.
            await asyncio.gather(*map(self._check, self._by_secret), return_exceptions=True)

    async def _check(self, secret: str) -> None:
        try:
            await self._authenticator.caller(secret)
        except RefusedError as refusal:
            for stream in self._by_secret.get(secret, ()):
                if not (stream.refusal or stream.is_spared()):
                    stream.refusal = refusal
                    stream.interruption.reschedule(0)
