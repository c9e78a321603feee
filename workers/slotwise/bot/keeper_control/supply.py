"""Starting keepers, talking to them, and dealing with one that was killed or suspended."""

import asyncio
import os
import signal
import socket
import sys
from contextlib import suppress
from typing import Any

import structlog

import slotwise
from slotwise.bot.keeper import wire
from slotwise.bot.keeper.marks import signal_marked
from slotwise.bot.output import OutputQueue
from slotwise.bot.retries import Backoff

log = structlog.get_logger()

_KILL_AGAIN_SECONDS = 0.02
_CHECK_SECONDS = 0.5
_MAX_SUSPENSIONS_IN_A_ROW = 6

# With no `site`, a keeper starts in half the time, and nothing in the environment can steer it.
_PYTHON_OPTIONS = ("-I", "-S", "-X", "utf8")
_PROGRAM = "import sys; sys.path += sys.argv[1:]; from slotwise.bot.keeper.main import main; main()"


class KeeperDiedError(Exception):
    """The message is fit for the attempt that it watched."""


class KeeperHandle(asyncio.Protocol):
    """The bot's end of one keeper's socket."""

    def __init__(self, pid: int, mark: int) -> None:
        self.pid = pid
        self.mark = mark
        self.alive = True
        self._fate = "was killed"
        self._suspensions = 0
        self._transport: asyncio.Transport
        self._received = bytearray()
        self._reply: asyncio.Future[Any] | None = None
        self._running: tuple[OutputQueue, str] | None = None

    @property
    def has_unsent(self) -> bool:
        return self.alive and self._transport.get_write_buffer_size() > 0

    async def greet(self, env: dict[str, str], cgroup: str | None, max_open_files: int) -> None:
        await self._ask(wire.HELLO, env, self.mark, cgroup, max_open_files)

    async def run(self, order: wire.RunCommand, output: OutputQueue) -> wire.CommandEnded:
        self._running = output, order.scratch_dir
        try:
            return wire.CommandEnded(*await self._ask(wire.RUN, *order))
        finally:
            self._running = output.on_room = None
            self._resume()

    async def read(self, index: int, offset: int, size: int) -> bytes | str:
        data: bytes | str = (await self._ask(wire.READ, index, offset, size))[0]
        return data

    def tell(self, *message: object) -> None:
        if self.alive:
            self._transport.write(wire.frame(*message))

    def close(self) -> None:
        self.alive = False
        self._transport.abort()

    def wake_if_suspended(self) -> None:
        """SIGSTOP can't be ignored, and a suspended keeper would enforce nothing."""
        if not (self.alive and _is_suspended(self.pid)):
            self._suspensions = 0
        elif self._suspensions < _MAX_SUSPENSIONS_IN_A_ROW:
            self._suspensions += 1
            os.kill(self.pid, signal.SIGCONT)
        else:
            self._fate = "was suspended again and again, so the bot ended both"
            self.close()

    def _death(self) -> KeeperDiedError:
        return KeeperDiedError(f"the process that watched the command {self._fate}")

    def _ask(self, *message: object) -> asyncio.Future[Any]:
        if not self.alive:
            raise self._death()
        self._reply = asyncio.get_running_loop().create_future()
        self.tell(*message)
        return self._reply

    def _resume(self) -> None:
        if self.alive and not self._transport.is_reading():
            self._transport.resume_reading()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._received += data
        for kind, *arguments in wire.unframe(self._received):
            if kind in (wire.ENDED, wire.DATA, wire.READY):
                if self._reply and not self._reply.done():
                    self._reply.set_result(arguments)
            elif self._running:
                output, scratch_dir = self._running
                if kind == wire.IN_SCRATCH:
                    output.announce_scratch_dir(scratch_dir)
                elif not output.write(*arguments) and not output.on_room:
                    self._transport.pause_reading()
                    output.on_room = self._resume

    def connection_lost(self, exc: Exception | None) -> None:
        self.alive = False
        if self._reply and not self._reply.done():
            self._reply.set_exception(self._death())


