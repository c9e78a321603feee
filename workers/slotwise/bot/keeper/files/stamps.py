"""Telling whether a directory is the one that a task was submitted from."""

import os
from typing import TYPE_CHECKING

from slotwise.common.errors import quoted

if TYPE_CHECKING:
    from slotwise.v1.task_pb2 import DirectoryStamp


def compare_directory(name: str, stamp: "DirectoryStamp") -> list[str]:
    """Returns a notice if the current directory, called `name`, does not match the stamp."""
    has_same_inode = os.stat(".").st_ino == stamp.inode
    found = []
    for file in stamp.files:
        try:
            status = os.stat(file.path)
        except OSError:
            change = "is missing"
        else:
            if int(status.st_mtime) < file.modify_seconds:
                change = "is older"
            elif (status.st_size, int(status.st_mtime)) != (file.size_bytes, file.modify_seconds):
                change = "differs"
            else:
                continue
        # Hosts made from one image share inodes. A shared file may change, but seldom gets older.
        if not has_same_inode or change == "is older":
            found.append(f"{quoted(file.path)} {change}")
    if has_same_inode and not found:
        return []
    notice = f"the bot's {name} seems not to be the directory that the task was submitted from"
    return [f"{notice}: there, {', '.join(found)}" if found else notice]
