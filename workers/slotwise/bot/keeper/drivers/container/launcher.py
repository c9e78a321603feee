"""The program that gives up its rights, joins the attempt's container, and becomes the command.

The first one has the container made. Pulling thus happens in the attempt's own processes, where
it has the task's rights and limits, and can be cancelled.
"""

import array  # noqa: F401  (`socket` would import it later, when Python may be unreadable)
import fcntl
import marshal
import os
import signal
import socket
import sys
import warnings  # noqa: F401  (likewise, for `os.execvpe`)
from contextlib import suppress
from typing import NoReturn

from slotwise.bot.keeper.drivers.container.launch import Launch
from slotwise.bot.keeper.drivers.container.making import make_container
from slotwise.bot.keeper.drivers.diagnosis import why_not_run
from slotwise.bot.keeper.errors import MAX_PATH_SHOWN, StartError, describe
from slotwise.bot.keeper.namespaces import CLONE_NEWNS, CLONE_NEWUSER, join, unshare_as
from slotwise.bot.keeper.tree import PR_SET_DUMPABLE, PR_SET_NO_NEW_PRIVS, prctl
from slotwise.common.errors import quoted

_NOT_STARTED_CODE = 127
_MAX_ENVIRONMENT_BYTES = 2**18


def main(descriptor: int) -> NoReturn:
    for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    with open(descriptor, "rb") as file:
        launch = Launch(*marshal.load(file))
    for held in {*launch.shelf, launch.lock, launch.failures} - {sys.stderr.fileno()}:
        os.set_inheritable(held, False)
    try:
        _give_up_rights(launch)
        _become(launch, _enter_container(launch))
    except (StartError, OSError) as error:
        _fail(launch, error)


def _fail(launch: Launch, error: Exception) -> NoReturn:
    cause = error if isinstance(error, StartError) else f"cannot set the container up: {error}"
    os.write(launch.failures, f"{cause}\n".encode(errors="replace"))
    os._exit(_NOT_STARTED_CODE)


def _give_up_rights(launch: Launch) -> None:
    if launch.ids:
        uid, gid, groups = launch.ids
        os.setgroups(groups)
        os.setresgid(gid, gid, gid)
        os.setresuid(uid, uid, uid)
    # A change of user leaves a process unable to write its own map of ids.
    prctl(PR_SET_DUMPABLE, 1)
    prctl(PR_SET_NO_NEW_PRIVS, 1)


def _enter_container(launch: Launch) -> dict[str, str]:
    """Returns the image's variables."""
    uid, gid, cwd = os.geteuid(), os.getegid(), os.getcwd()
    fcntl.lockf(launch.lock, fcntl.LOCK_EX)
    environment, (users, mounts) = _look_at_shelf(launch) or _fill_shelf(launch)
    fcntl.lockf(launch.lock, fcntl.LOCK_UN)
    for descriptor, kind in ((users, CLONE_NEWUSER), (mounts, CLONE_NEWNS)):
        join(descriptor, kind)
        os.close(descriptor)
    # The runtime may have needed to be root. The command sees its own ids, and has no capabilities.
    unshare_as(uid, gid)
    os.chdir(cwd)
    settings = (os.fsdecode(line).partition("=") for line in environment.split(b"\0"))
    return {name: value for name, _, value in settings if name}


def _look_at_shelf(launch: Launch) -> tuple[bytes, list[int]] | None:
    """Peeking copies the descriptors, and leaves the message for the next launcher."""
    with socket.socket(fileno=os.dup(launch.shelf[1])) as shelf, suppress(BlockingIOError):
        room, flags = socket.CMSG_SPACE(2 * 4), socket.MSG_PEEK | socket.MSG_DONTWAIT
        environment, [(_, _, descriptors)], _, _ = shelf.recvmsg(
            _MAX_ENVIRONMENT_BYTES, room, flags
        )
        return environment, memoryview(descriptors).cast("i").tolist()
    return None


def _fill_shelf(launch: Launch) -> tuple[bytes, list[int]]:
    if not (maker := os.fork()):
        try:
            environment, namespaces = make_container(launch)
            socket.send_fds(socket.socket(fileno=launch.shelf[0]), [environment], namespaces)
        except (StartError, OSError) as error:
            _fail(launch, error)
        os._exit(0)
    os.waitpid(maker, 0)
    return _look_at_shelf(launch) or os._exit(_NOT_STARTED_CODE)


def _become(launch: Launch, image_env: dict[str, str]) -> NoReturn:
    program, env = launch.command[0], image_env | launch.env
    try:
        os.execvpe(program, launch.command, env)
    except OSError as error:
        if cause := why_not_run(program, env.get("PATH", os.defpath), error):
            message = f"cannot run {quoted(program, MAX_PATH_SHOWN)}: {cause}"
        else:
            message = describe("run", program, error)
        raise StartError(f"in the image, {message}") from None
