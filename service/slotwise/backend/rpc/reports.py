"""The Pools service's reports on the present: bots, usage and why a task waits."""

from collections import Counter
from collections.abc import Sequence

from slotwise.backend.bots.status import bot_state
from slotwise.backend.model.records import Bot
from slotwise.backend.model.requirements import label_of
from slotwise.backend.rpc import out_of_service
from slotwise.backend.rpc.gpus import describe_gpus
from slotwise.backend.state.pool import PoolState
from slotwise.common.amounts import store_amount, store_amounts
from slotwise.common.scratch import CACHE_PROPERTY
from slotwise.common.units import from_count, to_count
from slotwise.scheduler.model.views import LimitView
from slotwise.server.tokens import Caller
from slotwise.v1 import pools_pb2

_MAX_DESCRIBED = 500

_CACHES = label_of(CACHE_PROPERTY)
"""A bot may have hundreds, and their hashed names would tell a reader nothing."""


def _used(bots: Sequence[Bot]) -> dict[str, float]:
    used: Counter[str] = Counter()
    for bot in bots:
        for lease in bot.running:
            for resource, amount in lease.assignment.allocation.hosts[lease.rank].records:
                used[resource] += to_count(resource, amount)
    return {resource: from_count(resource, count) for resource, count in used.items()}


def describe_bot(state: PoolState, bot: Bot) -> pools_pb2.Bot:
    message = bot.description.status_message or out_of_service.note_on(state, bot)
    if bot.session is None:
        message = "drained; it takes no work when it returns" if bot.draining else ""
    labels = sorted(pair for pair in bot.host.labels.items() if pair[0] != _CACHES)
    view = pools_pb2.Bot(
        name=bot.name,
        state=bot_state(bot),
        message=message,
        dimensions=[f"{key}={value}" for key, values in labels for value in values],
        capacity=bot.host.resources,
        gpus=describe_gpus(bot, state.core.farm),
        running=len(bot.running),
        version=bot.description.version,
        drained=bot.draining,
        devices={r: n for r, n in bot.host.resources.items() if n and state.core.farm.is_device(r)},
        windows=out_of_service.windows_of(bot),
        load=bot.load if bot.session else None,
    )
    store_amounts(view, "used", _used([bot]))
    view.last_seen_time.FromMilliseconds(bot.last_seen_ms)
    if bot.drain_deadline_ms is not None:
        view.drain_deadline_time.FromMilliseconds(bot.drain_deadline_ms)
    return view


def describe_drained(state: PoolState, bots: Sequence[Bot]) -> pools_pb2.BatchDrainBotsResponse:
    if len(bots) <= _MAX_DESCRIBED:
        return pools_pb2.BatchDrainBotsResponse(bots=[describe_bot(state, bot) for bot in bots])
    return pools_pb2.BatchDrainBotsResponse(
        bots=[
            pools_pb2.Bot(name=bot.name, state=bot_state(bot), running=len(bot.running))
            for bot in bots
        ]
    )


def list_bots(
    state: PoolState, request: pools_pb2.ListBotsRequest, count: int
) -> pools_pb2.ListBotsResponse:
    matching = [
        name
        for name, bot in state.bots.items()
        if request.name in ("", name) and (bot.session or not request.online_only)
    ]
    names = sorted(name for name in matching if name > request.page_token)
    return pools_pb2.ListBotsResponse(
        total_size=len(matching),
        bots=[describe_bot(state, state.bots[name]) for name in names[:count]],
        next_page_token=names[count - 1] if len(names) > count else "",
    )


def _may_see(caller: Caller, limit: LimitView) -> bool:
    """Hides the limits whose subjects would tell a confined caller who has work elsewhere."""
    if limit.per == "namespace":
        return caller.sees(limit.subject)
    return not caller.namespaces or limit.per != "user" or limit.subject == caller.name


