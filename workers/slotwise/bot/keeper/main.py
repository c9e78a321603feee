"""A keeper's main loop: it serves one request after another, until the bot is gone."""

import marshal
import os
import resource
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from slotwise.bot.keeper import wire
from slotwise.bot.keeper.bot_socket import BotGoneError, BotSocket
from slotwise.bot.keeper.drivers.choice import choose_driver
from slotwise.bot.keeper.drivers.interface import ProcessSpec
from slotwise.bot.keeper.drivers.process import CATCHABLE_SIGNALS
from slotwise.bot.keeper.errors import StartError
from slotwise.bot.keeper.files.custody import Custody
from slotwise.bot.keeper.files.directory import CommandDirectory
from slotwise.bot.keeper.files.streams import OutputStreams
from slotwise.bot.keeper.files.temporary import TemporaryFolder
from slotwise.bot.keeper.hooks import epilogue_limits, epilogue_process, first_command
from slotwise.bot.keeper.identity import Identity, acting_as, find_identity
from slotwise.bot.keeper.marks import set_mark
from slotwise.bot.keeper.monitor import CommandMonitor
from slotwise.bot.keeper.relays.tether import Tether
from slotwise.bot.keeper.relays.tethered import Tethered
from slotwise.bot.keeper.task_view import view_task
from slotwise.bot.keeper.tree import PR_SET_CHILD_SUBREAPER, ProcessTree, prctl
from slotwise.bot.keeper.world import CommandWorld

if TYPE_CHECKING:
    from slotwise.v1.task_pb2 import Task


