"""Sharing one server process between users, so that nobody's heavy call holds up the others.

A light call never waits here. Heavy work waits for one of its user's few turns, which bounds the
database connections and the memory that the user can hold. It then leaves the event loop free, by
running `in_slices` or, if it can't be cut up, `aside`.
"""

import asyncio
import functools
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar
from weakref import WeakKeyDictionary

from slotwise.server.errors import overloaded

Item = TypeVar("Item")

TURNS_PER_USER = 2
"""With two turns, one call can use the database while the next uses the CPU."""
MAX_WAITING_BYTES = 256 * 2**20
"""The limit on the size of one user's requests that have a turn or wait for one."""

_SLICE_SECONDS = 0.004
_THREAD_SWITCH_SECONDS = 0.0005

# More threads would only take more of the interpreter's time from the event loop.
_THREAD = ThreadPoolExecutor(1, "aside")


@dataclass(slots=True)
class _Line:
    """One user's heavy work."""

    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(TURNS_PER_USER))
    calls: int = 0
    size_bytes: int = 0


@dataclass(slots=True)
class _Shared:
    """What all the calls on one event loop share."""

    lines: dict[str, _Line] = field(default_factory=dict)
    next_slice: asyncio.Lock = field(default_factory=asyncio.Lock)


_BY_LOOP: WeakKeyDictionary[asyncio.AbstractEventLoop, _Shared] = WeakKeyDictionary()
_AT_ONCE = nullcontext()
# The tasks that a call starts inherit this, and so never wait for the turn that the call holds.
_has_turn = ContextVar("has_turn", default=False)


def _shared() -> _Shared:
    loop = asyncio.get_running_loop()
    return _BY_LOOP.get(loop) or _BY_LOOP.setdefault(loop, _Shared())


def turn(
    user: str, *, heavy: bool = True, size_bytes: int = 0
) -> AbstractAsyncContextManager[None]:
    """Holds one of the user's turns, unless the work is light or its call already has one."""
    return _turn(user, size_bytes) if heavy and not _has_turn.get() else _AT_ONCE


@asynccontextmanager
async def _turn(user: str, size_bytes: int) -> AsyncIterator[None]:
    lines = _shared().lines
    line = lines.get(user) or lines.setdefault(user, _Line())
    if line.size_bytes + size_bytes > MAX_WAITING_BYTES:
        raise overloaded(f"{user} has {line.size_bytes >> 20} MiB of calls under way; try again")
    line.calls += 1
    line.size_bytes += size_bytes
    try:
        async with line.turns:
            _has_turn.set(True)
            yield
    finally:
        _has_turn.set(False)
        line.calls -= 1
        line.size_bytes -= size_bytes
        if not line.calls:
            del lines[user]


async def next_slice() -> None:
    """Yields to the event loop, which makes a whole round between any two callers."""
    async with _shared().next_slice:
        await asyncio.sleep(0)


async def in_slices(items: Iterable[Item]) -> AsyncGenerator[Item]:
    """Gives the items, and pauses for other calls. It goes by time, as items differ in cost."""
    slice_ends = time.monotonic() + _SLICE_SECONDS
    for item in items:
        if time.monotonic() > slice_ends:
            await next_slice()
            slice_ends = time.monotonic() + _SLICE_SECONDS
        yield item


def favour_event_loop() -> None:
    """Shortens the 5 ms that the event loop waits for a busy thread after each system call."""
    sys.setswitchinterval(_THREAD_SWITCH_SECONDS)


async def aside(user: str, work: Callable[..., Item], *arguments: object) -> Item:
    """Runs a long function on another thread, in the user's turn."""
    async with turn(user):
        call = functools.partial(work, *arguments)
        return await asyncio.get_running_loop().run_in_executor(_THREAD, call)
