"""Sharing the bot's limit on open files among its commands, so that it never runs out."""

import asyncio
import os
import resource

import structlog

from slotwise.bot.attempt import ClaimedAttempt
from slotwise.common.process import raise_open_file_limit

log = structlog.get_logger()

# For connections that are yet to be made, and files that are open only for a moment.
_RESERVED = 16
# A command has its keeper's socket and a file of unsent output. A download has a file and a folder.
_PER_COMMAND = _PER_DOWNLOAD = 2


class DescriptorBudget:
    def __init__(self) -> None:
        """Raises the bot's soft limit as far as it may."""
        self.original_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        raise_open_file_limit()
        self._limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        spare = self._limit - len(os.listdir("/dev/fd")) - _RESERVED
        for_downloads = spare // 4
        self.downloads = asyncio.Semaphore(max(1, for_downloads // _PER_DOWNLOAD))
        self._max_commands = max(1, (spare - for_downloads) // _PER_COMMAND)
        self._commands = asyncio.Semaphore(self._max_commands)
        self._has_warned = False

    async def take_turn(self, attempt: ClaimedAttempt) -> None:
        """Waits until there are descriptors for the attempt, which has them until it is closed.

        An attempt that is stopped waits no longer.
        """
        if await (self._wait(attempt) if self._commands.locked() else self._commands.acquire()):
            attempt.on_close.append(self._commands.release)

    async def _wait(self, attempt: ClaimedAttempt) -> bool:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "commands wait for their turn; raise the hard limit on open files",
                limit=self._limit,
                commands_at_once=self._max_commands,
            )
        waiting = asyncio.create_task(self._commands.acquire())
        attempt.on_stop = lambda _: waiting.cancel()
        try:
            await asyncio.wait([waiting])
        finally:
            attempt.on_stop = None
            waiting.cancel()
        return not waiting.cancelled()
