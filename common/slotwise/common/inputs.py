"""The rules for a task's inputs, which the client, the API and the bot each apply."""

import itertools
from collections.abc import Sequence

from slotwise.common.errors import InputError, quoted
from slotwise.common.files import MAX_PATH_BYTES, is_sha256, relative_path
from slotwise.v1.task_pb2 import File

MAX_INPUT_FILES = 200_000
"""The limit on a task's inputs, counting links and empty folders too."""
MAX_LIST_BYTES = 64 * 2**20


def check_entries(entries: Sequence[File]) -> None:
    """Refuses entries that can't all be made inside one folder, or that lead out of it."""
    if len(entries) > MAX_INPUT_FILES:
        raise InputError(f"there are more than the limit of {MAX_INPUT_FILES:,} inputs")
    # In this order, whatever is inside a folder comes right after it.
    paths = sorted(_checked_path(entry) + "/" for entry in entries)
    for path, following in itertools.pairwise(paths):
        if following.startswith(path):
            problem = "listed twice" if following == path else "both a file and a folder"
            raise InputError(f"{quoted(path[:-1])} is {problem}")


def link_stays_inside(path: str, target: str) -> bool:
    """Whether a link at this plain path stays in its tree, provided that all the others do.

    The folders above a link are real, so each leading `..` goes up by one. A later `..` could
    follow another link, and then go anywhere.
    """
    if not target or target.startswith("/") or "\0" in target:
        return False
    parts = [part for part in target.split("/") if part not in ("", ".")]
    ups = parts.count("..")
    return ups <= path.count("/") and ".." not in parts[ups:]


def _checked_path(entry: File) -> str:
    path = relative_path(entry.path)
    if entry.kind == File.KIND_UNSPECIFIED:
        if not is_sha256(entry.sha256):
            raise InputError(f"{quoted(path)} needs its SHA-256 in lower-case hex")
    elif entry.kind not in (File.FOLDER, File.LINK):
        raise InputError(f"{quoted(path)} must be a file, a folder or a link")
    elif entry.sha256 or entry.size_bytes:
        raise InputError(f"{quoted(path)} is not a file, so it can have no content")
    elif entry.kind == File.LINK and not link_stays_inside(path, entry.target):
        raise InputError(f"the link {quoted(path)} could lead out of the scratch directory")
    elif len(entry.target.encode()) > MAX_PATH_BYTES:
        raise InputError(f"the link {quoted(path)} is over the limit of {MAX_PATH_BYTES} bytes")
    return path
