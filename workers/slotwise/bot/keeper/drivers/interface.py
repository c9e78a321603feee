"""What every way of running a command must offer."""

from typing import NamedTuple, Protocol

from slotwise.bot.keeper.identity import Identity


class ProcessSpec(NamedTuple):
    """One process to start in an attempt. It starts in the keeper's current directory."""

    command: list[str]
    env: dict[str, str]
    identity: Identity | None
    streams: dict[int, int]
    """The keeper's descriptor for each of the process's standard streams that it is given."""
    has_terminal: bool = False
    """Its stdin is a terminal, which is to control it and be its other streams too."""


class Driver(Protocol):
    """A driver starts one attempt's processes, within whatever confines them. It moves no files.

    All that it starts must stay the keeper's descendants. Signals, time limits, measuring and
    clean-up then work in the same way for every driver.
    """

    def spawn(self, process: ProcessSpec) -> int:
        """Starts a process and returns its id, or raises `StartError` or `OSError`.

        The first is the task's command. Any later one shares its confines and limits.
        """

    def start_failure(self) -> str:
        """Says why the first process, now ended, never got as far as the command, if so."""

    def close(self) -> bool:
        """Removes the confines, once no process is left. Returns whether they killed for memory."""