def _open_queues(state: PoolState, caller: Caller) -> set[str]:
    """Returns the queues in which the caller's namespaces could have work."""
    farm = state.core.farm
    if not caller.namespaces:
        return set(farm.queues)
    spaces = farm.namespaces.keys() & caller.namespaces
    return {queue for queue in farm.queues if any(farm.admits(queue, one) for one in spaces)}


def _why_out_of_service(bot: Bot) -> str:
    state = bot_state(bot)
    if state in (pools_pb2.Bot.IDLE, pools_pb2.Bot.BUSY):
        return "silent"
    return pools_pb2.Bot.State.Name(state).lower()


def usage(state: PoolState, caller: Caller) -> pools_pb2.PoolUsage:
    online = [bot for bot in state.bots.values() if bot.session]
    capacity: Counter[str] = Counter()
    for bot in online:
        capacity.update(bot.host.resources)
    reply = pools_pb2.PoolUsage(capacity=capacity, bots_online=len(online))
    store_amounts(reply, "used", _used(online))
    for bot in state.bots.values():
        if bot.accepting and bot.session and not bot.in_window:
            reply.bots_in_service += 1
        else:
            reply.bots_out_of_service[_why_out_of_service(bot)] += 1
    reply.set_aside.extend(out_of_service.set_aside(state, caller))
    open_queues = _open_queues(state, caller)
    stopped_by = {"": ""}
    for queue in state.core.queues(state.now_ms):
        is_stopped = queue.name in state.configuration.stopped_queues
        stopped_by[queue.name] = queue.name if is_stopped else stopped_by[queue.parent]
        line = reply.queues.add(
            name=queue.name,
            parent=queue.parent,
            stopped=queue.stopped,
            stopped_by=stopped_by[queue.name],
            strategy=queue.strategy,
            order=queue.order,
        )
        store_amounts(line, "quota", queue.quota)
        if queue.name in open_queues:
            store_amounts(line, "used", queue.used)
            store_amounts(line, "borrowed", queue.borrowed)
            line.pending, line.running = queue.pending, queue.running
            line.oldest_wait.FromMilliseconds(queue.oldest_wait_ms)
    licences = state.core.shared()
    pending = state.core.pending_by_resource(caller.sees) if licences else {}
    for shared in licences:
        name = shared.resource
        reply.shared.add(name=name, count=shared.total, used=shared.used, pending=pending.get(name))
    for limit in state.core.limits():
        if _may_see(caller, limit) and (limit.per != "queue" or limit.subject in open_queues):
            row = reply.limits.add(
                name=limit.name,
                scope=limit.subject,
                resource=limit.resource,
            )
            store_amount(row, "max", limit.cap)
            store_amount(row, "used", limit.used)
    return reply


def is_visible(state: PoolState, reservation_id: str, caller: Caller) -> bool:
    reservation = state.reservations.get(reservation_id)
    return reservation is not None and caller.sees(reservation.job.shape.namespace)


def explain(state: PoolState, reservation_id: str, caller: Caller) -> pools_pb2.Explanation:
    """Explains a wait. The reply is empty unless the reservation is pending and visible."""
    visible = is_visible(state, reservation_id, caller)
    found = state.core.explain(reservation_id, state.now_ms) if visible else None
    if found is None:
        return pools_pb2.Explanation()
    jobs = [holder.job for holder in found.holders if caller.sees(holder.job.shape.namespace)]
    reply = pools_pb2.Explanation(
        reason=found.reason or "NEXT",
        message=found.message,
        queue=found.queue,
        place_in_queue=found.position,
        holders=dict.fromkeys(job.task or job.id for job in jobs),
        reserved_hosts=found.reserved_hosts,
    )
    for cause in found.ruled_out:
        reply.ruled_out.add(cause=cause.part, hosts=cause.hosts)
    if found.reserved_start_ms is not None:
        reply.reserved_start_time.FromMilliseconds(found.reserved_start_ms)
    return reply
