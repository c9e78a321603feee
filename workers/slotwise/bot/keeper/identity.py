"""Acting with a task's user's rights and no others."""

import os
import pwd
import time
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache
from typing import NamedTuple

from slotwise.bot.keeper import wire
from slotwise.bot.keeper.errors import StartError
from slotwise.common.errors import quoted

_CACHE_SECONDS = 60
_AS_ITSELF = nullcontext()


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


def acting_as(identity: Identity | None) -> AbstractContextManager[None]:
    """Takes on a user's ids. Root stays as the saved id, which `exec` overwrites in a child."""
    return _Acting(identity) if identity else _AS_ITSELF


class _Acting:
    def __init__(self, identity: Identity) -> None:
        self._identity = identity
        self._own_gids, self._own_groups = _own_groups()

    def __enter__(self) -> None:
        _, uid, gid, groups, _ = self._identity
        try:
            os.setgroups(groups)
            os.setresgid(gid, gid, gid)
            os.setresuid(uid, uid, 0)
        except OSError:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        os.setresuid(0, 0, 0)
        os.setresgid(*self._own_gids)
        os.setgroups(self._own_groups)


@cache
def _own_groups() -> tuple[tuple[int, int, int], list[int]]:
    return os.getresgid(), os.getgroups()
