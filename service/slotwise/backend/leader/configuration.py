"""Operators' changes to a pool: its farm file, shared counts and stopped queues."""

from slotwise.backend.reservations import lines
from slotwise.backend.state.pool import PoolState
from slotwise.common.errors import did_you_mean, quoted
from slotwise.common.units import MEMORY_RESOURCES
from slotwise.farmfile.counts import changed_counts, farm_with_counts
from slotwise.farmfile.diff import diff_farms
from slotwise.farmfile.model import MAX_DEVICE_UNITS, Farm
from slotwise.scheduler.events import FarmApplied, QueueResumed, QueueStopped, SharedCountSet
from slotwise.server.errors import failed_precondition, not_found
from slotwise.v1 import pools_pb2


def apply_farm(
    state: PoolState, farm: Farm, text: str, *, validate_only: bool
) -> pools_pb2.ApplyFarmResponse:
    """Applies a farm file. Its counts replace those of `set_shared_count`, as the reply shows."""
    _refuse_to_strand_work(state, farm)
    _refuse_unfit_resources(state, farm)
    differences = diff_farms(farm_with_counts(state.core.farm, state.core.shared_counts), farm)
    if not validate_only and (differences or text != state.configuration.row.farm_text):
        for queue in sorted(state.configuration.stopped_queues - farm.queues.keys()):
            set_stopped(state, queue, stopped=False)
        counted = set(state.core.shared_counts)
        remap = _aliases(state.core.farm) != _aliases(farm)
        state.scheduler.tell(FarmApplied(farm), state.now_ms)
        lines.close_all(state)
        for resource in counted - state.core.shared_counts.keys():
            state.configuration.save_shared_count(resource, None)
        for resource in sorted(changed_counts(farm, state.core.shared_counts)):
            set_shared_count(state, resource, farm.resources[resource].shared or 0)
        state.configuration.set_farm(farm, text, state.core.known_resources(), remap=remap)
        state.configuration.mark_reconfigured(state.now_ms)
    return pools_pb2.ApplyFarmResponse(
        changes=differences, version=state.configuration.row.farm_version
    )


def _refuse_unfit_resources(state: PoolState, farm: Farm) -> None:
    """Refuses shared memory, and a device that is space or of which a bot has too many units.

    `Farm` does not check this, because files that were stored or recorded before must still open.
    """
    if name := next(filter(farm.is_shared, ("mem", "swp")), None):
        raise failed_precondition(
            f"resources.{name}.shared: {name} belongs to a host, so it can't be shared"
        )
    devices = set(filter(farm.is_device, ["gpu", *farm.resources]))
    if sizes := sorted(devices & MEMORY_RESOURCES):
        raise failed_precondition(
            f"resources.{sizes[0]}.device: {sizes[0]} is an amount of space, not a set of units"
        )
    for bot in state.bots.values():
        for name, units in bot.host.resources.items() if bot.session else ():
            if units > MAX_DEVICE_UNITS and name in devices:
                raise failed_precondition(
                    f"resources.{name}.device: the bot {quoted(bot.name)} has {units:,} of it, "
                    f"and a host may have at most {MAX_DEVICE_UNITS:,} units of a device"
                )


def _refuse_to_strand_work(state: PoolState, new: Farm) -> None:
    old = state.core.farm
    if _routes(old) == _routes(new):
        return
    shapes = {id(one.job.shape): one.job for one in state.reservations.values()}
    for job in shapes.values():
        namespace, local = job.shape.namespace, job.shape.queue
        queue = old.cluster_queue(namespace, local)
        if namespace not in new.namespaces:
            gone = f"namespace {quoted(namespace)}"
        elif queue not in new.queues:
            gone = f"queue {quoted(queue)}"
        elif new.cluster_queue(namespace, local) is None:
            gone = f"queue {quoted(local)} of the namespace {quoted(namespace)}"
        else:
            continue
        raise failed_precondition(
            f"the {gone} still has tasks, such as {job.task or job.id}; "
            "move or cancel them before removing it"
        )


def _routes(farm: Farm) -> object:
    return set(farm.queues), {name: space.queues for name, space in farm.namespaces.items()}


def _aliases(farm: Farm) -> object:
    return {name: space.queues for name, space in farm.namespaces.items() if space.queues}


def set_shared_count(state: PoolState, resource: str, count: int) -> None:
    farm = state.core.farm
    if not farm.is_shared(resource):
        hint = did_you_mean(resource, filter(farm.is_shared, farm.resources))
        raise not_found(
            "resource", f"the farm file has no shared resource {quoted(resource)}{hint}"
        )
    if state.core.shared_counts.get(resource) != count:
        state.scheduler.tell(SharedCountSet(resource, count), state.now_ms)
        state.configuration.save_shared_count(resource, count)
        state.configuration.mark_reconfigured(state.now_ms)


def set_stopped(state: PoolState, queue: str, *, stopped: bool) -> None:
    queues = state.core.farm.queues
    if queue not in queues:
        raise not_found("queue", f"there is no queue {quoted(queue)}{did_you_mean(queue, queues)}")
    if stopped != (queue in state.configuration.stopped_queues):
        state.configuration.set_stopped(queue, stopped=stopped)
        state.scheduler.tell(QueueStopped(queue) if stopped else QueueResumed(queue), state.now_ms)
