"""The prompt of `slotwise replay --interactive`."""

import itertools
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from slotwise.cli.commands.sim import open_output
from slotwise.common.errors import InputError, did_you_mean, printable, quoted
from slotwise.recording.narrator import Line, describe
from slotwise.recording.replay import Replay
from slotwise.scheduler.model.trace import render
from slotwise.sim import listings
from slotwise.sim.clock import Clock
from slotwise.terminal.output import print_table

PROMPT = "replay> "
MAX_ROWS = 200
_MAX_LINE_LENGTH = 10_000
_SEEK = "see tasks, or move with back or until"

HELP = (
    ("step [N]", "Run the next session, or the next N, and show what happened."),
    ("run [TIME]", "Go to the last session up to TIME (such as 3000, 14:05 or -10m), or the end."),
    ("until TASK", "Run until the task arrives, starts, is evicted, ends or has a new reason."),
    ("back [N]", "Go back one session, or N."),
    ("tasks [PATTERN]", "List tasks, by name, state, queue, user or reason."),
    ("hosts [PATTERN]", "List hosts and what is in use."),
    ("queues", "List queues and their quota."),
    ("limits", "List limits and their use."),
    ("licences", "List licences and other shared resources."),
    ("trace TASK [FILE]", "Show how this session dealt with a task, or write that to a file."),
    ("write FILE", "Write the last trace to a file."),
    ("help", "Show this."),
    ("quit", "Leave."),
)
_ALIASES = {
    "next": "step",
    "n": "step",
    "s": "step",
    "continue": "run",
    "why": "trace",
    "explain": "trace",
    "jobs": "tasks",
    "goto": "run",
    "licenses": "licences",
    "?": "help",
    "exit": "quit",
    "q": "quit",
}
_LISTINGS = ("tasks", "hosts", "queues", "limits", "licences")


def _print(text: str) -> None:
    print(printable(text))


