"""How a keeper says that something failed."""

import errno

from slotwise.bot.keeper import wire
from slotwise.common.errors import quoted

MAX_PATH_SHOWN = 300
_HOST_TROUBLE = frozenset(
    {errno.ENOSPC, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.EIO, errno.ESTALE}
)


class StartError(Exception):
    """A command did not start. `NOT_STARTED` blames the task, and `SETUP_FAILED` the host."""

    def __init__(self, message: str, ending: str = wire.NOT_STARTED) -> None:
        super().__init__(message)
        self.ending = ending


def describe(action: str, path: str, error: OSError) -> str:
    return f"cannot {action} {quoted(path, MAX_PATH_SHOWN)}: {error.strerror}"


def start_error(action: str, path: str, error: OSError) -> StartError:
    ending = wire.SETUP_FAILED if error.errno in _HOST_TROUBLE else wire.NOT_STARTED
    return StartError(describe(action, path, error), ending)
