"""What the bot and a keeper say to each other: tuples whose first item is a `kind`."""

import marshal
from collections.abc import Iterator
from typing import Any, NamedTuple

SOCKET_FD = 3

# From the bot.
HELLO = 0  # a Setup
RUN = 1  # an Order
STOP = 2  # the longest grace period, in seconds
READ = 3  # the index of a collected file, an offset, a size
POSITION = 4  # the fields of the output's Position
STOP_REASON = 5  # the result to report if the command is stopped, serialised
WRITE_DOWN = 6  # put the result in the outbox now
FORGET = 7  # the result is delivered
REOPEN = 8  # for READ: the user, the files that an earlier keeper collected, their real paths

# From the keeper.
READY = 9
OUTPUT = 10  # the stream, the data
IN_SCRATCH = 11
ENDED = 12  # an Outcome
DATA = 13  # what READ asked for, or as text why it can't be had

STDOUT, STDERR = 1, 2

# How a run ended.
EXITED = "exited"
STOPPED = "stopped"
OUT_OF_TIME = "out of time"
OUT_OF_MEMORY = "out of memory"
NOT_STARTED = "not started"
SETUP_FAILED = "setup failed"


Stamp = tuple[int, list[tuple[str, int, int]]]
"""A directory as its submitter saw it: its inode, and some files' paths, sizes and times."""


class RunCommand(NamedTuple):
    command: list[str]
    env: dict[str, str]
    user: str | None
    """None is the bot's own."""
    may_be_root: bool
    cwd: str
    cwd_is_required: bool
    scratch_dir: str
    """Where to run without `cwd`. It exists already only if it holds inputs."""
    stream_files: dict[int, tuple[str, bool]]
    """For each stream that has a file: its path, and whether to append."""
    time_limit_seconds: float
    grace_seconds: float
    mem_limit_bytes: int
    collect: list[str]
    straggler_seconds: float
    """How long the processes that a command leaves behind may go on."""
    makes_cwd: bool = False
    merges_streams: bool = False
    cwd_stamp: Stamp | None = None
    outbox_path: str = ""
    """Where to write the result down, if it comes to that."""
    ticket: dict[str, Any] | None = None
    """The bot's own notes, to write down with it."""


class CommandEnded(NamedTuple):
    ending: str
    errors: list[str]
    notices: list[str]
    """What the task's owner should hear of, though it fails nothing."""
    exit_code: int | None = None
    cpu_seconds: float = 0.0
    peak_memory_bytes: int = 0
    used_scratch: bool = False
    left_scratch: bool = False
    collected: tuple[tuple[str, str, int, bool], ...] = ()
    """Each file's path, hash, size, and whether it is executable."""


def frame(*message: object) -> bytes:
    data = marshal.dumps(message)  # type: ignore[arg-type]
    return len(data).to_bytes(4, "little") + data


def unframe(buffer: bytearray) -> Iterator[tuple[Any, ...]]:
    """Removes each whole message from the front of the buffer."""
    while len(buffer) >= 4 and len(buffer) >= (end := 4 + int.from_bytes(buffer[:4], "little")):
        message = marshal.loads(buffer[4:end])
        del buffer[:end]
        yield message
