"""The Pools service."""

import asyncio
import functools
from collections.abc import AsyncIterator, Sequence

from google.protobuf.empty_pb2 import Empty

from slotwise.backend.bots import drains, removal
from slotwise.backend.leader import configuration
from slotwise.backend.leader.demand import DemandSurveyor
from slotwise.backend.leader.loop import CurrentLeader, Leader
from slotwise.backend.model import validation, wire
from slotwise.backend.rpc import reports, work
from slotwise.backend.rpc.future import StartEstimator
from slotwise.backend.rpc.out_of_service import window_of
from slotwise.backend.rpc.past import WaitReplayer
from slotwise.backend.rpc.reasons import ReasonLister, name_lost_bots, placed_reason
from slotwise.backend.rpc.replaying import MAX_SECONDS
from slotwise.backend.state.pool import PoolState
from slotwise.backend.store.archive import Archive
from slotwise.common.dimensions import BOT_KEY, parse_dimension
from slotwise.common.errors import quoted
from slotwise.common.ids import DEFAULT
from slotwise.common.units import MAX_AMOUNT
from slotwise.db.database import Database
from slotwise.farmfile.counts import changed_counts, text_with_counts
from slotwise.farmfile.load import load_farm
from slotwise.farmfile.model import Farm
from slotwise.recording import frames
from slotwise.scheduler.events import Shape
from slotwise.scheduler.plugins.load import check_plugins
from slotwise.server.checks import check_batch, check_duration
from slotwise.server.errors import denied, failed_precondition, invalid, not_found, reading
from slotwise.server.rpc import READERS, Call, allow
from slotwise.server.tokens import Caller, Role
from slotwise.v1 import pools_pb2

DEFAULT_PAGE_SIZE = 500
MAX_PAGE_SIZE = 2000
_EXPORT_MESSAGE_BYTES = 1024 * 1024
_TIMELINE_ASIDE_SECONDS = 5
"""The time allowed for the timeline of a waiting task, so as not to delay its present reason."""


