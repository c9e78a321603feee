"""Which account a bot's tasks run as."""

import os
import pwd
import sys

from slotwise.bot.settings import SUBMITTER
from slotwise.common.errors import InputError, quoted


def check_user_option(wanted: str | None) -> str | None:
    """Checks `--user`, and returns it, or None if tasks run as the bot's own user."""
    if wanted is None:
        if os.geteuid() == 0:
            raise InputError("as root, say whom tasks run as: --user NAME, or --user submitter")
        return None
    try:
        if wanted != SUBMITTER and pwd.getpwnam(wanted).pw_uid == os.geteuid():
            return None
    except KeyError:
        raise InputError(f"--user: this host has no user {quoted(wanted)}") from None
    if os.geteuid() != 0 or sys.platform != "linux":
        raise InputError("only root on Linux can run tasks as another user; leave out --user")
    return wanted
