"""Acting with a task's user's rights and no others."""

import os
import pwd
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

from slotwise.bot.keeper import wire
from slotwise.bot.keeper.errors import StartError
from slotwise.common.errors import quoted

_CACHE_SECONDS = 60


class Identity(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: list[int]
    env: dict[str, str]


def find_identity(user: wire.User, *, may_be_root: bool = True) -> Identity | None:
    """Raises `StartError` if this host has no such user, or if tasks may not run as that one."""
    if user is None:
        return None
    if isinstance(user, tuple):
        name, number = user
        env = {"USER": name, "LOGNAME": name, "SHELL": "/bin/sh"}
        return Identity(name, number, number, [number], env)
    try:
        identity = _look_up(user, time.monotonic() // _CACHE_SECONDS)
    except KeyError:
        raise StartError(f"this host has no user {quoted(user)}") from None
    if identity.uid == 0 and not may_be_root:
        raise StartError("this bot runs tasks as their submitter, but not as root")
    return identity


@lru_cache(maxsize=64)
def _look_up(name: str, _period: float) -> Identity:
    entry = pwd.getpwnam(name)
    env = {"HOME": entry.pw_dir, "USER": name, "LOGNAME": name, "SHELL": entry.pw_shell}
    return Identity(name, entry.pw_uid, entry.pw_gid, os.getgrouplist(name, entry.pw_gid), env)


@contextmanager
def acting_as(identity: Identity | None) -> Iterator[None]:
    """Takes on a user's ids. Root stays as the saved id, which `exec` overwrites in a child."""
    if identity is None:
        yield
        return
    gids, groups = os.getresgid(), os.getgroups()
    try:
        os.setgroups(identity.groups)
        os.setresgid(identity.gid, identity.gid, identity.gid)
        os.setresuid(identity.uid, identity.uid, 0)
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(*gids)
        os.setgroups(groups)
