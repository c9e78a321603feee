"""A command's `TMPDIR`.

Making a folder and removing it costs a disk nearly half as much as starting a process does. So one
that its command never touched is renamed for the same submitter's next, if that comes soon.
"""

import os
import time

from slotwise.bot.keeper import wire
from slotwise.bot.keeper.files.removal import remove_tree
from slotwise.bot.keeper.identity import Identity

CA_FILE = ".slotwise-ca.pem"

# A host's cleaner of temporary files goes by their age.
_REUSE_SECONDS = 60


class TemporaryFolder:
    """The one temporary folder that a keeper has at a time."""

    def __init__(self, tls_ca: bytes) -> None:
        self._tls_ca = tls_ca
        self._path = self._submitter = ""
        self._stamp: tuple[int, ...] = ()
        """How it looked before its command started. Empty if it is not to be reused."""
        self._reusable_until = 0.0

    def open(self, request: wire.RunCommand, submitter: str, owner: Identity | None) -> str:
        """Returns the path of a folder with only the request's files in it. Raises `OSError`."""
        fits = submitter == self._submitter and not request.tmp_files
        if not (self._stamp and fits and self._rename(request.tmp_dir)):
            self.remove()
            self._make(request, owner)
            if self._path == request.tmp_dir and not request.tmp_files:
                self._submitter, self._stamp = submitter, self._look(self._path)
        return self._path

    def close(self) -> None:
        """Removes it, unless it is as it was when its command started."""
        if not self._stamp or self._look(self._path) != self._stamp:
            self.remove()

    def remove(self) -> None:
        if self._path:
            remove_tree(self._path)
        self._path, self._stamp = "", ()

    def _look(self, path: str) -> tuple[int, ...]:
        """Any use of the folder changes this stamp. A rename changes only its first number."""
        return _stamp_of(path) + (_stamp_of(f"{path}/{CA_FILE}") if self._tls_ca else ())

    def _rename(self, path: str) -> bool:
        """Returns whether it is at the path now, and nothing but that has happened to it."""
        if time.monotonic() > self._reusable_until:
            return False
        try:
            os.rename(self._path, path)
        except OSError:
            return False
        before, self._path, self._stamp = self._stamp, path, self._look(path)
        return self._stamp[1:] == before[1:]

    def _make(self, request: wire.RunCommand, owner: Identity | None) -> None:
        try:
            os.mkdir(path := request.tmp_dir, 0o700)
        except OSError:
            # The host's temporary folder is full, read-only or out of this keeper's sight.
            os.mkdir(path := f"{request.scratch_dir}.tmp", 0o700)
        self._path, self._reusable_until = path, time.monotonic() + _REUSE_SECONDS
        if self._tls_ca:
            # The bot's own copy may be in a folder that only the bot can enter.
            _add_file(f"{path}/{CA_FILE}", self._tls_ca, 0o444)
            _set_time_back(f"{path}/{CA_FILE}")
        for name, text, mode, _ in request.tmp_files:
            _add_file(f"{path}/{name}", text.encode(), mode)
        _set_time_back(path)
        if owner:
            # The folder is handed over last, so the user can plant no link meanwhile.
            for name, *_ in request.tmp_files:
                os.chown(f"{path}/{name}", owner.uid, owner.gid)
            os.chown(path, owner.uid, owner.gid, follow_symlinks=False)


def _add_file(path: str, content: bytes, mode: int) -> None:
    with open(path, "xb") as file:
        os.fchmod(file.fileno(), mode)
        file.write(content)


def _set_time_back(path: str) -> None:
    """A change then shows, however coarse the disk's clock is."""
    earlier = time.time() - _REUSE_SECONDS
    os.utime(path, (earlier, earlier))


def _stamp_of(path: str) -> tuple[int, ...]:
    try:
        one = os.lstat(path)
    except OSError:
        return ()
    return one.st_ctime_ns, one.st_mtime_ns, one.st_ino, one.st_mode, one.st_uid, one.st_gid
