"""The folder in which results wait for the farm, from one run of a bot to the next.

An attempt has a record there, which its keeper writes, and perhaps a file of output.
"""

import asyncio
import fcntl
import json
import os
import time
from pathlib import Path
from typing import Any

import structlog

from slotwise.bot.attempt import ClaimedAttempt
from slotwise.bot.keeper.files import custody
from slotwise.bot.output import OutputBudget, OutputPosition, OutputQueue
from slotwise.v1.scheduling_pb2 import Placement
from slotwise.v1.task_pb2 import Task

log = structlog.get_logger()

FOLDER_NAME = "outbox"
_POLL_SECONDS = 0.01


def ticket_of(attempt: ClaimedAttempt) -> dict[str, Any]:
    """Returns what a later bot must know of the attempt to deliver its result."""
    return {
        "task": attempt.task.SerializeToString(),
        "task_id": attempt.task_id,
        "token": attempt.token,
        "attempt": attempt.number,
        "placement": attempt.placement.SerializeToString(),
        "session": attempt.session,
        "lease_id": attempt.lease_id,
    }


class Outbox:
    def __init__(self, path: Path) -> None:
        self.path = path

    def entry_path(self, attempt: ClaimedAttempt) -> str:
        """Returns the path of the attempt's files here, without their suffixes."""
        return (
            f"{self.path}/{attempt.task_id.replace('/', '')}.{attempt.number}.{attempt.token[:8]}"
        )

    def written_ids(self) -> set[str]:
        """Returns the tasks whose results are on the disk."""
        return self._ids(custody.RECORD)

    def unwritten_ids(self) -> set[str]:
        """Returns the tasks whose results a keeper is trying to write."""
        return self._ids(custody.UNFINISHED_RECORD) - self.written_ids()

    async def wait_for_keepers(self, seconds: float) -> bool:
        """Waits for every keeper that has run a command to exit. Returns False on a timeout."""
        deadline = time.monotonic() + seconds
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            while time.monotonic() < deadline:
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    return True
                except BlockingIOError:
                    await asyncio.sleep(_POLL_SECONDS)
            return False
        finally:
            os.close(descriptor)

    def recover(self, budget: OutputBudget) -> list[ClaimedAttempt]:
        """Loads the undelivered attempts, oldest first. No keeper may be writing."""
        records = sorted(self.path.glob(f"*{custody.RECORD}"), key=os.path.getmtime)
        for path in list(self.path.iterdir()):
            if not path.with_suffix(custody.RECORD).exists():
                path.unlink()
        attempts = []
        for path in records:
            try:
                attempts.append(_recovered_attempt(path, budget))
            except (OSError, ValueError, KeyError, TypeError) as error:
                log.error("cannot read an undelivered result", path=str(path), cause=repr(error))
        return attempts

    def _ids(self, ending: str) -> set[str]:
        return {path.name.partition(".")[0] for path in self.path.glob(f"*{ending}")}


def _recovered_attempt(path: Path, budget: OutputBudget) -> ClaimedAttempt:
    record = json.loads(path.read_bytes())
    if record["format"] != custody.RECORD_FORMAT:
        raise ValueError("a newer version of Slotwise wrote it")
    ticket = record["ticket"]
    placement = Placement.FromString(bytes.fromhex(ticket["placement"]))
    output = OutputQueue(budget, placement.rank, lambda: None)
    output.path = str(path.with_suffix(custody.OUTPUT))
    writes = [(one["stream"], bytes.fromhex(one["data"])) for one in record.pop("writes")]
    try:
        output.restore(OutputPosition(**record.get("position", {})), writes)
    except OSError as error:
        log.warning("undelivered output is gone", task=ticket["task_id"], cause=str(error))
        output.close()
        output.truncated = True
    return ClaimedAttempt(
        Task.FromString(bytes.fromhex(ticket["task"])),
        ticket["task_id"],
        ticket["token"],
        ticket["attempt"],
        placement,
        output,
        session=ticket["session"],
        lease_id=ticket["lease_id"],
        record=record,
        command_ended=True,
    )