class PoolsService:
    def __init__(self, current: CurrentLeader, database: Database) -> None:
        self._current = current
        self._pool = current.settings.pool
        self._archive = Archive(database, self._pool)
        self._replayer = WaitReplayer(self._archive)
        self._reasons = ReasonLister()
        self._surveyor = DemandSurveyor()
        self._estimator = StartEstimator()

    def _leader(self, pool: str) -> Leader:
        if (pool or DEFAULT) != self._pool:
            problem = f"this backend serves {self._pool}, not {quoted(pool or DEFAULT)}"
            raise not_found("pool", problem)
        return self._current.leader

    @allow(*READERS)
    async def get_farm(self, request: pools_pb2.GetFarmRequest, call: Call) -> pools_pb2.FarmFile:
        row, counts = await self._leader(request.pool).ask(
            lambda state: (
                state.configuration.row,
                changed_counts(state.core.farm, state.core.shared_counts),
            )
        )
        text = row.farm_text
        if counts:
            text = await asyncio.to_thread(_recounted, text, tuple(counts.items()))
        return pools_pb2.FarmFile(text=text, version=row.farm_version)

    @allow()
    async def apply_farm(
        self, request: pools_pb2.ApplyFarmRequest, call: Call
    ) -> pools_pb2.ApplyFarmResponse:
        leader = self._leader(request.pool)
        farm = await asyncio.to_thread(_read_farm, request.text)
        return await leader.change(
            lambda state: configuration.apply_farm(
                state, farm, request.text, validate_only=request.validate_only
            )
        )

    @allow(Role.LICENCES)
    async def set_shared_count(self, request: pools_pb2.SetSharedCountRequest, call: Call) -> Empty:
        if not 0 <= request.count <= MAX_AMOUNT:
            raise invalid("count", f"must be from 0 to {MAX_AMOUNT:,}")
        await self._leader(request.pool).change(
            lambda state: configuration.set_shared_count(state, request.resource, request.count)
        )
        return Empty()

    @allow(*READERS)
    async def list_bots(
        self, request: pools_pb2.ListBotsRequest, call: Call
    ) -> pools_pb2.ListBotsResponse:
        if request.page_size < 0:
            raise invalid("page_size", "can't be negative")
        count = min(request.page_size or DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE)
        return await self._leader(request.pool).ask(
            lambda state: reports.list_bots(state, request, count)
        )

    @allow()
    async def drain_bot(self, request: pools_pb2.DrainBotRequest, call: Call) -> pools_pb2.Bot:
        check_duration(request.deadline, "deadline")
        within_ms = wire.milliseconds(request.deadline) if request.HasField("deadline") else None
        return await self._leader(request.pool).change(
            lambda state: reports.describe_bot(
                state, drains.drain(state, drains.find(state, request.bot), within_ms)
            )
        )

    @allow()
    async def undrain_bot(self, request: pools_pb2.UndrainBotRequest, call: Call) -> pools_pb2.Bot:
        return await self._leader(request.pool).change(
            lambda state: reports.describe_bot(
                state, drains.undrain(state, drains.find(state, request.bot))
            )
        )

    @allow()
    async def batch_drain_bots(
        self, request: pools_pb2.BatchDrainBotsRequest, call: Call
    ) -> pools_pb2.BatchDrainBotsResponse:
        _check_bots(request.bots)
        check_duration(request.deadline, "deadline")
        return await self._leader(request.pool).change(lambda state: _drain_all(state, request))

    @allow()
    async def batch_undrain_bots(
        self, request: pools_pb2.BatchUndrainBotsRequest, call: Call
    ) -> pools_pb2.BatchDrainBotsResponse:
        _check_bots(request.bots)
        return await self._leader(request.pool).change(
            lambda state: reports.describe_drained(
                state, [drains.undrain(state, bot) for bot in drains.matching(state, request.bots)]
            )
        )

    @allow()
    async def remove_bots(
        self, request: pools_pb2.RemoveBotsRequest, call: Call
    ) -> pools_pb2.RemoveBotsResponse:
        check_batch("bots", request.bots)
        removed = await self._leader(request.pool).change(
            lambda state: removal.remove(state, request.bots)
        )
        return pools_pb2.RemoveBotsResponse(removed=removed)

    @allow(Role.VIEWER)
    async def get_unmet_demand(
        self, request: pools_pb2.GetUnmetDemandRequest, call: Call
    ) -> pools_pb2.UnmetDemand:
        if call.caller.namespaces:
            raise denied("unmet demand covers every namespace, and this token is confined to some")
        demand = await self._surveyor.unmet_demand(self._leader(request.pool))
        return pools_pb2.UnmetDemand(unmet=demand.unmet, unmatched=demand.unmatched)

    @allow(*READERS, Role.LICENCES)
    async def get_pool_usage(
        self, request: pools_pb2.GetPoolUsageRequest, call: Call
    ) -> pools_pb2.PoolUsage:
        return await self._leader(request.pool).ask(lambda state: reports.usage(state, call.caller))

    @allow(*READERS)
    async def list_work(
        self, request: pools_pb2.ListWorkRequest, call: Call
    ) -> pools_pb2.ListWorkResponse:
        start, count = work.page_of(request)
        return await self._leader(request.pool).ask(
            lambda state: work.list_work(state, request, call.caller, start, count)
        )

    @allow()
    async def stop_queue(self, request: pools_pb2.StopQueueRequest, call: Call) -> Empty:
        await self._leader(request.pool).change(
            lambda state: configuration.set_stopped(state, request.queue, stopped=True)
        )
        return Empty()

    @allow()
    async def resume_queue(self, request: pools_pb2.ResumeQueueRequest, call: Call) -> Empty:
        await self._leader(request.pool).change(
            lambda state: configuration.set_stopped(state, request.queue, stopped=False)
        )
        return Empty()

    @allow(*READERS)
    async def list_pending_reasons(
        self, request: pools_pb2.ListPendingReasonsRequest, call: Call
    ) -> pools_pb2.ListPendingReasonsResponse:
        check_batch("reservation_ids", request.reservation_ids)

        def reasons(state: PoolState) -> pools_pb2.ListPendingReasonsResponse:
            ids = (
                one
                for one in request.reservation_ids
                if reports.is_visible(state, one, call.caller)
            )
            found = self._reasons.of(state, ids, call.caller)
            return pools_pb2.ListPendingReasonsResponse(reasons=dict(found))

        return await self._leader(request.pool).ask(reasons)

    @allow(*READERS)
    async def explain_wait(
        self, request: pools_pb2.ExplainWaitRequest, call: Call
    ) -> pools_pb2.Explanation:
        leader = self._leader(request.pool)
        present = await leader.ask(
            lambda state: _explain_present(state, request.reservation_id, call.caller)
        )
        parts = []
        if request.task_id:
            parts.append(self._explain_past(request, call.caller, is_aside=bool(present.reason)))
        if request.task_id and present.place_in_queue:
            parts.append(self._estimator.estimate(leader, request.reservation_id))
        reply = pools_pb2.Explanation()
        for part in (*await asyncio.gather(*parts), present):
            reply.MergeFrom(part)
        return reply

    async def _explain_past(
        self, request: pools_pb2.ExplainWaitRequest, caller: Caller, *, is_aside: bool
    ) -> pools_pb2.Explanation:
        if not self._current.settings.recording:
            return pools_pb2.Explanation(notes=["recording is off, so the past is not known"])
        is_aside &= not request.HasField("trace_time")
        seconds = _TIMELINE_ASIDE_SECONDS if is_aside else MAX_SECONDS
        now_ms = self._current.leader.term.now_ms()
        return await self._replayer.explain(request, caller, now_ms, seconds)

    @allow(*READERS)
    async def check_demand(
        self, request: pools_pb2.CheckDemandRequest, call: Call
    ) -> pools_pb2.CheckDemandResponse:
        shape = _shape_to_check(request)
        if not call.caller.sees(shape.namespace):
            raise denied(f"this token can't use the namespace {quoted(shape.namespace)}")

        leader = self._leader(request.pool)
        parsed = leader.parser.submit(shape.request, call.caller.name)
        await parsed.done.wait()

        def check(state: PoolState) -> pools_pb2.CheckDemandResponse:
            assert parsed.result is not None
            state.configuration.shapes.check(shape, "demand")
            state.configuration.shapes.check_request(shape, parsed.result, "demand")
            reply = pools_pb2.CheckDemandResponse()
            if why := state.core.check(shape):
                reply.obstacle.reason, reply.obstacle.message = why
            return reply

        return await leader.ask(check)

    @allow()
    async def export_recording(
        self, request: pools_pb2.ExportRecordingRequest, call: Call
    ) -> AsyncIterator[pools_pb2.RecordingChunk]:
        check_duration(request.since, "since")
        now_ms = await self._leader(request.pool).ask(lambda state: state.now_ms)
        start_ms = now_ms - wire.milliseconds(request.since) if request.HasField("since") else 0
        position = await self._archive.segment_before(start_ms)
        if position is None:
            raise failed_precondition("nothing is recorded: the backend has SLOTWISE_RECORDING off")
        yield pools_pb2.RecordingChunk(data=frames.header(self._pool))
        async for page in self._archive.read(position):
            for start in range(0, len(page), _EXPORT_MESSAGE_BYTES):
                yield pools_pb2.RecordingChunk(data=page[start : start + _EXPORT_MESSAGE_BYTES])
        yield pools_pb2.RecordingChunk(data=frames.end_mark())


