"""Serving a bot's batch of claims, and handing it the tasks that it won."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from slotwise.common.ids import INDEX_BITS
from slotwise.common.task_versions import TASK_VERSION, unknown_options
from slotwise.server.errors import RefusedError
from slotwise.tasks.rules import RulesCache
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.rows import ToRun
from slotwise.tasks.store.specs import Detail, Spec
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.transitions.claims import claim
from slotwise.v1.attempts_pb2 import (
    ClaimTasksRequest,
    ClaimTasksResponse,
)
from slotwise.v1.stored_pb2 import Claims

Claim = ClaimTasksRequest.Claim

_CLAIM_REPLY_BYTES = 16 * 2**20
_SPECS_READ_AT_ONCE = 8


class Claimed(NamedTuple):
    attempt: int
    """Zero while other members of the gang have yet to claim."""
    number: int
    queue: str
    time_limit_ms: int | None
    gang: Sequence[Claims.Member]
    """In rank order, and empty for a task on one host."""


def _gang_of(row: ToRun | None) -> Sequence[Claims.Member]:
    if row and row.claims and row.claims.size > 1:
        return sorted(row.claims.members, key=lambda member: member.rank)
    return ()


class Claimer:
    def __init__(self, store: TaskStore, rules: RulesCache) -> None:
        self._store = store
        self._rules = rules

    async def transition_for(
        self, request: ClaimTasksRequest, key_of: Callable[[Claim], int]
    ) -> Callable[[Change, int, Claim], Claimed]:
        """Returns the transition that serves any one of the request's claims."""
        bot = request.bot_id
        unknown: dict[int, list[str]] = {}
        if request.task_version < TASK_VERSION:
            unknown = await self._unknown_options(request.claims, key_of, request.task_version)

        def claim_one(change: Change, key: int, one: Claim) -> Claimed:
            number = key >> INDEX_BITS
            attempt = claim(change, key, one, bot, unknown.get(number, ()))
            row = change.rows[key]
            gang = _gang_of(change.to_run(key)) if attempt else ()
            return Claimed(attempt, number, row.queue, row.time_limit_ms, gang)

        return claim_one

    async def _unknown_options(
        self, claims: Sequence[Claim], key_of: Callable[[Claim], int], task_version: int
    ) -> dict[int, list[str]]:
        """What an older bot would ignore in each of the tasks, by the task's number."""
        wanted: set[int] = set()
        for one in claims:
            with suppress(RefusedError):
                wanted.add(key_of(one) >> INDEX_BITS)
        numbers = sorted(wanted)
        unknown: dict[int, list[str]] = {}
        for start in range(0, len(numbers), _SPECS_READ_AT_ONCE):
            some = numbers[start : start + _SPECS_READ_AT_ONCE]
            specs = await self._store.specs.load(self._store.database, some, Detail.WHOLE)
            for number, spec in specs.items():
                unknown[number] = unknown_options(spec.task, task_version)
        return unknown

    async def fill_reply(
        self, reply: ClaimTasksResponse, outcomes: Sequence[Claimed | RefusedError]
    ) -> None:
        """Answers each claim. The bot claims again any task that it has no room for."""
        specs = await self._whole_specs(
            {one.number for one in outcomes if isinstance(one, Claimed) and one.attempt}
        )
        add_result = reply.results.add
        positions: dict[tuple[int, str, int | None], int] = {}
        for one in outcomes:
            if isinstance(one, RefusedError):
                add_result(status=one.status())
            elif one.attempt and one.number in specs:
                if (key := (one.number, one.queue, one.time_limit_ms)) not in positions:
                    positions[key] = len(positions)
                    task = reply.tasks.add()
                    task.CopyFrom(specs[one.number].task)
                    task.queue = one.queue
                    if one.time_limit_ms:
                        task.time_limit.FromMilliseconds(one.time_limit_ms)
                    # It may have moved since it was submitted, or the cap may have been lowered.
                    rules = await self._rules.of_pool(task.pool)
                    rules.cap_grace(task, one.queue)
                    rules.cap_overtime(task, one.queue)
                result = add_result(attempt=one.attempt, task_index=positions[key])
                if one.gang:
                    result.addresses.extend(member.address for member in one.gang)
                    result.meeting_port = one.gang[0].meeting_port
            else:
                add_result()

    async def _whole_specs(self, wanted: set[int]) -> dict[int, Spec]:
        """The specs of as many of these tasks as one reply has room for."""
        specs = self._store.specs.cached(wanted, Detail.WHOLE)
        room_bytes = _CLAIM_REPLY_BYTES - sum(spec.size_bytes for spec in specs.values())
        if room_bytes < 0:
            specs, room_bytes = {}, _CLAIM_REPLY_BYTES
        numbers = sorted(wanted - specs.keys())
        for start in range(0, len(numbers), _SPECS_READ_AT_ONCE):
            some = numbers[start : start + _SPECS_READ_AT_ONCE]
            specs |= await self._store.specs.load(self._store.database, some, Detail.WHOLE)
            room_bytes -= sum(specs[number].size_bytes for number in some if number in specs)
            if room_bytes <= 0:
                break
        return specs
