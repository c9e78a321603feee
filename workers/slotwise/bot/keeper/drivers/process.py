"""The driver that runs a command as an ordinary process of the host."""

import os
import signal

from slotwise.bot.keeper.drivers.cgroup import MemoryCgroup
from slotwise.bot.keeper.drivers.diagnosis import why_not_run
from slotwise.bot.keeper.drivers.interface import ProcessSpec
from slotwise.bot.keeper.drivers.terminal import spawn_on_terminal
from slotwise.bot.keeper.errors import MAX_PATH_SHOWN, StartError, start_error
from slotwise.bot.keeper.identity import acting_as
from slotwise.bot.keeper.wire import STDIN
from slotwise.common.errors import quoted

CATCHABLE_SIGNALS = tuple(map(int, signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}))


class ProcessDriver:
    def __init__(self, mem_limit_bytes: int, parent_cgroup: str | None) -> None:
        self._mem_limit_bytes = mem_limit_bytes
        self._parent_cgroup = parent_cgroup
        self._cgroup: MemoryCgroup | None = None

    def spawn(self, process: ProcessSpec) -> int:
        if not (self._mem_limit_bytes and self._parent_cgroup):
            with acting_as(process.identity):
                return _spawn(process)
        self._cgroup = self._cgroup or MemoryCgroup(self._parent_cgroup, self._mem_limit_bytes)
        with self._cgroup.inherited(), acting_as(process.identity):
            return _spawn(process)

    def start_failure(self) -> str:
        return ""

    def close(self) -> bool:
        return self._cgroup is not None and self._cgroup.close()


def _spawn(process: ProcessSpec) -> int:
    program, search_path = process.command[0], process.env.get("PATH", os.defpath)
    # The search for the program goes by this process's PATH, not the child's.
    os.putenv("PATH", search_path)
    copies = [(os.POSIX_SPAWN_DUP2, ours, theirs) for theirs, ours in process.streams.items()]
    try:
        if process.has_terminal:
            terminal = process.streams[STDIN]
            return spawn_on_terminal(process.command, process.env, terminal, CATCHABLE_SIGNALS)
        return os.posix_spawnp(
            program,
            process.command,
            process.env,
            file_actions=copies,
            setpgroup=0,
            setsigdef=CATCHABLE_SIGNALS,
        )
    except OSError as error:
        if cause := why_not_run(program, search_path, error):
            raise StartError(f"cannot run {quoted(program, MAX_PATH_SHOWN)}: {cause}") from None
        raise start_error("run", program, error) from None
    except ValueError as error:
        raise StartError(f"cannot run the command: {error}") from None
