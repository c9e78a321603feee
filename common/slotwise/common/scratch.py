"""What several roles must agree on about a task's scratch directory."""

import hashlib
from collections.abc import Iterable

from slotwise.v1.task_pb2 import File, Task

CACHE_PROPERTY = "cache"
"""The property by which a bot names the caches that it has."""


def has_own_files(task: Task) -> bool:
    """Whether the bot puts anything in its directory, which is then a scratch directory."""
    return bool(task.inputs or task.caches or task.checkpoint or sources_of(task))


def sources_of(task: Task) -> list[str]:
    """The tasks whose collected files it gets."""
    return [one.id or one.name for one in task.after if one.passes_files]


def cache_label(user: str, name: str) -> str:
    """The value of `CACHE_PROPERTY` for one user's cache."""
    return hashlib.sha256(f"{user}\0{name}".encode()).hexdigest()[:32]


def is_within(path: str, folder: str) -> bool:
    """Whether a plain path is that folder, or is below it."""
    return f"{path}/".startswith(f"{folder}/")


def by_folder(collected: Iterable[File]) -> dict[str, list[File]]:
    """The files under the folders that they go to: `rankN` if several ranks have any."""
    folders: dict[str, list[File]] = {}
    for file in sorted(collected, key=lambda file: file.rank):
        folders.setdefault(f"rank{file.rank}", []).append(file)
    return {"": folders.popitem()[1]} if len(folders) == 1 else folders
