"""The Linux calls for namespaces and mounts, which Python 3.11 lacks."""

import ctypes
import os

CLONE_NEWNS, CLONE_NEWIPC, CLONE_NEWUSER, CLONE_NEWPID = 1 << 17, 1 << 27, 1 << 28, 1 << 29
CLONE_NEWCGROUP = 1 << 25
MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC, MS_REMOUNT = 1, 2, 4, 8, 32
MS_BIND, MS_REC, MS_SLAVE = 1 << 12, 1 << 14, 1 << 19

libc = ctypes.CDLL(None, use_errno=True)


def unshare_as(uid: int, gid: int, kinds: int = 0) -> None:
    """Makes a user namespace in which the caller has these ids, and others of those kinds."""
    maps = {
        "setgroups": "deny",
        "uid_map": f"{uid} {os.geteuid()} 1",
        "gid_map": f"{gid} {os.getegid()} 1",
    }
    check(libc.unshare(CLONE_NEWUSER | kinds), "make namespaces")
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)


def join(descriptor: int, kind: int) -> None:
    check(libc.setns(descriptor, kind), "join a namespace")


def make_read_only(path: str) -> None:
    # The kernel refuses a change that would lift one of the host's own restrictions.
    kept = os.statvfs(path).f_flag & (MS_NOSUID | MS_NODEV | MS_NOEXEC)
    mount("none", path, flags=MS_REMOUNT | MS_BIND | MS_RDONLY | kept)


def mount(source: str, path: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = map(os.fsencode, (source, path, kind))
    check(libc.mount(*names, ctypes.c_ulong(flags), options.encode() or None), f"mount {path}")


def check(result: int, action: str) -> None:
    if result:
        raise OSError(f"cannot {action}: {os.strerror(ctypes.get_errno())}")
