"""Keeping a shared resource's count in step with what a licence server says."""

import os
import re
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from slotwise.client import Client
from slotwise.common.errors import InputError, did_you_mean, quoted
from slotwise.common.units import format_duration
from slotwise.v1.pools_pb2 import GetPoolUsageRequest, PoolUsage, SetSharedCountRequest

_ANSWER = re.compile(r"\s*([0-9]{1,12})(?:\s+([0-9]{1,12}))?\s*")


class NoCountError(Exception):
    """The command gave no count this time."""


@dataclass(frozen=True, slots=True)
class Follower:
    client: Client
    pool: str
    resource: str
    command: Sequence[str]
    spare: int
    timeout_seconds: float

    def update(self) -> int:
        """Asks the command, and sets the count to what is left for the farm."""
        before = self._shared()
        total, in_use = self._ask()
        after = self._shared()
        # A task that started or ended meanwhile may not be in the server's figure.
        outside = max(0, in_use - min(before.used, after.used))
        count = max(0, total - outside - self.spare)
        if count != after.count:
            self.client.pools.SetSharedCount(
                SetSharedCountRequest(pool=self.pool, resource=self.resource, count=count)
            )
        return count

    def _shared(self) -> PoolUsage.SharedResource:
        usage = self.client.pools.GetPoolUsage(GetPoolUsageRequest(pool=self.pool))
        shared = {one.name: one for one in usage.shared}
        if self.resource not in shared:
            hint = did_you_mean(self.resource, shared)
            raise InputError(f"the farm file has no shared resource {quoted(self.resource)}{hint}")
        return shared[self.resource]

    def _ask(self) -> tuple[int, int]:
        """How many licences there are, and how many anyone has checked out."""
        printed = self._run()
        if not (answer := _ANSWER.fullmatch(printed)):
            raise NoCountError(f"it printed {quoted(printed)}, not TOTAL or TOTAL IN_USE")
        return int(answer[1]), int(answer[2] or 0)

    def _run(self) -> str:
        try:
            process = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                env={key: value for key, value in os.environ.items() if key != "SLOTWISE_TOKEN"},
                errors="replace",
                process_group=0,
            )
        except OSError as error:
            raise NoCountError(f"it could not be started: {error}") from None
        with process:
            try:
                printed, _ = process.communicate(timeout=self.timeout_seconds)
            except subprocess.TimeoutExpired:
                raise NoCountError(
                    f"it took over {format_duration(self.timeout_seconds)}"
                ) from None
            finally:
                # The whole group, or each round would leave a hung pipeline behind.
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
        if process.returncode:
            raise NoCountError(f"it exited with {process.returncode}")
        return printed
