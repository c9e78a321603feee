"""A network and mounts of the run's own, and in them disks that are safe to fill."""

import ctypes
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.s3 import start_loopback

_OUTER_MOUNTS = "FAULT_SUITE_OUTER_MOUNTS"
_MS_REMOUNT, _MNT_DETACH = 32, 2
_DISK_BYTES = 8 * 2**30
_LAST_BYTES = 8 * 2**20
_REFILL_SECONDS = 0.05


def _mounts():
    return os.readlink("/proc/self/ns/mnt")


def is_inside():
    return _OUTER_MOUNTS in os.environ and os.environ[_OUTER_MOUNTS] != _mounts()


def go_inside():
    """Starts this program anew in namespaces of its own. Returns False if that is not allowed."""
    if is_inside():
        start_loopback()
        return True
    # An ordinary user keeps their own id, since PostgreSQL refuses to run as root.
    rights = ["--map-current-user", "--keep-caps"] if os.geteuid() else []
    unshare = ["unshare", *rights, "--net", "--mount"]
    if (
        shutil.which("unshare")
        and not subprocess.run([*unshare, "true"], capture_output=True).returncode
    ):
        command = [*unshare, sys.executable, *sys.orig_argv[1:]]
        os.execvpe("unshare", command, os.environ | {_OUTER_MOUNTS: _mounts()})
    return False


class MemoryDisk:
    """A tmpfs on a folder, which keeps what the folder had."""

    def __init__(self, folder):
        assert is_inside(), "only a run with mounts of its own may have a disk to fill"
        self._folder = folder
        self._libc = ctypes.CDLL(None, use_errno=True)
        folder.mkdir(exist_ok=True)
        before = folder.rename(folder.with_name(f"{folder.name}-before"))
        folder.mkdir()
        self._mount(0, _DISK_BYTES)
        subprocess.run(["cp", "-a", f"{before}/.", folder], check=True)
        shutil.rmtree(before)

    def _mount(self, flags, size_bytes):
        where, options = bytes(self._folder), b"size=%d" % size_bytes
        if self._libc.mount(b"none", where, b"tmpfs", ctypes.c_ulong(flags), options):
            raise OSError(ctypes.get_errno(), f"cannot mount a tmpfs on {self._folder}")

    @contextmanager
    def full(self):
        """Shrinks the disk, fills what is left, and takes whatever room others free."""
        filler, is_over = Path(self._folder, "filler"), threading.Event()

        def fill():
            with suppress(OSError), filler.open("ab", buffering=0) as file:
                while file.write(bytes(2**18)):
                    pass

        def refill():
            while not is_over.wait(_REFILL_SECONDS):
                fill()

        self._shrink()
        fill()
        refilling = threading.Thread(target=refill, daemon=True)
        refilling.start()
        try:
            yield
        finally:
            is_over.set()
            refilling.join()
            filler.unlink()
            self._mount(_MS_REMOUNT, _DISK_BYTES)

    def _shrink(self):
        # The kernel refuses a size below what is in use, and that grows meanwhile.
        for spare_bytes in (_LAST_BYTES, 4 * _LAST_BYTES):
            with suppress(OSError):
                return self._mount(_MS_REMOUNT, shutil.disk_usage(self._folder).used + spare_bytes)
        raise AssertionError(f"cannot shrink the disk on {self._folder}")

    def close(self):
        self._libc.umount2(bytes(self._folder), _MNT_DETACH)
