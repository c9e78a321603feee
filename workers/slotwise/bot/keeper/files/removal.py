"""Removing a folder that a command has used."""

import os
import stat
from contextlib import suppress


def remove_tree(path: str) -> None:
    with suppress(OSError):
        os.rmdir(path)
        return
    # Most folders are empty, and this module would add to the size of every keeper.
    import shutil

    with suppress(RecursionError):
        if os.geteuid() != 0:
            _make_writable(path)
        shutil.rmtree(path, ignore_errors=True)


def _make_writable(path: str) -> None:
    """Opens up the read-only folders that build tools leave, so that they can be emptied."""
    with suppress(OSError):
        if stat.S_ISDIR(os.lstat(path).st_mode):
            os.chmod(path, 0o700)
            for name in os.listdir(path):
                _make_writable(os.path.join(path, name))
