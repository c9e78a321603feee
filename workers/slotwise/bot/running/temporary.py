"""Where each attempt's own temporary folder goes. Its keeper makes and removes it."""

import asyncio
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from slotwise.bot.keeper.files.removal import remove_tree


class TemporaryFolders:
    """They are in the host's temporary folder, whose path is short enough to hold sockets."""

    def __init__(self, marks: range) -> None:
        self._parent = str(_parent())
        # The marks are this bot's alone, and the same after a restart.
        self._prefix = f"slotwise-{marks.start // len(marks):x}-"

    def new_path(self) -> str:
        return f"{self._parent}/{self._prefix}{os.urandom(6).hex()}"

    async def remove_leftovers(self) -> None:
        """Removes those of an earlier bot that was killed along with its keepers."""
        for path in Path(self._parent).glob(f"{self._prefix}*"):
            await asyncio.to_thread(remove_tree, str(path))


def _parent() -> Path:
    with suppress(OSError):
        folder = Path(tempfile.gettempdir())
        # Root's own temporary folder may be closed to the users that tasks run as.
        is_open = all(one.stat().st_mode & stat.S_IXOTH for one in (folder, *folder.parents))
        if is_open or os.geteuid() != 0:
            return folder
    return Path("/tmp")
