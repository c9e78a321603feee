"""Starting a process that has a controlling terminal, which `posix_spawn` can't do everywhere."""

import errno
import os
import signal

# `execvpe` imports it, and by then has a user's rights, which may not reach Python's own files.
import warnings  # noqa: F401
from collections.abc import Iterable


def spawn_on_terminal(
    command: list[str], env: dict[str, str], terminal: int, default_signals: Iterable[int]
) -> int:
    """Returns the id of a process that leads a session of its own. Raises `OSError`."""
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as failure:
        try:
            if not (pid := os.fork()):
                _become(command, env, terminal, default_signals, writer)
        finally:
            os.close(writer)
        # The pipe closes by itself when the program starts.
        if number := failure.read(1):
            os.waitpid(pid, 0)
            raise OSError(number[0], os.strerror(number[0]))
    return pid


def _become(
    command: list[str],
    env: dict[str, str],
    terminal: int,
    default_signals: Iterable[int],
    failure: int,
) -> None:
    try:
        signal.set_wakeup_fd(-1)
        for number in default_signals:
            signal.signal(number, signal.SIG_DFL)
        os.login_tty(terminal)
        os.execvpe(command[0], command, env)
    except Exception as error:
        os.write(failure, bytes([getattr(error, "errno", None) or errno.EINVAL]))
    finally:
        os._exit(1)
