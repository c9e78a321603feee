"""A stamp of the submitter's directory, by which a bot can tell that its own is another."""

import os
import re
import stat
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from slotwise.common.files import MAX_STAMPED_FILES, relative_path
from slotwise.v1.task_pb2 import DirectoryStamp

# This also finds the names inside the script of `sh -c`.
_WORD = re.compile(r"""[^\s;&|<>()'"=]+""")
_MAX_CHARACTERS_READ = 4096


def stamp_directory(stamp: DirectoryStamp, command: Sequence[str]) -> None:
    """Notes the current directory, and the files in it that the command's first words name."""
    with suppress(OSError):
        stamp.inode = os.stat(".").st_ino
    words = dict.fromkeys(_WORD.findall(" ".join(command)[:_MAX_CHARACTERS_READ]))
    for word in islice(words, MAX_STAMPED_FILES):
        with suppress(OSError, ValueError):
            status = os.stat(word)
            if stat.S_ISREG(status.st_mode):
                path, seconds = relative_path(word), int(status.st_mtime)
                stamp.files.add(path=path, size_bytes=status.st_size, modify_seconds=seconds)
