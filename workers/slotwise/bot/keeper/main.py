"""A keeper's life: one order after another, until the bot is gone."""

import os
import resource
import signal
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from slotwise.bot.keeper import wire
from slotwise.bot.keeper.bot_socket import BotGoneError, BotSocket
from slotwise.bot.keeper.files.custody import Custody
from slotwise.bot.keeper.identity import Identity, acting_as, find_identity
from slotwise.bot.keeper.marks import set_mark
from slotwise.bot.keeper.monitor import CommandMonitor
from slotwise.bot.keeper.start import CATCHABLE_SIGNALS, KeeperSettings, Launch, StartError
from slotwise.bot.keeper.tree import PR_SET_CHILD_SUBREAPER, ProcessTree, prctl

if TYPE_CHECKING:
    from slotwise.bot.keeper.files.collect import CollectedFiles


class Keeper:
    def __init__(self) -> None:
        self._custody = Custody()
        self._link = BotSocket(self._custody)
        self._setup = KeeperSettings(*self._link.wait_for_message()[1:])
        set_mark(self._setup.mark)
        _limit_open_files(self._setup.max_open_files)
        self._child_exits = _notice_child_exits()
        self._collection: CollectedFiles | None = None
        self._identity: Identity | None = None

    def serve(self) -> None:
        self._link.queue(wire.READY)
        try:
            while True:
                self._obey(*self._link.wait_for_message())
        except BotGoneError:
            self._link.hear_out()
            self._custody.write_before_exit()

    def _obey(self, kind: int, *arguments: Any) -> None:
        if kind == wire.RUN:
            order, self._collection = wire.RunCommand(*arguments), None
            self._custody.begin(order)
            outcome = self._run(order)
            self._custody.keep_outcome(outcome, self._real_paths())
            self._link.queue(wire.ENDED, *outcome)
        elif kind == wire.REOPEN:
            self._reopen(*arguments)
        elif kind == wire.READ and self._collection:
            with acting_as(self._identity):
                self._link.queue(wire.DATA, self._collection.read(*arguments))
        elif kind == wire.READ:
            self._link.queue(wire.DATA, "this host no longer has the user who collected the files")

    def _real_paths(self) -> list[str]:
        return self._collection.real_paths if self._collection else []

    def _reopen(self, user: str | None, files: list[Any], real_paths: list[str]) -> None:
        from slotwise.bot.keeper.files.collect import CollectedFiles

        self._collection = None
        with suppress(KeyError):
            self._identity = find_identity(user) if user else None
            self._collection = CollectedFiles.reopened(files, real_paths)

    def _run(self, order: wire.RunCommand) -> wire.CommandEnded:
        launch = Launch(order, self._setup)
        try:
            tree = ProcessTree(launch.start(), self._setup.mark)
        except StartError as error:
            if launch.cgroup:
                launch.cgroup.close()
            return wire.CommandEnded(
                error.ending, [str(error)], launch.notices, left_scratch=launch.close()
            )
        watch = CommandMonitor(order, launch, tree, self._link, self._child_exits)
        watch.run()
        killed_by_kernel = launch.cgroup and launch.cgroup.close() and watch.ending == wire.EXITED
        found = self._collect(order.collect, launch.identity) if order.collect else None
        return wire.CommandEnded(
            wire.OUT_OF_MEMORY if killed_by_kernel else watch.ending,
            watch.file_errors + (found.errors if found else []),
            launch.notices + watch.notices + (found.notices if found else []),
            tree.exit_code,
            tree.cpu_seconds,
            tree.peak_memory_bytes,
            launch.in_scratch,
            launch.close(),
            tuple(found.files) if found else (),
        )

    def _collect(self, patterns: list[str], identity: Identity | None) -> "CollectedFiles":
        # Few tasks need it, and it would add megabytes to every keeper.
        from slotwise.bot.keeper.files.collect import CollectedFiles

        with acting_as(identity):
            self._collection, self._identity = CollectedFiles(patterns), identity
        return self._collection


def _limit_open_files(count: int) -> None:
    """Undoes the bot's raising of its own limit, as `select` fails on high descriptors."""
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (count, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )


def _notice_child_exits() -> int:
    """A descriptor that becomes readable whenever a child ends."""
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return reader


def main() -> None:
    os.setsid()
    # What a signal means is for the bot to say, whether a supervisor or a command sends it.
    for number in CATCHABLE_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.closerange(wire.SOCKET_FD + 1, max(map(int, os.listdir("/dev/fd"))) + 1)
    os.chdir("/")
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    with suppress(BotGoneError):
        Keeper().serve()
