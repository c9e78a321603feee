"""Listing a task's checkpoint, which is saved whole or not at all. It runs as the task's user."""

import os
import stat
from typing import Any

from slotwise.bot.keeper.files.collect import CollectedFiles
from slotwise.bot.keeper.wire import CommandEnded
from slotwise.common import files
from slotwise.common.errors import InputError, quoted


def add_checkpoint(ended: CommandEnded, path: str) -> CommandEnded:
    found = CollectedFiles(())
    try:
        if os.path.realpath(path) != os.path.abspath(path):
            raise InputError(f"{quoted(path)} is a link, or is below one")
        entries = _entries(path, found) if os.path.exists(path) else []
    except (InputError, OSError) as error:
        return ended._replace(checkpoint_error=str(error))
    return ended._replace(checkpoint=tuple(entries), real_paths=ended.real_paths | found.real_paths)


def _entries(top: str, found: CollectedFiles) -> list[dict[str, Any]]:
    """The fields of a `File` for each file, link and empty folder."""
    entries: list[dict[str, Any]] = []
    waiting = [top]
    while waiting:
        if len(entries) + len(waiting) > files.MAX_TASK_FILES:
            raise InputError(f"it has more than the limit of {files.MAX_TASK_FILES:,} files")
        path = files.relative_path(waiting.pop())
        mode = os.lstat(path).st_mode
        if stat.S_ISREG(mode):
            entries.append(found.keep(path, os.path.abspath(path))._asdict())
        elif stat.S_ISLNK(mode):
            entries.append({"path": path, "kind": "LINK", "target": _target_of(path)})
        elif not stat.S_ISDIR(mode):
            raise InputError(f"{quoted(path)} is not a file, a folder or a link")
        elif names := os.listdir(path):
            waiting += [f"{path}/{name}" for name in names]
        elif path != top:
            entries.append({"path": path, "kind": "FOLDER"})
    return entries


def _target_of(link: str) -> str:
    """The next attempt has another scratch directory, so an absolute target becomes relative."""
    target = os.readlink(link)
    if not target.isprintable():
        raise InputError(f"the target of the link {quoted(link)} is not plain text")
    return os.path.relpath(target, os.path.dirname(link)) if os.path.isabs(target) else target
