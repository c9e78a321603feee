"""Telling whether a directory is the one that a task was submitted from."""

import os

from slotwise.bot.keeper.wire import Stamp
from slotwise.common.errors import quoted


def compare_directory(name: str, stamp: Stamp) -> list[str]:
    """A notice if the current directory, which is called `name`, seems to be another one."""
    inode, files = stamp
    has_same_inode = os.stat(".").st_ino == inode
    found = []
    for path, size_bytes, modify_seconds in files:
        try:
            status = os.stat(path)
        except OSError:
            change = "is missing"
        else:
            if int(status.st_mtime) < modify_seconds:
                change = "is older"
            elif (status.st_size, int(status.st_mtime)) != (size_bytes, modify_seconds):
                change = "differs"
            else:
                continue
        # Hosts made from one image share inodes. A shared file may change, but seldom gets older.
        if not has_same_inode or change == "is older":
            found.append(f"{quoted(path)} {change}")
    if has_same_inode and not found:
        return []
    notice = f"the bot's {name} seems not to be the directory that the task was submitted from"
    return [f"{notice}: there, {', '.join(found)}" if found else notice]