def _check_bots(names: Sequence[str]) -> None:
    if not names:
        raise invalid("bots", "name at least one")
    check_batch("bots", names)
    for name in names:
        validation.check_name("bots", name)


def _drain_all(
    state: PoolState, request: pools_pb2.BatchDrainBotsRequest
) -> pools_pb2.BatchDrainBotsResponse:
    bots = drains.matching(state, request.bots)
    within_ms = wire.milliseconds(request.deadline) if request.HasField("deadline") else None
    if not request.HasField("window"):
        return reports.describe_drained(
            state, [drains.drain(state, bot, within_ms) for bot in bots]
        )
    window = window_of(request.window, state.now_ms)
    drains.add_window(state, bots, window, within_ms)
    reply = reports.describe_drained(state, bots)
    reply.overrunning = drains.count_overrunning(bots, window)
    return reply


def _explain_present(
    state: PoolState, reservation_id: str, caller: Caller
) -> pools_pb2.Explanation:
    visible = reports.is_visible(state, reservation_id, caller)
    if visible and (why := placed_reason(state, reservation_id)):
        return pools_pb2.Explanation(reason=why.reason, message=why.message)
    explanation = reports.explain(state, reservation_id, caller)
    if explanation.reason:
        name_lost_bots(state, reservation_id, explanation, caller)
    return explanation


@functools.lru_cache(maxsize=1)
def _recounted(text: str, counts: tuple[tuple[str, int], ...]) -> str:
    """Returns the farm file with these counts. It is cached, since a big file takes seconds."""
    return text_with_counts(text, dict(counts))


def _read_farm(text: str) -> Farm:
    farm = load_farm(text, check_plugins)
    check_plugins(farm)
    return farm


def _shape_to_check(request: pools_pb2.CheckDemandRequest) -> Shape:
    validation.check_size("demand", request.ByteSize())
    constraints, host = [], ""
    with reading("dimensions"):
        for key, values in map(parse_dimension, request.dimensions):
            if key == BOT_KEY:
                host = values[0]
            else:
                constraints.append((key, tuple(values)))
    return wire.shape_of(request.demand, tuple(constraints), host)
