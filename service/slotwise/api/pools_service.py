"""The Pools service, passed on to each pool's leader with the caller's own token."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from slotwise.db.database import Database
from slotwise.server.rpc import READERS, Call, allow
from slotwise.server.tokens import Role
from slotwise.tasks.leader_calls import LeaderCaller, pool_of
from slotwise.tasks.rules import RulesCache, refuse_to_strand_tasks
from slotwise.v1 import pools_pb2

_Method = Callable[["PoolsService", Any, Call], Awaitable[Any]]


def _passed_on(name: str, *roles: Role) -> _Method:
    @allow(*roles)
    async def method(self: "PoolsService", request: Any, call: Call) -> Any:
        return await self._leader_caller.ask_leader(name, request, call)

    return method


class PoolsService:
    def __init__(self, database: Database, leader_caller: LeaderCaller, rules: RulesCache) -> None:
        self._database = database
        self._leader_caller = leader_caller
        self._rules = rules

    get_farm = _passed_on("GetFarm", *READERS)
    set_shared_count = _passed_on("SetSharedCount", Role.LICENCES)
    list_bots = _passed_on("ListBots", *READERS)
    drain_bot = _passed_on("DrainBot")
    undrain_bot = _passed_on("UndrainBot")
    batch_drain_bots = _passed_on("BatchDrainBots")
    batch_undrain_bots = _passed_on("BatchUndrainBots")
    remove_bots = _passed_on("RemoveBots")
    get_unmet_demand = _passed_on("GetUnmetDemand", Role.VIEWER)
    get_pool_usage = _passed_on("GetPoolUsage", *READERS, Role.LICENCES)
    list_work = _passed_on("ListWork", *READERS)
    stop_queue = _passed_on("StopQueue")
    resume_queue = _passed_on("ResumeQueue")
    list_pending_reasons = _passed_on("ListPendingReasons", *READERS)
    explain_wait = _passed_on("ExplainWait", *READERS)
    check_demand = _passed_on("CheckDemand", *READERS)

    @allow()
    async def apply_farm(
        self, request: pools_pb2.ApplyFarmRequest, call: Call
    ) -> pools_pb2.ApplyFarmResponse:
        await refuse_to_strand_tasks(self._database, pool_of(request), request.text)
        try:
            reply: pools_pb2.ApplyFarmResponse = await self._leader_caller.ask_leader(
                "ApplyFarm", request, call
            )
            return reply
        finally:
            self._rules.distrust()

    @allow()
    def export_recording(
        self, request: pools_pb2.ExportRecordingRequest, call: Call
    ) -> AsyncIterator[pools_pb2.RecordingChunk]:
        return self._leader_caller.export_recording(request, call)
