"""Suspending running tasks, and reaching into them, while the faults go on.

A task that is to be visited runs until its gate is opened, so a slow machine misses no visit.
"""

import asyncio
from dataclasses import dataclass
from random import Random

import grpc

from slotwise.client import AsyncClient, SlotwiseError, has_ended
from slotwise.v1.task_pb2 import Task

_LOOK_SECONDS = 0.5
_STUCK_SECONDS = 240
_PIECES, _PIECE_BYTES, _PAUSE_SECONDS = 16, 8192, 0.1
_COUNTING = f'for n in $(seq {_PIECES}); do seq -f "$n %g" 1000; sleep {_PAUSE_SECONDS}; done'
_COUNTED = "".join(f"{n + 1} {m + 1}\n" for n in range(_PIECES) for m in range(1000)).encode()


@dataclass
class RelayOutcome:
    task_id: str
    wanted: bytes
    arrived: bytes = b""
    exit_code: int | None = None
    error: str = ""

    @property
    def is_whole(self):
        return self.exit_code == 0 and self.arrived == self.wanted


class Visitor:
    def __init__(self, rig, to_visit):
        self._journal, self._to_visit = rig.journal, to_visit
        self._client = AsyncClient(rig.server, rig.farm.admin_token, retry_seconds=float("inf"))
        self._gates = rig.journal.path.with_name("gates")
        self._gates.mkdir()
        self.suspensions = 0
        """Those that the command's keeper confirmed."""
        self.relays = []
        """The outcome of each that opened."""
        self.violations = []

    def run(self):
        asyncio.run(self._run())

    async def _run(self):
        async with self._client, asyncio.TaskGroup() as visits:
            while True:
                if self._to_visit.empty():
                    await asyncio.sleep(_LOOK_SECONDS / 2)
                elif due := self._to_visit.get():
                    visits.create_task(self._visit(*due))
                else:
                    return

    async def _visit(self, task_id, kind):
        try:
            await (self._suspend if kind == "suspension" else self._reach_into)(task_id)
        except (SlotwiseError, TimeoutError) as error:
            self.violations.append(f"the {kind} of {task_id} went wrong: {error!r}")
        (self._gates / task_id).touch()
        if kind == "suspension":
            # A call to suspend that was held up somewhere may yet arrive, after its repeat.
            while not has_ended(task := await self._client.get(task_id)):
                if task.suspended:
                    await _unless_ended(self._client.resume(task_id))
                await asyncio.sleep(4 * _LOOK_SECONDS)

    async def _is_running(self, task_id):
        """Waits for the task to run. Returns False if it has ended."""
        while (task := await self._client.get(task_id)).state < Task.RUNNING:
            await asyncio.sleep(_LOOK_SECONDS)
        return not has_ended(task)

    async def _suspend(self, task_id):
        if not await self._is_running(task_id):
            return
        task = await _unless_ended(self._client.suspend(task_id))
        if not (task and task.suspended):
            return
        attempt = len(task.attempts)
        async with asyncio.timeout(_STUCK_SECONDS):
            is_confirmed = await self._confirm_suspension(task_id, attempt)
        if is_confirmed:
            self._journal.note_suspended(task_id, attempt)
            await asyncio.sleep(Random(task_id).uniform(1.5, 4))
            self._journal.note_resuming(task_id, attempt)
            self.suspensions += 1
        await _unless_ended(self._client.resume(task_id))

    async def _confirm_suspension(self, task_id, attempt):
        """A keeper obeys in order, so once it has measured the command it has also stopped it."""
        while True:
            use = await _unless_ended(self._client.measure(task_id))
            task = await self._client.get(task_id)
            if not task.suspended or len(task.attempts) != attempt:
                return False
            if use and use.memory_bytes:
                return True
            await asyncio.sleep(_LOOK_SECONDS)

    async def _reach_into(self, task_id):
        """Opens one relay after another, until one has brought all its bytes."""
        random = Random(task_id)
        is_resumable = random.random() < 0.3
        wanted = _COUNTED if is_resumable else random.randbytes(_PIECES * _PIECE_BYTES)
        for _ in range(round(_STUCK_SECONDS / _LOOK_SECONDS)):
            if not await self._is_running(task_id):
                return
            outcome = RelayOutcome(task_id, wanted)
            async with asyncio.timeout(_STUCK_SECONDS):
                await self._relay(outcome, is_resumable)
            if outcome.is_whole:
                return
            await asyncio.sleep(_LOOK_SECONDS)
        raise TimeoutError(f"no relay was whole; the last: {outcome.error}")

    async def _relay(self, outcome, is_resumable):
        command = ["sh", "-c", _COUNTING] if is_resumable else ["cat"]
        try:
            relay = await self._client.exec(outcome.task_id, command, resumable=is_resumable)
            self.relays.append(outcome)
            feeding = asyncio.create_task(_feed(relay, b"" if is_resumable else outcome.wanted))
            try:
                async for piece in relay:
                    # A shell tells on stderr of a child that was signalled.
                    outcome.arrived += piece.data if piece.stream == "stdout" else b""
                outcome.exit_code = await relay.wait()
            finally:
                feeding.cancel()
                await relay.close()
        except SlotwiseError as error:
            outcome.error = f"{error.code.name}: {error}"


async def _feed(relay, data):
    for start in range(0, len(data), _PIECE_BYTES):
        await relay.write(data[start : start + _PIECE_BYTES])
        await asyncio.sleep(_PAUSE_SECONDS)
    await relay.end_input()


async def _unless_ended(call):
    """The reply, or None if the attempt was over, as when its bot was lost."""
    try:
        return await call
    except SlotwiseError as error:
        if error.code != grpc.StatusCode.FAILED_PRECONDITION:
            raise
        return None
