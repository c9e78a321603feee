"""Removing a folder that a command has used."""

import os
from contextlib import suppress


def remove_tree(path: str) -> None:
    with suppress(OSError):
        os.rmdir(path)
        return
    if os.path.islink(path):
        with suppress(OSError):
            os.unlink(path)
        return
    # Most folders are empty, and this module would add to the size of every keeper.
    import shutil

    with suppress(RecursionError):
        if os.geteuid() != 0:
            _make_writable(path)
        shutil.rmtree(path, ignore_errors=True)


def _make_writable(path: str) -> None:
    """Opens up the read-only folders that build tools leave, so that they can be emptied.

    It follows no link, since another task of the same submitter may be swapping them in.
    """
    _open_up(path, None)
    with suppress(OSError):
        for _, folders, _, parent in os.fwalk(path):
            for name in folders:
                _open_up(name, parent)


def _open_up(name: str, parent: int | None) -> None:
    # For a link, Python raises one of the last two.
    with suppress(OSError, NotImplementedError, ValueError):
        os.chmod(name, 0o700, dir_fd=parent, follow_symlinks=False)