class KeeperSupply:
    """Started when needed and then reused, so there are as many as commands ever ran at once."""

    def __init__(
        self, env: dict[str, str], marks: range, cgroup: str | None, max_open_files: int
    ) -> None:
        self._env = env
        self._marks = marks
        self._cgroup = cgroup
        self._max_open_files = max_open_files
        self._started = 0
        self._all: set[KeeperHandle] = set()
        self._idle: list[KeeperHandle] = []
        self._checker = asyncio.create_task(self._wake_suspended_forever())

    async def acquire(self) -> KeeperHandle:
        while self._idle:
            if (keeper := self._idle.pop()).alive:
                return keeper
            await self.retire(keeper)
        return await self.start()

    async def acquire_patiently(self) -> KeeperHandle:
        backoff = Backoff("starting a keeper")
        while True:
            try:
                return await self.acquire()
            except OSError as error:
                await backoff.wait(str(error))

    def release(self, keeper: KeeperHandle) -> None:
        self._idle.append(keeper)

    async def start(self) -> KeeperHandle:
        self._started += 1
        mark = self._marks[self._started % len(self._marks)]
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                keeper = KeeperHandle(self._spawn(theirs.fileno()), mark)
            except OSError:
                ours.close()
                raise
        await asyncio.get_running_loop().create_connection(lambda: keeper, sock=ours)
        self._all.add(keeper)
        try:
            await keeper.greet(self._env, self._cgroup, self._max_open_files)
        except KeeperDiedError:
            await self.retire(keeper)
            raise OSError("a process to watch the command did not start; see the log") from None
        return keeper

    async def retire(self, keeper: KeeperHandle) -> None:
        """Returns once the keeper and all that it started are gone."""
        self._all.discard(keeper)
        keeper.close()
        os.kill(keeper.pid, signal.SIGKILL)
        await kill_all(range(keeper.mark, keeper.mark + 1))
        while not os.waitpid(keeper.pid, os.WNOHANG)[0]:
            await asyncio.sleep(_KILL_AGAIN_SECONDS)

    def close(self) -> None:
        """Those that are not idle write down what they hold, and then exit."""
        self._checker.cancel()
        self.end_idle()
        for keeper in self._all:
            keeper.close()

    def end_idle(self) -> None:
        """Frees the descriptors and the memory that idle keepers hold."""
        self._all.difference_update(self._idle)
        for keeper in self._idle:
            keeper.close()
            os.kill(keeper.pid, signal.SIGKILL)
        while self._idle:
            os.waitpid(self._idle.pop().pid, 0)

    async def _wake_suspended_forever(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            for keeper in self._all:
                keeper.wake_if_suspended()

    def _spawn(self, descriptor: int) -> int:
        roots = [os.path.dirname(path) for path in slotwise.__path__]
        return os.posix_spawn(
            sys.executable,
            [sys.executable, *_PYTHON_OPTIONS, "-c", _PROGRAM, *roots],
            self._env,
            file_actions=[
                (os.POSIX_SPAWN_DUP2, descriptor, wire.SOCKET_FD),
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            ],
            # The keeper starts its own session, which not every build of Python can do here.
            # Until it has, a Ctrl-C that is meant for the bot must not reach it.
            setsigmask=signal.valid_signals(),
        )


def _is_suspended(child: int) -> bool:
    if sys.platform != "linux":
        return False
    try:
        return os.waitid(os.P_PID, child, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:
        return False


async def kill_all(marks: range) -> None:
    most = 0
    while True:
        # Out of descriptors, it can't tell yet.
        with suppress(OSError):
            if not (count := signal_marked(marks, signal.SIGKILL)):
                return
            if count > most:
                log.warning("killing processes that were left behind", count=count)
                most = count
        await asyncio.sleep(_KILL_AGAIN_SECONDS)
