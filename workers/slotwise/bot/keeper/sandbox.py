"""Moving a keeper into Linux namespaces, in which it serves one submitter for the rest of its life.

The keeper itself goes inside, so the files that it opens for a task are as confined as the task's
processes, and a command costs no more to start than it does outside.
"""

import ctypes
import os
from contextlib import suppress

from slotwise.bot.keeper import wire
from slotwise.bot.keeper.namespaces import (
    CLONE_NEWIPC,
    CLONE_NEWNS,
    CLONE_NEWPID,
    MS_BIND,
    MS_NODEV,
    MS_NOEXEC,
    MS_NOSUID,
    MS_RDONLY,
    MS_REC,
    MS_SLAVE,
    check,
    libc,
    make_read_only,
    mount,
    unshare_as,
)
from slotwise.bot.keeper.tree import PR_SET_DUMPABLE, PR_SET_NO_NEW_PRIVS, prctl
from slotwise.bot.keeper.world import own_oom_score

_MNT_DETACH = 2
_CAPABILITY_VERSION = 0x20080522


def enter_sandbox(sandbox: wire.Sandbox, outbox: str) -> int:
    """Returns, in a child that is process 1 of the sandbox, a descriptor of the outbox.

    The calling process only waits for that child. Raises `OSError` if the host does not allow it.
    """
    is_root = os.geteuid() == 0
    _make_namespaces(is_root)
    if child := os.fork():
        os.close(wire.SOCKET_FD)
        with suppress(ChildProcessError):
            os.waitpid(child, 0)
        os._exit(0)
    # Disks that the host mounts later appear here, and nothing that is mounted here goes out.
    mount("none", "/", flags=MS_REC | MS_SLAVE)
    mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC)
    mount("devpts", "/dev/pts", "devpts", MS_NOSUID, "newinstance,ptmxmode=0666,mode=0620")
    descriptor = _open_detached(outbox)
    umask = os.umask(0o022)
    _arrange_files(sandbox)
    os.umask(umask)
    # A task could otherwise have the keeper open a path that leads through its own descriptors.
    for folder in ("/proc/1/fd", "/proc/1/task/1/fd"):
        mount("tmpfs", folder, "tmpfs", MS_RDONLY)
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    if not is_root:
        header, none = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
        check(libc.capset(header, none), "drop capabilities")
    # The last step keeps tasks from tracing the keeper, but also the keeper from opening this.
    own_oom_score()
    prctl(PR_SET_DUMPABLE, 0)
    return descriptor


def _make_namespaces(is_root: bool) -> None:
    kinds = CLONE_NEWNS | CLONE_NEWIPC | CLONE_NEWPID
    if is_root:
        check(libc.unshare(kinds), "make namespaces")
    else:
        unshare_as(os.geteuid(), os.getegid(), kinds)


def _open_detached(folder: str) -> int:
    """Opens a folder in such a way that `..` leads nowhere from it."""
    mount(folder, folder, flags=MS_BIND)
    descriptor = os.open(folder, os.O_RDONLY)
    check(libc.umount2(os.fsencode(folder), _MNT_DETACH), f"detach {folder}")
    return descriptor


def _arrange_files(sandbox: wire.Sandbox) -> None:
    originals = {}
    for path, access in sandbox:
        if os.path.isabs(access):
            originals[path] = os.open(access, os.O_PATH)
        elif access == wire.READ_ONLY:
            with suppress(FileNotFoundError, PermissionError):
                originals[path] = os.open(path, os.O_PATH)
    emptied = []
    for path, access in sandbox:
        if path in originals:
            _show(originals[path], path)
            if access == wire.READ_ONLY:
                make_read_only(path)
        elif access in (wire.HIDDEN, wire.TEMPORARY) and os.path.isdir(path):
            mode = "mode=0755" if access == wire.HIDDEN else "mode=1777"
            mount("tmpfs", path, "tmpfs", MS_NOSUID | MS_NODEV, mode)
            emptied += [path] if access == wire.HIDDEN else []
        elif access == wire.HIDDEN and os.path.exists(path):
            mount(os.devnull, path, flags=MS_BIND)
        elif access == wire.PINNED and os.path.isdir(path):
            mount(path, path, flags=MS_BIND | MS_REC)
    for path in emptied:
        make_read_only(path)


def _show(original: int, path: str) -> None:
    """Mounts an open file or folder at a path, which may be in a folder that was emptied."""
    source = f"/proc/self/fd/{original}"
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        (os.mkdir if os.path.isdir(source) else os.mknod)(path)
    mount(source, path, flags=MS_BIND | MS_REC)
    os.close(original)