class Keeper:
    def __init__(self) -> None:
        self._custody = Custody()
        self._socket = BotSocket(self._custody)
        settings = self._socket.wait_for_message()
        assert isinstance(settings, wire.KeeperSettings)
        self._settings = settings
        set_mark(settings.mark)
        _limit_open_files(settings.max_open_files)
        self._child_exits = _notice_child_exits()
        self._temporary = TemporaryFolder(settings.tls_ca)
        self._in_memory = [path for path, access in settings.sandbox if access == wire.TEMPORARY]
        self._viewed: tuple[bytes, Task] | None = None
        self._user: wire.User = None
        self._identity: Identity | None = None
        """The user of the last command, or of the last file that was read."""
        self._client: tuple[Tether, wire.StartProcess] | None = None
        """The relay that the next command gets its input from."""

    def serve(self) -> None:
        try:
            self._enter_sandbox()
        except OSError as error:
            self._socket.queue(wire.Ready(str(error)))
            self._socket.send_some()
            return
        self._trusted_settings = self._settings._replace(command_env=self._settings.trusted_env)
        self._socket.queue(wire.Ready())
        try:
            while True:
                match request := self._socket.wait_for_message(self._temporary.remove):
                    case wire.RunCommand():
                        task = self._view(request.task)
                        if task.command:
                            self._custody.begin(request)
                        ended = self._run(request, task)
                        if self._in_memory and self._holds_data():
                            ended = ended._replace(left_in_memory=True)
                        self._socket.queue(ended)
                        self._let_client_go()
                    case wire.StartProcess(command=[]) if tether := self._socket.take_tether():
                        self._client = tether, request
                    case wire.StartProcess() | wire.MakeSockets() if (
                        tether := self._socket.take_tether()
                    ):
                        # Its attempt has just ended.
                        tether.close()
                    case wire.ReadFile():
                        self._socket.queue(self._read(request))
        except BotGoneError:
            self._temporary.remove()
            self._socket.read_last_messages()
            self._custody.write_before_exit()

    def _view(self, fields: bytes) -> "Task":
        """The last view is kept, as an array's elements all have the same fields."""
        if not self._viewed or self._viewed[0] != fields:
            self._viewed = fields, view_task(marshal.loads(fields), self._settings.task_defaults)
        return self._viewed[1]

    def _let_client_go(self) -> None:
        if self._client:
            self._client[0].close()
        self._client = None

    def _enter_sandbox(self) -> None:
        if self._settings.sandbox:
            from slotwise.bot.keeper.sandbox import enter_sandbox

            self._custody.outbox = enter_sandbox(self._settings.sandbox, self._settings.outbox)
            if os.geteuid() != 0:
                # The sandbox hides the cgroups, which the tasks could write as well as the keeper.
                self._settings = self._settings._replace(cgroup=None)

    def _holds_data(self) -> bool:
        """Whether there is any in its sandbox's temporary folders."""
        for path in self._in_memory:
            try:
                space = os.statvfs(path)
            except OSError:
                continue
            if space.f_bfree < space.f_blocks:
                return True
        return False

    def _run(self, request: wire.RunCommand, task: "Task") -> wire.CommandEnded:
        """Prepares the files, has a driver start the command, follows it, and collects."""
        directory = CommandDirectory(request, task)
        streams = OutputStreams(request.stream_paths, task)
        settings = self._trusted_settings if request.is_trusted else self._settings
        driver = choose_driver(task, settings)
        world = CommandWorld(request, task, settings, driver)
        spawn = world.spawn
        try:
            identity = find_identity(request.user, may_be_root=request.may_be_root)
            self._user, self._identity = request.user, identity
            tmp_dir = self._temporary.open(request, task.user, identity)
            world.enter()
            cwd = directory.enter(identity)
            env = world.environment(identity, tmp_dir, in_scratch=directory.is_scratch)
            env["PWD"] = cwd
            process = ProcessSpec(first_command(task, env), env, identity, streams.open(identity))
            tethered = Tethered(spawn, process)
            if self._client:
                pid: int | None = tethered.start_first(*self._client)
            else:
                pid = spawn(process) if process.command else None
        except (StartError, OSError) as error:
            driver.close()
            streams.close()
            world.leave()
            self._temporary.remove()
            if isinstance(error, OSError):
                error = StartError(f"cannot set the command up: {error}", wire.SETUP_FAILED)
            return wire.CommandEnded(
                error.ending,
                [str(error)],
                directory.notices,
                directory.leave(),
                run_seconds=time.monotonic() - request.claimed_at,
            )
        tree = ProcessTree(pid, self._settings.mark, tethered.note_exit)
        monitor = CommandMonitor(
            task,
            request.straggler_seconds,
            tree,
            streams,
            tethered,
            self._socket,
            self._child_exits,
        )
        monitor.run(announces_scratch=directory.is_scratch and pid is not None)
        tethered.close()
        ended = wire.CommandEnded(
            ending=monitor.ending,
            errors=streams.errors,
            notices=directory.notices + monitor.notices,
            used_scratch=directory.is_scratch,
            exit_code=tree.exit_code,
            run_seconds=time.monotonic() - request.claimed_at,
            cpu_seconds=tree.cpu_seconds,
            limit_seconds=monitor.clock.limit if monitor.ending == wire.OUT_OF_TIME else 0.0,
            peak_memory_bytes=tree.peak_memory_bytes,
        )
        if ended.ending == wire.EXITED and (failure := driver.start_failure()):
            ended = ended._replace(ending=wire.NOT_STARTED, errors=[failure], exit_code=None)
        elif task.epilogue and pid is not None:
            last = epilogue_process(task, process, ended, was_evicted=monitor.was_evicted)
            ended.notices.extend(
                self._run_epilogue(spawn, last, epilogue_limits(task, ended), streams)
            )
        streams.close()
        # The kernel may have killed the epilogue, which is no fault of a command that succeeded.
        if (
            driver.close()
            and ended.ending == wire.EXITED
            and (ended.exit_code or not task.epilogue)
        ):
            ended = ended._replace(ending=wire.OUT_OF_MEMORY)
        world.leave()
        self._temporary.close()
        if task.collect:
            # Few tasks need this module, and it would add megabytes to every keeper.
            from slotwise.bot.keeper.files.collect import add_collected

            with acting_as(identity):
                ended = add_collected(ended, task.collect)
        has_failed = ended.ending != wire.EXITED or ended.exit_code or ended.errors
        if task.checkpoint and (has_failed or task.launch == wire.LAUNCH_ALL):
            from slotwise.bot.keeper.files.checkpoint import add_checkpoint

            with acting_as(identity):
                ended = add_checkpoint(ended, task.checkpoint)
        return ended._replace(left_scratch=True) if directory.leave() else ended

    def _run_epilogue(
        self,
        spawn: Callable[[ProcessSpec], int],
        process: ProcessSpec,
        limits: dict[str, Any],
        streams: OutputStreams,
    ) -> list[str]:
        """Runs it to its end, and returns a notice if it failed."""
        tethered = Tethered(spawn, process)
        try:
            tree = ProcessTree(spawn(process), self._settings.mark, tethered.note_exit)
        except (StartError, OSError) as error:
            return [f"its epilogue did not start: {error}"]
        task = view_task(limits, self._settings.task_defaults)
        monitor = CommandMonitor(task, 0, tree, streams, tethered, self._socket, self._child_exits)
        monitor.run(announces_scratch=False)
        tethered.close()
        return [f"its epilogue ended with exit code {tree.exit_code}"] if tree.exit_code else []

    def _read(self, request: wire.ReadFile) -> wire.FileData:
        from slotwise.bot.keeper.files.collect import read_file

        # The identity is kept, so that a long upload does not depend on the host's user database.
        if request.user != self._user:
            try:
                self._user, self._identity = request.user, find_identity(request.user)
            except StartError:
                return wire.FileData(
                    error="this host no longer has the user who collected the files"
                )
        with acting_as(self._identity):
            return read_file(request)


def _limit_open_files(count: int) -> None:
    """Undoes the bot's raising of its own limit, as `select` fails on high descriptors."""
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (count, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )


def _notice_child_exits() -> int:
    """Returns a descriptor that becomes readable whenever a child ends."""
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return reader


def main() -> None:
    os.setsid()
    # Only the bot may stop a keeper, so signals from a supervisor or a command are ignored.
    for number in CATCHABLE_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.closerange(wire.SOCKET_FD + 1, max(map(int, os.listdir("/dev/fd"))) + 1)
    os.chdir("/")
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    with suppress(BotGoneError):
        Keeper().serve()
