"""Moving a keeper into Linux namespaces, in which it serves one submitter for the rest of its life.

The keeper itself goes inside, so the files that it opens for a task are as confined as the task's
processes, and a command costs no more to start than it does outside.
"""

import ctypes
import os
from contextlib import suppress

from slotwise.bot.keeper import wire
from slotwise.bot.keeper.tree import PR_SET_DUMPABLE, prctl
from slotwise.bot.keeper.world import own_oom_score

_CLONE_NEWNS, _CLONE_NEWIPC, _CLONE_NEWUSER, _CLONE_NEWPID = 1 << 17, 1 << 27, 1 << 28, 1 << 29
_MS_RDONLY, _MS_NOSUID, _MS_NODEV, _MS_NOEXEC, _MS_REMOUNT = 1, 2, 4, 8, 32
_MS_BIND, _MS_REC, _MS_SLAVE = 1 << 12, 1 << 14, 1 << 19
_MNT_DETACH = 2
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION = 0x20080522

_libc = ctypes.CDLL(None, use_errno=True)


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
    _mount("none", "/", flags=_MS_REC | _MS_SLAVE)
    _mount("proc", "/proc", "proc", _MS_NOSUID | _MS_NODEV | _MS_NOEXEC)
    _mount("devpts", "/dev/pts", "devpts", _MS_NOSUID, "newinstance,ptmxmode=0666,mode=0620")
    descriptor = _open_detached(outbox)
    umask = os.umask(0o022)
    _arrange_files(sandbox)
    os.umask(umask)
    # A task could otherwise have the keeper open a path that leads through its own descriptors.
    for folder in ("/proc/1/fd", "/proc/1/task/1/fd"):
        _mount("tmpfs", folder, "tmpfs", _MS_RDONLY)
    prctl(_PR_SET_NO_NEW_PRIVS, 1)
    if not is_root:
        header, none = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
        _check(_libc.capset(header, none), "drop capabilities")
    # The last step keeps tasks from tracing the keeper, but also the keeper from opening this.
    own_oom_score()
    prctl(PR_SET_DUMPABLE, 0)
    return descriptor


def _make_namespaces(is_root: bool) -> None:
    uid, gid = os.geteuid(), os.getegid()
    kinds = _CLONE_NEWNS | _CLONE_NEWIPC | _CLONE_NEWPID | (0 if is_root else _CLONE_NEWUSER)
    _check(_libc.unshare(kinds), "make namespaces")
    if not is_root:
        maps = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)


def _open_detached(folder: str) -> int:
    """Opens a folder in such a way that `..` leads nowhere from it."""
    _mount(folder, folder, flags=_MS_BIND)
    descriptor = os.open(folder, os.O_RDONLY)
    _check(_libc.umount2(os.fsencode(folder), _MNT_DETACH), f"detach {folder}")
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
                _make_read_only(path)
        elif access in (wire.HIDDEN, wire.TEMPORARY) and os.path.isdir(path):
            mode = "mode=0755" if access == wire.HIDDEN else "mode=1777"
            _mount("tmpfs", path, "tmpfs", _MS_NOSUID | _MS_NODEV, mode)
            emptied += [path] if access == wire.HIDDEN else []
        elif access == wire.HIDDEN and os.path.exists(path):
            _mount(os.devnull, path, flags=_MS_BIND)
        elif access == wire.PINNED and os.path.isdir(path):
            _mount(path, path, flags=_MS_BIND | _MS_REC)
    for path in emptied:
        _make_read_only(path)


def _show(original: int, path: str) -> None:
    """Mounts an open file or folder at a path, which may be in a folder that was emptied."""
    source = f"/proc/self/fd/{original}"
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        (os.mkdir if os.path.isdir(source) else os.mknod)(path)
    _mount(source, path, flags=_MS_BIND | _MS_REC)
    os.close(original)


def _make_read_only(path: str) -> None:
    # The kernel refuses a change that would lift one of the host's own restrictions.
    kept = os.statvfs(path).f_flag & (_MS_NOSUID | _MS_NODEV | _MS_NOEXEC)
    _mount("none", path, flags=_MS_REMOUNT | _MS_BIND | _MS_RDONLY | kept)


def _mount(source: str, path: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = map(os.fsencode, (source, path, kind))
    _check(_libc.mount(*names, ctypes.c_ulong(flags), options.encode() or None), f"mount {path}")


def _check(result: int, action: str) -> None:
    if result:
        raise OSError(f"cannot {action}: {os.strerror(ctypes.get_errno())}")
