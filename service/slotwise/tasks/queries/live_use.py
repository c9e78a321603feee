"""What a running attempt uses now. Its bots are asked when someone looks, and nothing is kept."""

import asyncio

from slotwise.common.ids import format_task_id
from slotwise.instructions.instructor import Instructor
from slotwise.instructions.members import Member, running_members
from slotwise.server.errors import failed_precondition
from slotwise.tasks.queries.views import View
from slotwise.tasks.store.rows import ToRun
from slotwise.v1.instructions_pb2 import Instruction, Measure
from slotwise.v1.task_pb2 import Attempt, LiveUse

_ANSWER_SECONDS = 2.0
# However many people watch a task, its bots are asked no more often than this.
_FRESH_SECONDS = 3.0


class Meter:
    def __init__(self, instructor: Instructor) -> None:
        self._instructor = instructor
        self._fresh: dict[tuple[int, int], asyncio.Task[LiveUse]] = {}

    async def measure(self, view: View) -> LiveUse:
        claims = view.row.claims if isinstance(view.row, ToRun) else None
        if not (claims and (members := running_members(view.key, claims))):
            state = "is an array; name an element" if view.is_array else "is not running"
            raise failed_precondition(f"task {format_task_id(view.key)} {state}")
        which = (view.key, claims.attempt.number)
        if which not in self._fresh:
            asking = self._fresh[which] = asyncio.create_task(self._ask(members, claims.attempt))
            later = asyncio.get_running_loop().call_later
            asking.add_done_callback(lambda _: later(_FRESH_SECONDS, self._fresh.pop, which))
        return await asyncio.shield(self._fresh[which])

    async def _ask(self, members: list[Member], attempt: Attempt) -> LiveUse:
        """Adds the answers to what the attempt has from the members that have ended."""
        total = LiveUse(peak_memory_bytes=attempt.peak_memory_bytes)
        cpu_ns = attempt.cpu_time.ToNanoseconds()
        question = Instruction(measure=Measure())
        answers = await self._instructor.ask(members, question, _ANSWER_SECONDS)
        for member, answer in zip(members, answers, strict=True):
            if answer is None or answer.error:
                total.silent_hosts.append(member.bot)
                continue
            use = answer.use
            total.memory_bytes += use.memory_bytes
            total.peak_memory_bytes = max(total.peak_memory_bytes, use.peak_memory_bytes)
            cpu_ns += use.cpu_time.ToNanoseconds()
        total.cpu_time.FromNanoseconds(cpu_ns)
        return total
