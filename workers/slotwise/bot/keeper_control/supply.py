"""Starting and reusing keepers, and cleaning up after one that was killed or suspended."""

import asyncio
import os
import signal
import socket
import sys
from contextlib import suppress

import structlog

import slotwise
from slotwise.bot.keeper import wire
from slotwise.bot.keeper.files.removal import remove_tree
from slotwise.bot.keeper.marks import signal_marked
from slotwise.bot.keeper_control.handle import KeeperDiedError, KeeperHandle
from slotwise.bot.retries import Backoff

log = structlog.get_logger()

_KILL_AGAIN_SECONDS = 0.02
_CHECK_SECONDS = 0.5
# The time that an idle keeper is left asleep, in case a command for it comes.
_FLUSH_SECONDS = 0.01
_MAX_IDLE_IN_OTHER_SANDBOXES = 32

# With no `site`, a keeper starts in half the time, and nothing in the environment can steer it.
_PYTHON_OPTIONS = ("-I", "-S", "-X", "utf8")
_PROGRAM = "import sys; sys.path += sys.argv[1:]; from slotwise.bot.keeper.main import main; main()"


class KeeperSupply:
    """A bot's keepers. They are reused, but one in a sandbox serves only that sandbox's tasks."""

    def __init__(self, settings: wire.KeeperSettings, marks: range) -> None:
        self._settings = settings
        self._marks = marks
        self._started = 0
        self._all: set[KeeperHandle] = set()
        self._idle: list[KeeperHandle] = []
        self._flusher: asyncio.TimerHandle | None = None
        self._checker = asyncio.create_task(self._check_keepers_forever())

    async def acquire(self, sandbox: wire.Sandbox = ()) -> KeeperHandle:
        while keeper := self._take_idle(sandbox):
            if keeper.alive:
                return keeper
            await self.retire(keeper)
        if len(self._idle) >= _MAX_IDLE_IN_OTHER_SANDBOXES:
            self._end(self._idle.pop(0))
        return await self.start(sandbox)

    def _take_idle(self, sandbox: wire.Sandbox) -> KeeperHandle | None:
        for at in reversed(range(len(self._idle))):
            if self._idle[at].sandbox == sandbox:
                return self._idle.pop(at)
        return None

    async def acquire_patiently(self, sandbox: wire.Sandbox) -> KeeperHandle:
        backoff = Backoff("starting a keeper")
        while True:
            try:
                return await self.acquire(sandbox)
            except OSError as error:
                await backoff.wait(str(error))

    def release(self, keeper: KeeperHandle) -> None:
        if keeper.is_reusable:
            self._idle.append(keeper)
            if not self._flusher:
                self._flusher = asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self._flush)
        else:
            self._end(keeper)

    def _flush(self) -> None:
        self._flusher = None
        for keeper in self._idle:
            keeper.flush()

    async def try_starting(self, sandbox: wire.Sandbox) -> None:
        """Raises `OSError` if no keeper can start in such a sandbox."""
        self._end(await self.start(sandbox))

    async def start(self, sandbox: wire.Sandbox = ()) -> KeeperHandle:
        self._started += 1
        mark = self._marks[self._started % len(self._marks)]
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                keeper = KeeperHandle(self._spawn(theirs.fileno()), mark, sandbox)
            except OSError:
                ours.close()
                raise
        await asyncio.get_running_loop().create_connection(lambda: keeper, sock=ours)
        self._all.add(keeper)
        try:
            error = (await keeper.ask(self._settings._replace(mark=mark, sandbox=sandbox))).error
        except KeeperDiedError:
            error = "a process to watch the command did not start; see the log"
        if error:
            await self.retire(keeper)
            raise OSError(error)
        return keeper

    async def retire(self, keeper: KeeperHandle) -> None:
        """Returns once the keeper, all that it started and its temporary folder are gone."""
        self._all.discard(keeper)
        keeper.close()
        os.kill(keeper.pid, signal.SIGKILL)
        await kill_all(range(keeper.mark, keeper.mark + 1))
        while not os.waitpid(keeper.pid, os.WNOHANG)[0]:
            await asyncio.sleep(_KILL_AGAIN_SECONDS)
        if keeper.tmp_dir:
            await asyncio.to_thread(remove_tree, keeper.tmp_dir)

    def close(self) -> None:
        """Ends all keepers. Busy ones first write their results to the outbox."""
        self._checker.cancel()
        self.end_idle()
        for keeper in self._all:
            keeper.close()

    def end_idle(self) -> None:
        """Frees the descriptors and the memory that idle keepers hold."""
        self._end(*self._idle)
        self._idle.clear()

    def _end(self, *idle: KeeperHandle) -> None:
        self._all.difference_update(idle)
        for keeper in idle:
            keeper.close()
            os.kill(keeper.pid, signal.SIGKILL)
        for keeper in idle:
            os.waitpid(keeper.pid, 0)
            if keeper.tmp_dir:
                remove_tree(keeper.tmp_dir)

    async def _check_keepers_forever(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            for keeper in self._all:
                keeper.wake_if_suspended()
                keeper.read_on_if_command_is_gone()

    def _spawn(self, descriptor: int) -> int:
        roots = [os.path.dirname(path) for path in slotwise.__path__]
        return os.posix_spawn(
            sys.executable,
            [sys.executable, *_PYTHON_OPTIONS, "-c", _PROGRAM, *roots],
            self._settings.env,
            file_actions=[
                (os.POSIX_SPAWN_DUP2, descriptor, wire.SOCKET_FD),
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            ],
            # The keeper starts its own session, which not every build of Python can do here.
            # Until it has, a Ctrl-C that is meant for the bot must not reach it.
            setsigmask=signal.valid_signals(),
        )


async def kill_all(marks: range) -> None:
    most = 0
    while True:
        # With no descriptors to spare, the bot can't read /proc, so it tries again.
        with suppress(OSError):
            if not (count := signal_marked(marks, signal.SIGKILL)):
                return
            if count > most:
                log.warning("killing processes that were left behind", count=count)
                most = count
        await asyncio.sleep(_KILL_AGAIN_SECONDS)
