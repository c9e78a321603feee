"""The backend's settings."""

from typing import Annotated

from pydantic import Field

from slotwise.common.ids import DEFAULT
from slotwise.server.settings import ListenSettings, Seconds
from slotwise.server.tokens import NAME

Timeout = Annotated[Seconds, Field(gt=0)]


class BackendSettings(ListenSettings):
    listen: str = "127.0.0.1:7471"
    advertise: str | None = None
    """Where the other roles and the bots reach this process. By default, where it listens."""
    pool: str = Field(DEFAULT, pattern=f"^{NAME.pattern}$")

    leader_timeout: Timeout = 6.0
    """How long a leader may be silent before a standby takes over."""
    session_timeout: Timeout = 60.0
    """How long a bot may be silent before it is lost."""
    ack_timeout: Timeout = 30.0
    """How long a bot may leave a lease out of its updates."""
    poll_timeout: Timeout = 30.0
    """The longest that a poll stays open. Half of `session_timeout` also bounds it."""
    poll_gap: Timeout = 5.0
    """How long after an answer a bot still counts as polling."""
    claim_within: Seconds = 1.0
    """How long a lease ahead may wait on its bot for its turn. With 0, none is offered."""
    regroup_timeout: Seconds = 5.0
    """The longest that a new leader waits for its bots before it places anything."""
    autoscaled: bool = False
    """Whether bots are started on demand, so that work waits while none is online."""
    online_window: Seconds = 600.0
    """How long a bot that has gone away still lets reservations be created for it."""
    licence_hold: Seconds = 300.0
    """How long a lost bot's licences, limits, quota and throttles stay taken, unless it rejoins."""
    set_aside: Timeout = 300.0
    """How long a bot that fails tasks is first set aside. Relapses double it, up to 16 times."""
    ended_retention: Timeout = 3600.0
    """How long ended reservations and tombstones are kept."""
    bot_retention: Timeout = 86400.0
    """How long an offline bot stays listed. A drained one stays until it is undrained."""

    sample_interval: Timeout = 15.0
    """How often the pool's load is noted for the dashboard's charts."""

    recording: bool = True
    recording_retention: Timeout = 7 * 86400.0
    recording_max_mib: int = Field(1024, ge=1)
