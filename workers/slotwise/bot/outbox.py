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

from slotwise.bot.job import Job
from slotwise.bot.keeper import custody
from slotwise.bot.output import Output, Position, Spool
from slotwise.v1.scheduling_pb2 import Placement
from slotwise.v1.task_pb2 import Task

log = structlog.get_logger()

FOLDER_NAME = "outbox"
_POLL_SECONDS = 0.01


def ticket_of(job: Job) -> dict[str, Any]:
    """What a later bot needs to know of the job to deliver its result."""
    return {
        "task": job.task.SerializeToString(),
        "task_id": job.task_id,
        "token": job.token,
        "attempt": job.attempt,
        "placement": job.placement.SerializeToString(),
        "session": job.session,
        "lease_id": job.lease_id,
    }


class Outbox:
    def __init__(self, path: Path) -> None:
        self.path = path

    def entry_path(self, job: Job) -> str:
        """Without the ending that each of the entry's files has."""
        return f"{self.path}/{job.task_id.replace('/', '')}.{job.attempt}.{job.token[:8]}"

    def written_ids(self) -> set[str]:
        """The tasks whose results are on the disk."""
        return self._ids(custody.RECORD)

    def unwritten_ids(self) -> set[str]:
        """The tasks whose results a keeper is trying to write."""
        return self._ids(custody.UNFINISHED_RECORD) - self.written_ids()

    async def wait_for_keepers(self, seconds: float) -> bool:
        """Whether all that have had a result in custody are gone by then."""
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

    def recover(self, spool: Spool) -> list[Job]:
        """The jobs that earlier bots did not deliver, oldest first. No keeper may be writing."""
        records = sorted(self.path.glob(f"*{custody.RECORD}"), key=os.path.getmtime)
        for path in list(self.path.iterdir()):
            if not path.with_suffix(custody.RECORD).exists():
                path.unlink()
        jobs = []
        for path in records:
            try:
                jobs.append(_recovered_job(path, spool))
            except (OSError, ValueError, KeyError, TypeError) as error:
                log.error("cannot read an undelivered result", path=str(path), cause=repr(error))
        return jobs

    def _ids(self, ending: str) -> set[str]:
        return {path.name.partition(".")[0] for path in self.path.glob(f"*{ending}")}


def _recovered_job(path: Path, spool: Spool) -> Job:
    record = json.loads(path.read_bytes())
    if record["format"] != custody.RECORD_FORMAT:
        raise ValueError("a newer version of Slotwise wrote it")
    ticket = record["ticket"]
    placement = Placement.FromString(bytes.fromhex(ticket["placement"]))
    output = Output(spool, placement.rank, lambda: None)
    output.path = str(path.with_suffix(custody.OUTPUT))
    writes = [(stream, bytes.fromhex(data)) for stream, data in record.pop("writes")]
    try:
        output.restore(Position(**record.get("position", {})), writes)
    except OSError as error:
        log.warning("undelivered output is gone", task=ticket["task_id"], cause=str(error))
        output.close()
        output.truncated = True
    return Job(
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
