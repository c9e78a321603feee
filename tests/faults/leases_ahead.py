"""Finding the leases ahead that bots hold, and counting what became of all that were offered."""

import time
from collections import Counter
from dataclasses import dataclass

from slotwise.common.ids import INDEX_BITS
from slotwise.recording.decode import Batch
from slotwise.recording.reader import Recording
from slotwise.scheduler.events import JobEnded, JobReturned, JobsLinedUp
from slotwise.v1.scheduling_pb2 import Placement

_LOOK_SECONDS = 0.1
_WAIT_SECONDS = 5

# Only the first tries of plain tasks, whose reservations are named like `12-1-0a1b2c3d`.
_HELD = f"""
    SELECT split_part(later.id, '-', 1), split_part(earlier.id, '-', 1),
        later.placement, earlier.placement
    FROM reservation AS later
    JOIN reservation AS earlier
        ON earlier.pool = later.pool AND earlier.id = later.progress::json ->> 'behind'
    JOIN task_to_run AS task
        ON task.key = substring(earlier.id FROM '^[0-9]+')::bigint << {INDEX_BITS}
        AND task.reservation_id = earlier.id AND NOT task.cancel_requested
    WHERE later.progress IS NOT NULL AND later.id ~ '^[0-9]+-1-' AND earlier.placement IS NOT NULL
"""


@dataclass(frozen=True)
class Held:
    """A lease ahead, behind a task that nothing but its command's end would make give way."""

    task_id: str
    behind: str
    bot: str


@dataclass(frozen=True)
class Stranded:
    """The leases ahead of a bot that was frozen, and then killed."""

    leases: list[Held]
    note: str
    """What the journal says from just after the bot froze."""
    restarted_at: float
    """The next bot of that name started no sooner."""


def held(rig, bot_name=None):
    """Those of one bot, or of all."""
    found = []
    for task_id, behind, *placements in rig.sql(_HELD):
        host, other = (Placement.FromString(one).allocation.hosts[0].host for one in placements)
        if host == other and bot_name in (None, host):
            found.append(Held(task_id, behind, host))
    return found


def looks(rig, bot_name=None):
    """Yields each time that some are held, for a few seconds at most."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while time.monotonic() < deadline:
        if held(rig, bot_name):
            yield True
        time.sleep(_LOOK_SECONDS)


def count_in(recording_path):
    counts = Counter()
    for entry in Recording.open(recording_path).entries():
        for _, event in entry.events if isinstance(entry, Batch) else ():
            match event:
                case JobsLinedUp(job_ids):
                    counts["leases ahead offered"] += len(job_ids)
                case JobEnded(heir=heir) if heir:
                    counts["leases ahead that took over a room"] += 1
                case JobReturned():
                    counts["leases ahead given back"] += 1
    return counts
