"""The messages between the bot and a keeper. Each travels as its class's name and its fields."""

import marshal
from typing import Any, NamedTuple, get_args

SOCKET_FD = 3
STDIN, STDOUT, STDERR = 0, 1, 2
LAUNCH_ALL = 2
"""`Task.ALL`, which a keeper can't import."""

# The values of `CommandEnded.ending`.
EXITED = "exited"
STOPPED = "stopped"
OUT_OF_TIME = "out of time"
OUT_OF_SUSPENSION = "suspended for too long"
OUT_OF_MEMORY = "out of memory"
OUT_OF_CPU = "out of CPU time"
NOT_STARTED = "not started"
SETUP_FAILED = "setup failed"

# What a sandbox makes of a path.
HIDDEN = "hidden"
TEMPORARY = "temporary"
READ_ONLY = "read-only"
PINNED = "pinned"

Sandbox = tuple[tuple[str, str], ...]
"""Paths, each after those above it. With each is one of those values, or a file or folder of the
host to put there, which keeps its rights. Empty for no sandbox."""

User = str | tuple[str, int] | None
"""The name of one of the host's accounts, a submitter's name and reserved id, or the bot's own."""


TemporaryFile = tuple[str, str, int, tuple[str, ...]]
"""A file for a command's TMPDIR: its name, text and mode, and the variables that name it."""


class KeeperSettings(NamedTuple):
    """The bot's first message, which applies to all of a keeper's commands. `Ready` answers it."""

    env: dict[str, str]
    """The keeper's own variables."""
    cgroup: str | None
    max_open_files: int
    task_defaults: dict[str, Any]
    command_env: dict[str, str]
    """The variables that a command starts from."""
    trusted_env: dict[str, str]
    """Those that a trusted submitter's command starts from instead."""
    tls_ca: bytes
    """The certificate that the bot checks the farm against, if it has one."""
    mark: int = 0
    outbox: str = ""
    sandbox: Sandbox = ()
    container_runtimes: dict[str, str] = {}  # noqa: RUF012
    """The path of each."""


class Ready(NamedTuple):
    error: str = ""
    """Why the keeper could not enter its sandbox, in which case it runs nothing."""


class RunCommand(NamedTuple):
    """The bot asks for an attempt's command to be run. `CommandEnded` answers it."""

    task: bytes
    """The task's marshalled options. The other fields are what only the bot can work out.

    It has no command on a host that only stands by, where the keeper serves relays until stopped.
    """
    env: dict[str, str]
    user: User
    may_be_root: bool
    is_trusted: bool
    cwd: str
    makes_cwd: bool
    scratch_dir: str
    """The directory to run in if `cwd` won't do. It exists already only if it holds inputs."""
    stream_paths: dict[int, str]
    """The file that each stream is copied to, or that stdin comes from, if it has one."""
    straggler_seconds: float
    """How long the processes that a command leaves behind may go on."""
    claimed_at: float
    """When the attempt began, by the host's monotonic clock."""
    outbox_path: str
    ticket: dict[str, Any]
    """What a later bot needs to deliver the result. The keeper only writes it to the outbox."""
    tmp_dir: str
    """The attempt's own temporary folder, which the keeper makes."""
    oom_score: int
    """The command's `oom_score_adj`."""
    cores: tuple[int, ...] = ()
    """The cores to bind the command to, if any."""
    tmp_files: tuple[TemporaryFile, ...] = ()


class StopCommand(NamedTuple):
    max_grace_seconds: float
    result: bytes
    """The serialised `Attempt` to report if this is what ends the command."""
    is_eviction: bool = False


class SignalCommand(NamedTuple):
    name: str
    first_process_only: bool


class SetClock(NamedTuple):
    suspended: bool
    limit_seconds: float
    """Zero leaves the time limit as it is."""
    max_suspension_seconds: float = 0
    """How long a suspension that begins may last. Zero is for ever."""


