"""The user ids that a root bot gives to submitters. They need no entry in the host's user list."""

import grp
import hashlib
import os
import pwd
import re
import sys
from contextlib import suppress
from pathlib import Path

# Distributions and systemd assign neither. The second is for containers with only 65,536 ids.
_DEFAULT_RANGES = (range(1_900_000_000, 2_100_000_000), range(60_600, 61_100))


class ReservedIds:
    """A record of who holds which id, which the bots with one `--work-dir` share.

    An id is never taken back, so no file or process of one submitter can pass to another.
    """

    def __init__(self, ids: range, folder: Path) -> None:
        self._ids = ids
        self._folder = folder

    def of(self, submitter: str) -> int:
        """The search starts from a hash of the name, so that hosts agree without asking."""
        start = int.from_bytes(hashlib.sha256(submitter.encode()).digest()[:8])
        holder = f"submitter:{submitter}"
        for step in range(len(self._ids)):
            number = self._ids[(start + step) % len(self._ids)]
            if _is_the_hosts(number):
                continue
            # A link is made whole or not at all, so two bots can't both take an id.
            entry = self._folder / str(number)
            with suppress(FileExistsError):
                entry.symlink_to(holder)
                self._flush()
            if os.readlink(entry) == holder:
                return number
        raise OSError(f"all {len(self._ids):,} of its accounts are taken; widen --accounts")

    def _flush(self) -> None:
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_user_lists(submitter: str, uid: int, home: Path) -> dict[str, str]:
    """Copies the host's lists of users and groups, with the account added, to beside its home.

    Returns the path of each copy, by that of the original.
    """
    name = re.sub(r"[:\s]", "_", submitter)
    entries = {
        "/etc/passwd": f"{name}:x:{uid}:{uid}:{name}:{home}:/bin/sh",
        "/etc/group": f"{name}:x:{uid}:",
    }
    copies = {}
    for path in filter(os.path.exists, entries):
        copy = home.with_name(os.path.basename(path))
        # The entry goes last, so a name that the host has still means the host's account.
        lines = [*Path(path).read_bytes().splitlines(), os.fsencode(entries[path]), b""]
        copy.write_bytes(b"\n".join(lines))
        copy.chmod(0o644)
        copies[path] = str(copy)
    return copies


def usable_range(wanted: range | None) -> range | None:
    """Returns the wanted range or a default one, if this process's namespace has all of its ids."""
    if sys.platform != "linux":
        return None
    return next(filter(_is_mapped, [wanted] if wanted else _DEFAULT_RANGES), None)


def _is_mapped(ids: range) -> bool:
    for path in (Path("/proc/self/uid_map"), Path("/proc/self/gid_map")):
        # A kernel without user namespaces has no such file, and every id.
        with suppress(FileNotFoundError):
            rows = [map(int, line.split()) for line in path.read_text().splitlines()]
            if not any(first <= ids.start and ids.stop <= first + n for first, _, n in rows):
                return False
    return True


def _is_the_hosts(number: int) -> bool:
    for look_up in (pwd.getpwuid, grp.getgrgid):
        with suppress(KeyError):
            look_up(number)
            return True
    return False
