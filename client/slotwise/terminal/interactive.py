"""Joining this process's own streams to a relay, as `exec` and `run -i` do."""

import os
import select
import stat
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import nullcontext, suppress

from slotwise.client import Client, Relay
from slotwise.common.relays import CHUNK_BYTES
from slotwise.terminal.console import STDIN, handed_over, own_terminal
from slotwise.terminal.output import say
from slotwise.terminal.streams import copy_output

# What a thread meets if it outlasts the client.
CLIENT_CLOSED = (RuntimeError, CancelledError)


def run_inside(
    client: Client,
    task_id: str,
    command: Sequence[str],
    *,
    rank: int = 0,
    env: Mapping[str, str] | None = None,
    interactive: bool = False,
    tty: bool = False,
) -> int | None:
    """Runs a further process in a task, on this process's streams, and returns its exit code."""
    terminal = own_terminal() if tty else None
    interactive = interactive and not is_stdin_null()
    # A batch task that reaches into itself, as a launcher does, has nobody to try again for it.
    resumable = not (interactive or tty) and task_id == os.environ.get("SLOTWISE_TASK_ID")
    with client.exec(
        task_id, command, rank=rank, env=env, terminal=terminal, resumable=resumable
    ) as relay:
        if not (interactive or tty):
            relay.end_input()
        return converse(relay, passes_stdin=interactive or tty, tty=tty)


def converse(relay: Relay, *, passes_stdin: bool, tty: bool) -> int | None:
    """Shows the relay's output until it ends, and returns the exit code."""

    def resize() -> None:
        terminal = own_terminal()
        with suppress(*CLIENT_CLOSED):
            relay.resize(terminal.rows, terminal.columns)

    with handed_over(resize) if tty else nullcontext():
        if passes_stdin:
            pass_stdin(relay)
        copy_output(relay)
        return relay.wait()


def pass_stdin(relay: Relay) -> None:
    """Starts to send stdin, on a thread, since a file can't be waited for in any other way."""

    def send() -> None:
        with suppress(*CLIENT_CLOSED):
            try:
                while data := _read_stdin():
                    if not relay.write(data):
                        return
            except OSError as error:
                say(f"error: cannot read stdin: {error.strerror}")
                relay.close()
            else:
                relay.end_input()

    threading.Thread(target=send, name="stdin", daemon=True).start()


def _read_stdin() -> bytes:
    while True:
        try:
            return os.read(STDIN, CHUNK_BYTES)
        except BlockingIOError:
            select.select([STDIN], [], [])


def is_stdin_null() -> bool:
    with suppress(OSError):
        return os.path.samestat(os.fstat(STDIN), os.stat(os.devnull))
    return False


def say_if_stdin_is_unread() -> None:
    with suppress(OSError):
        found = os.fstat(STDIN)
        if stat.S_ISFIFO(found.st_mode) or (stat.S_ISREG(found.st_mode) and found.st_size):
            say("The command does not get this stdin, which is left unread; -i passes it on.")
