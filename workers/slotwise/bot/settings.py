"""What a bot is told when it starts."""

from dataclasses import dataclass, field
from pathlib import Path

from slotwise.common.ids import DEFAULT

SUBMITTER = "submitter"
"""The value of `--user` that runs each task as whoever submitted it."""

EVERYONE = "*"
"""The value of `--trust` that stands for every submitter."""


@dataclass(frozen=True, slots=True)
class BotSettings:
    server: str
    token: str = field(repr=False)
    name: str
    tls_ca: Path | None = None
    pool: str = DEFAULT
    backend: str | None = None
    """A first guess at where the backend listens."""
    resources: dict[str, int] = field(default_factory=dict)
    """Resources and labels replace what the bot detects under the same names."""
    labels: dict[str, list[str]] = field(default_factory=dict)
    address: str = ""
    """Where the other hosts of a gang reach this one. Empty has the bot find out."""
    user: str | None = None
    trusted: tuple[str, ...] = ()
    """The submitters whose tasks get the shared account with no sandbox."""
    hidden: tuple[Path, ...] = ()
    """What sandboxes hide, besides what they always do."""
    account_ids: range | None = None
    work_dir: Path | None = None
    exit_when_idle: float | None = None
    """The seconds with no work after which it leaves the farm."""
    pass_env: tuple[str, ...] = ()
    """Globs for more of its variables that commands get. One that starts with `!` withholds."""