class Prompt:
    def __init__(self, replay: Replay, source: Path) -> None:
        self._replay = replay
        self._source = source
        self._clock = Clock(live=bool(replay.recording.header.pool))
        self._total = len(replay.recording.cycle_times_ms)
        self._last_trace: list[str] = []
        self._told_of_difference = False
        self._commands: dict[str, Callable[[str], None]] = {
            "step": self._step,
            "run": self._run,
            "until": self._until,
            "back": lambda text: self._go(replay.cycles - _count(text)),
            "tasks": lambda pattern: _table(listings.tasks(replay.core, pattern)),
            "hosts": lambda pattern: _table(listings.hosts(replay.core, pattern)),
            "queues": lambda _: _table(listings.queues(replay.core, replay.now_ms)),
            "limits": lambda _: _table(listings.limits(replay.core)),
            "licences": lambda _: _table(listings.licences(replay.core)),
            "trace": self._trace,
            "write": self._write,
            "help": lambda _: print_table(("COMMAND", "WHAT IT DOES"), HELP),
        }

    def interact(self) -> None:
        _print(f"{self._source.name}: {self._total:,} sessions. Type help for the commands.")
        for line in self._typed_lines() if sys.stdin.isatty() else _scripted_lines():
            name, rest = _command(line)
            if name == "quit":
                return
            if name and not name.startswith("#"):
                self._execute(name, rest)

    def _execute(self, name: str, rest: str) -> None:
        try:
            if name not in self._commands:
                hint = did_you_mean(name, [*self._commands, "quit"]) or "."
                raise InputError(
                    f"unknown command {quoted(name)}{hint} Type help for the commands."
                )
            self._commands[name](rest)
        except InputError as error:
            _print(f"error: {error}")
        except OSError as error:
            if error.filename is None:
                raise
            _print(f"error: {error.filename}: {error.strerror}")
        except KeyboardInterrupt:
            self._replay.rewind()
            _print(f"interrupted; back at {self._position()}")
        if (difference := self._replay.difference) and not self._told_of_difference:
            self._told_of_difference = True
            _print(
                f"warning: from session {difference.session} on, this differs from the recording"
            )

    def _typed_lines(self) -> Iterator[str]:
        from prompt_toolkit import PromptSession
        from prompt_toolkit.completion import Completer, NestedCompleter, WordCompleter

        tasks = WordCompleter(lambda: list(self._replay.job_ids), WORD=True)
        words: dict[str, Completer | None] = dict.fromkeys([*self._commands, "quit"])
        completer = NestedCompleter(words | {"trace": tasks, "until": tasks, "tasks": tasks})
        reader: PromptSession[str] = PromptSession(completer=completer, complete_while_typing=False)
        while True:
            try:
                yield reader.prompt(PROMPT)
            except KeyboardInterrupt:
                continue
            except EOFError:
                return

    def _position(self) -> str:
        replay = self._replay
        place = f"session {replay.cycles:,} of {self._total:,}" if replay.cycles else "the start"
        return f"{place}, time {self._clock.show(replay.now_ms)}"

    def _step(self, text: str) -> None:
        for _ in range(_count(text)):
            if not self._show_next_cycle():
                return

    def _show_next_cycle(self, task: str = "") -> bool:
        """What happened to `task` is shown however much else did."""
        lines: list[Line] = []
        self._replay.narrate(lines.append)
        try:
            more = self._replay.step() is not None
        finally:
            self._replay.narrate(None)
        _print(self._position() if more else "the end of the recording")
        shown = lines[:MAX_ROWS] + [line for line in lines[MAX_ROWS:] if line["task"] == task]
        for line in shown:
            _print(f"  {describe(line)}")
        if len(lines) > len(shown):
            _print(f"  and {len(lines) - len(shown):,} more")
        return more

    def _go(self, cycle: int, task: str = "") -> None:
        self._replay.seek(max(0, cycle - 1))
        if cycle > 0:
            self._show_next_cycle(task)
        else:
            _print(self._position())

    def _run(self, text: str) -> None:
        text = text.removeprefix("to ").strip()
        time_ms = self._clock.parse(text, self._replay.now_ms) if text else None
        self._go(self._total if time_ms is None else self._replay.recording.cycles_until(time_ms))

    def _until(self, text: str) -> None:
        task, start = _words(text, "until TASK", most=1)[0], self._replay.cycles
        cycle = self._replay.next_change(task)
        if cycle is None:
            known = task in self._replay.job_ids
            hint = did_you_mean(task, itertools.islice(self._replay.job_ids, 10_000))
            self._replay.seek(start)
            if known:
                raise InputError(f"nothing more happens to task {quoted(task)}")
            raise InputError(f"there is no task {quoted(task)} from here on{hint}")
        self._go(cycle, task)

    def _trace(self, text: str) -> None:
        task, *file = _words(text, "trace TASK [FILE]", most=2)
        if not self._replay.cycles:
            raise InputError("no session has run yet; step first")
        trace = self._replay.trace(task, self._replay.cycles)
        if trace is None:
            raise InputError(f"task {quoted(task)} was not waiting in this session; {_SEEK}")
        text = render(trace, self._clock.show(trace.time_ms))
        self._last_trace = [printable(line) for line in text.split("\n")]
        if file:
            self._save(file[0])
        else:
            print(*self._last_trace, sep="\n")

    def _write(self, text: str) -> None:
        name = _words(text, "write FILE", most=1)[0]
        if not self._last_trace:
            raise InputError("there is no trace to write yet; trace a task first")
        self._save(name)

    def _save(self, name: str) -> None:
        with open_output(Path(name).expanduser(), self._source) as file:
            file.write("".join(f"{line}\n" for line in self._last_trace).encode())
        _print(f"wrote {name}")


def _command(line: str) -> tuple[str, str]:
    """`list hosts` is `hosts`, and `list` with anything else lists tasks."""
    name, rest = _first_word(line)
    if name in ("list", "ls", "show"):
        listing = _first_word(rest)
        return listing if listing[0] in _LISTINGS else ("tasks", rest)
    return name, rest


def _first_word(text: str) -> tuple[str, str]:
    word, rest = [*text.strip().split(maxsplit=1), "", ""][:2]
    return _ALIASES.get(word.lower(), word.lower()), rest


def _scripted_lines() -> Iterator[str]:
    """Echoes each line, so that the output reads as a transcript."""
    while raw := sys.stdin.buffer.readline(_MAX_LINE_LENGTH):
        if line := raw.decode("utf-8-sig", errors="replace").strip():
            _print(PROMPT + line)
            yield line


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{0,12}", text):
        raise InputError(f"{quoted(text)} is not a number of sessions")
    return int(text or 1)


def _words(text: str, usage: str, *, most: int) -> list[str]:
    try:
        words = [word for word in shlex.split(text) if word != ">"]
    except ValueError:
        words = []
    if not 1 <= len(words) <= most or "\0" in text:
        raise InputError(f"write it as: {usage}")
    return words


def _table(rows: listings.Rows) -> None:
    print_table([str(heading) for heading in next(rows)], itertools.islice(rows, MAX_ROWS))
    if more := sum(1 for _ in rows):
        _print(f"and {more:,} more")
