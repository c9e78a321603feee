"""Takes a bot out of service when its set-ups keep failing, so that it can't fail every task."""

import asyncio
from collections.abc import Callable

import structlog

from slotwise.bot.attempt import AttemptRunner
from slotwise.v1.task_pb2 import Attempt

log = structlog.get_logger()

MAX_FAILURES_IN_A_ROW = 3
_FIRST_REST_SECONDS = 5.0
_MAX_REST_SECONDS = 300.0
_CHECK_SECONDS = 2.0


class SetupHealth:
    def __init__(self, runner: AttemptRunner, on_change: Callable[[], None]) -> None:
        self._runner = runner
        self._on_change = on_change
        self._failures = 0
        self._rest_seconds = _FIRST_REST_SECONDS
        self._recovery: asyncio.Task[None] | None = None
        self.trouble: str | None = None
        """Why the bot is unhealthy, while it is."""

    def record(self, result: Attempt) -> None:
        if result.state == Attempt.SETUP_FAILED:
            self._failures += 1
            if self._failures >= MAX_FAILURES_IN_A_ROW and self.trouble is None:
                self._set(f"{self._failures} set-ups failed in a row; the last: {result.message}")
                self._recovery = asyncio.create_task(self._recover())
        elif self._failures and self.trouble is None and result.HasField("exit_code"):
            self._failures, self._rest_seconds = 0, _FIRST_REST_SECONDS

    async def _recover(self) -> None:
        # The check can't see every cause, so each relapse also doubles the rest.
        await asyncio.sleep(self._rest_seconds)
        self._rest_seconds = min(2 * self._rest_seconds, _MAX_REST_SECONDS)
        while await self._runner.trouble():
            await asyncio.sleep(_CHECK_SECONDS)
        self._set(None)

    def _set(self, trouble: str | None) -> None:
        self.trouble = trouble
        log.warning("out of service" if trouble else "back in service", cause=trouble)
        self._on_change()
