"""This process's own terminal, while a task's process has the use of it."""

import os
import signal
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from slotwise.client import Terminal

STDIN = 0

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


def own_terminal() -> Terminal:
    """The type and size of the terminal on stdin, or usual ones if there is none."""
    terminal = Terminal(type=os.environ.get("TERM", "dumb"))
    with suppress(OSError):
        columns, rows = os.get_terminal_size(STDIN)
        terminal = terminal._replace(rows=rows, columns=columns)
    return terminal


@contextmanager
def handed_over(on_resize: Callable[[], None]) -> Iterator[None]:
    """Makes every key, even Ctrl-C, plain input. The terminal is restored however the block ends.

    `on_resize` runs on a thread of its own, and also once at the start.
    """
    if not os.isatty(STDIN):
        yield
        return

    def resized(*_: object) -> None:
        threading.Thread(target=on_resize, daemon=True).start()

    with ExitStack() as undo:
        for number in _ENDING_SIGNALS:
            undo.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        undo.callback(signal.signal, signal.SIGWINCH, signal.signal(signal.SIGWINCH, resized))
        undo.callback(_restore, termios.tcgetattr(STDIN))
        # The default would throw away what was typed ahead.
        tty.setraw(STDIN, termios.TCSADRAIN)
        resized()
        yield


def _restore(modes: list[int | list[bytes | int]]) -> None:
    # A terminal that has hung up needs no restoring.
    with suppress(termios.error):
        termios.tcsetattr(STDIN, termios.TCSADRAIN, modes)
