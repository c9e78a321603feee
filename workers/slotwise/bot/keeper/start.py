"""From an order to a running command."""

import errno
import os
import signal
import stat
from contextlib import nullcontext, suppress
from typing import NamedTuple

from slotwise.bot.keeper import wire
from slotwise.bot.keeper.drivers.cgroup import MemoryCgroup
from slotwise.bot.keeper.drivers.diagnosis import why_not_run
from slotwise.bot.keeper.files.stamps import compare_directory
from slotwise.bot.keeper.identity import Identity, acting_as, find_identity
from slotwise.common.errors import quoted

CATCHABLE_SIGNALS = tuple(map(int, signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}))

_MAX_PATH_SHOWN = 300
_HOST_TROUBLE = frozenset(
    {errno.ENOSPC, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.EIO, errno.ESTALE}
)


class KeeperSettings(NamedTuple):
    """What holds for all of a keeper's commands."""

    env: dict[str, str]
    mark: int
    cgroup: str | None
    max_open_files: int


class StartError(Exception):
    def __init__(self, ending: str, message: str) -> None:
        super().__init__(message)
        self.ending = ending


def describe(action: str, path: str, error: OSError) -> str:
    return f"cannot {action} {quoted(path, _MAX_PATH_SHOWN)}: {error.strerror}"


def _start_error(action: str, path: str, error: OSError) -> StartError:
    ending = wire.SETUP_FAILED if error.errno in _HOST_TROUBLE else wire.NOT_STARTED
    return StartError(ending, describe(action, path, error))


class Launch:
    """Holds what was opened for one command, until `close`."""

    def __init__(self, order: wire.RunCommand, setup: KeeperSettings) -> None:
        self._order = order
        self._setup = setup
        self.identity: Identity | None = None
        self.cgroup: MemoryCgroup | None = None
        self.in_scratch = False
        self.notices: list[str] = []
        self.pipes: dict[int, int] = {}
        """For the reading end of each pipe, its stream."""
        # With these held open, a command's exit wakes the keeper once, not also for each pipe.
        self._writing_ends: list[int] = []
        self.files: dict[int, int] = {}
        """For each stream that has a file, its descriptor."""

    def start(self) -> int:
        """Returns the process id. Raises `StartError`."""
        order = self._order
        try:
            self.identity = _identity(order)
            directory = self._enter_directory()
            if order.mem_limit_bytes and self._setup.cgroup:
                self.cgroup = MemoryCgroup(self._setup.cgroup, order.mem_limit_bytes)
            with (
                self.cgroup.inherited() if self.cgroup else nullcontext(),
                acting_as(self.identity),
            ):
                self._open_stream_files()
                return self._spawn(directory)
        except OSError as error:
            raise StartError(wire.SETUP_FAILED, f"cannot set the command up: {error}") from None

    def close(self) -> bool:
        """Whether a scratch directory is left: an empty one goes at once."""
        for descriptor in (*self.pipes, *self._writing_ends, *self.files.values()):
            with suppress(OSError):
                os.close(descriptor)
        os.chdir("/")
        try:
            if self.in_scratch:
                os.rmdir(self._order.scratch_dir)
        except OSError:
            return True
        return False

    def _enter_directory(self) -> str:
        order = self._order
        if order.cwd:
            try:
                with acting_as(self.identity):
                    if order.makes_cwd:
                        os.makedirs(order.cwd, exist_ok=True)
                    os.chdir(order.cwd)
                    if order.cwd_stamp:
                        name = quoted(order.cwd, _MAX_PATH_SHOWN)
                        self.notices += compare_directory(name, order.cwd_stamp)
                return order.cwd
            except OSError as error:
                if order.cwd_is_required:
                    raise _start_error("enter the directory", order.cwd, error) from None
                cause = describe("enter", order.cwd, error)
                self.notices.append(f"it ran in a scratch directory, as the bot {cause}")
        try:
            self._make_scratch_dir()
            with acting_as(self.identity):
                os.chdir(order.scratch_dir)
        except OSError as error:
            message = describe("use the scratch directory", order.scratch_dir, error)
            raise StartError(wire.SETUP_FAILED, message) from None
        return order.scratch_dir

    def _make_scratch_dir(self) -> None:
        path = self._order.scratch_dir
        with suppress(FileExistsError):
            os.mkdir(path, 0o700)
        self.in_scratch = True
        if user := self.identity:
            # The top comes last, so the user can plant nothing while this runs.
            for folder, _, names in os.walk(path, topdown=False):
                for name in (*names, "."):
                    os.chown(os.path.join(folder, name), user.uid, user.gid)

    def _open_stream_files(self) -> None:
        for stream, (path, append) in self._order.stream_files.items():
            # Appending lets both streams share a file; not blocking refuses a FIFO with no reader.
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
            try:
                self.files[stream] = os.open(path, flags | (0 if append else os.O_TRUNC), 0o666)
            except OSError as error:
                raise _start_error("open the output file", path, error) from None

    def _has_one_stream(self) -> bool:
        """Only one pipe keeps the order of writes, so streams that share a file share a pipe."""
        if self._order.merges_streams:
            return True
        if self.files.keys() != {wire.STDOUT, wire.STDERR}:
            return False
        first, second = map(os.fstat, self.files.values())
        # Sending both to /dev/null is no reason to mix them in the stored output.
        return os.path.samestat(first, second) and not stat.S_ISCHR(first.st_mode)

    def _open_pipe(self, stream: int) -> int:
        reader, writer = os.pipe()
        self.pipes[reader] = stream
        self._writing_ends.append(writer)
        return writer

    def _spawn(self, directory: str) -> int:
        order, user = self._order, self.identity
        env = {**self._setup.env, **(user.env if user else {}), **order.env, "PWD": directory}
        # The search for the program goes by this process's PATH, not the child's.
        search_path = env.get("PATH", os.defpath)
        os.putenv("PATH", search_path)
        stdout = self._open_pipe(wire.STDOUT)
        stderr = stdout if self._has_one_stream() else self._open_pipe(wire.STDERR)
        try:
            return os.posix_spawnp(
                order.command[0],
                order.command,
                env,
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, stdout, wire.STDOUT),
                    (os.POSIX_SPAWN_DUP2, stderr, wire.STDERR),
                ],
                setpgroup=0,
                setsigdef=CATCHABLE_SIGNALS,
            )
        except OSError as error:
            if cause := why_not_run(order.command[0], search_path, error):
                message = f"cannot run {quoted(order.command[0], _MAX_PATH_SHOWN)}: {cause}"
                raise StartError(wire.NOT_STARTED, message) from None
            raise _start_error("run", order.command[0], error) from None
        except ValueError as error:
            raise StartError(wire.NOT_STARTED, f"cannot run the command: {error}") from None


def _identity(order: wire.RunCommand) -> Identity | None:
    if order.user is None:
        return None
    try:
        identity = find_identity(order.user)
    except KeyError:
        raise StartError(wire.NOT_STARTED, f"this host has no user {quoted(order.user)}") from None
    if identity.uid == 0 and not order.may_be_root:
        raise StartError(
            wire.NOT_STARTED, "this bot runs tasks as their submitter, but not as root"
        )
    return identity