class MeasureCommand(NamedTuple):
    """`CommandUse` answers it, unless the command has ended."""


class CommandUse(NamedTuple):
    memory_bytes: int = 0
    peak_memory_bytes: int = 0
    cpu_seconds: float = 0.0


class StartProcess(NamedTuple):
    """The bot asks for a process for a relay. A tether comes with it, and carries the answers."""

    command: list[str]
    """Empty for the command of the `RunCommand` that follows."""
    env: dict[str, str]
    window_size: tuple[int, int] | None
    """The rows and columns of its terminal, if it is to have one."""


class MakeSockets(NamedTuple):
    """The bot asks for sockets that belong to the attempt's user. A tether comes with it."""


class Started(NamedTuple):
    """The relay's descriptors come with this."""


class NotStarted(NamedTuple):
    error: str


class ProcessExited(NamedTuple):
    exit_code: int


class InScratch(NamedTuple):
    """The command has run for a moment, and its directory is the scratch directory."""


class OutputWritten(NamedTuple):
    stream: int
    data: bytes


class CommandEnded(NamedTuple):
    ending: str
    errors: list[str]
    notices: list[str]
    """Things that the task's owner should hear of, and that fail nothing."""
    left_scratch: bool = False
    used_scratch: bool = False
    exit_code: int | None = None
    run_seconds: float | None = None
    """The time from the claim until the command's last process was gone."""
    cpu_seconds: float = 0.0
    peak_memory_bytes: int = 0
    collected: tuple[dict[str, Any], ...] = ()
    """The fields of each `CollectedFile`."""
    collect_notices: tuple[str, ...] = ()
    """Notices that hold only if the collected files are kept."""
    real_paths: dict[str, str] = {}  # noqa: RUF012
    limit_seconds: float = 0.0
    """The time limit that it ran out of, which may have changed since the claim."""
    checkpoint: tuple[dict[str, Any], ...] = ()
    """The fields of each `File` of the checkpoint, if the attempt may fail and it left one."""
    checkpoint_error: str = ""
    left_in_memory: bool = False
    """Whether it left data in a sandbox's temporary folders, which go only with the keeper."""


class ReadFile(NamedTuple):
    """The bot asks for part of a collected file, with a user's rights. `FileData` answers it."""

    user: User
    path: str
    real_path: str
    offset: int
    size_bytes: int


class FileData(NamedTuple):
    data: bytes = b""
    error: str = ""


class OutputMoved(NamedTuple):
    """The bot has sent or spilled output, and gives the fields of its new `OutputPosition`."""

    position: dict[str, Any]


class WriteRecord(NamedTuple):
    """Delivery is slow, so the keeper is to write the result to the outbox now."""


class ForgetRecord(NamedTuple):
    """The result is delivered, so the keeper may drop its copy."""


CustodyMessage = OutputMoved | WriteRecord | ForgetRecord
ControlMessage = SignalCommand | SetClock | MeasureCommand
FromBot = ControlMessage | KeeperSettings | RunCommand | StopCommand | ReadFile | CustodyMessage
FromKeeper = Ready | CommandUse | InScratch | OutputWritten | CommandEnded | FileData
WithTether = StartProcess | MakeSockets
OverTether = Started | NotStarted | ProcessExited
Message = FromBot | FromKeeper | WithTether | OverTether

_CLASSES = {one.__name__: one for one in get_args(Message)}


def frame(message: Message) -> bytes:
    data = marshal.dumps((type(message).__name__, tuple(message)))
    return len(data).to_bytes(4, "little") + data


def unframe(buffer: bytearray) -> Message | None:
    """Removes the first message from the buffer, if the whole of it is there."""
    if len(buffer) < 4 or len(buffer) < (end := 4 + int.from_bytes(buffer[:4], "little")):
        return None
    name, fields = marshal.loads(buffer[4:end])
    del buffer[:end]
    message: Message = tuple.__new__(_CLASSES[name], fields)
    return message
