"""Waiting for a condition, in place of sleeping for a guess."""

import asyncio
import inspect
import time

POLL_SECONDS = 0.03
_LONGEST_POLL_SECONDS = 0.6


def wait_until(condition, timeout=60):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while True:
        asked = time.monotonic()
        if value := condition():
            return value
        now = time.monotonic()
        assert now < deadline, f"still {value!r} after {timeout} s"
        # A condition that runs a command would otherwise take a whole core from what it awaits.
        time.sleep(max(POLL_SECONDS, min(2 * (now - asked), _LONGEST_POLL_SECONDS)))


async def eventually(condition, timeout=60):
    """The same inside an event loop; `condition` may be async."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        await asyncio.sleep(POLL_SECONDS)
