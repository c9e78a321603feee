"""Which part of a request rules out which hosts, in numbers and in words."""

from collections.abc import Iterator

import numpy as np

from slotwise.common.units import format_count, format_duration
from slotwise.farmfile.model import SLOTS, TASKS
from slotwise.scheduler.events import NEVER, Allocation
from slotwise.scheduler.model.trace import RuledOut
from slotwise.scheduler.placement.search import Search
from slotwise.scheduler.placement.select import Evaluator, constraint_masks, selection
from slotwise.scheduler.plugins.api import Hosts
from slotwise.scheduler.pool.hosts import Mask
from slotwise.scheduler.request.model import Part, PlacementOption

_EXAMPLES = 5
_CANNOT_KEEP_APART = "cannot keep users apart, so it takes only another user's tasks"


def ruled_out(search: Search, part: Part) -> list[RuledOut]:
    table = search.room.table
    left, causes = table.everywhere, []
    for cause, passed in (*_filters(search, part), *_amounts(search, part)):
        failed = (left & ~passed).nonzero()[0]
        if failed.size:
            examples = tuple(table.names[at] for at in failed[:_EXAMPLES])
            causes.append(RuledOut(cause, failed.size, examples))
        left = left & passed
    return causes


def _filters(search: Search, part: Part) -> Iterator[tuple[str, Mask]]:
    room = search.room
    yield from constraint_masks(part.filter, room.table)
    skipped = selection(part, room).erratic if search.idle else ()
    for clause in part.member.select:
        if clause not in skipped:
            yield f"select[{clause.text}]", Evaluator(room).truth(clause.expression)
    if not search.every_host:
        yield "not accepting work", room.table.accepting
        yield _CANNOT_KEEP_APART, room.table.taking(search.shape.user)
        # Mending a host that could never hold the part would not help, so its size is the cause.
        too_small = ~room.table.everywhere
        for term in part.on_host:
            too_small |= room.table.total(term.resource) < term.total(part.block)
        if room.table.with_windows:
            yield "a maintenance window", search.clear_of_windows() | too_small
        if search.shape.avoid or room.table.set_aside:
            unavoided = search.unavoided(part.need) | too_small
            yield "an earlier failure there", unavoided | ~room.table.named(search.shape.avoid)
            yield "being set aside", unavoided
    if room.account.exclusive:
        yield "exclusive, as other tasks are there", room.vacant()
    for name, passed in search.plugins.filters(search.shape, part.member, Hosts(room)):
        yield f"plugin {name}", passed


def _amounts(search: Search, part: Part) -> Iterator[tuple[str, Mask]]:
    room = search.room
    needs = {term.resource: term.total(part.largest_bucket) for term in part.on_host}
    for resource, amount in needs.items():
        yield f"free {resource} < {format_count(resource, amount)}", room.free(resource) >= amount
    for resource, amount in (needs | {TASKS: 1}).items():
        for limit, left in room.host_limits(resource):
            yield f"limit {limit}", left >= amount


def no_match(search: Search, part: Part) -> str:
    """Says why no host is eligible for a part."""
    hosts = len(search.room.table.names)
    if not hosts:
        return "the pool has no hosts"
    causes = ", ".join(f"{cause.part} ({cause.hosts})" for cause in ruled_out(search, part))
    return f"all {hosts} hosts are ruled out: {causes}" if hosts > 1 else f"ruled out: {causes}"


def maintenance(search: Search, allocation: Allocation) -> str:
    """Names the window that keeps a job from an allocation which it could otherwise have."""
    table, limit_ms = search.room.table, search.shape.time_limit_ms
    columns = [table.column[share.host] for share in allocation.hosts]
    window = table.calendar.first_clash(columns, table.now_ms, limit_ms)
    if window is None:
        return "the hosts that it needs have a maintenance window"
    host = next(s.host for s in allocation.hosts if window in table.by_name[s.host].windows)
    what = f"maintenance of {host}" + (f" ({window.reason})" if window.reason else "")

    def span(length_ms: int) -> str:
        return format_duration(length_ms / 1000)

    if window.start_ms <= table.now_ms:
        left = f"ends in {span(window.end_ms - table.now_ms)}"
        return f"{what} is under way, and {left if window.end_ms < NEVER else 'has no set end'}"
    limit = f"a time limit of {span(limit_ms)}" if limit_ms else "no time limit"
    length = f"lasts {span(window.end_ms - window.start_ms)}"
    return (
        f"with {limit} it could run into {what}, which begins in "
        f"{span(window.start_ms - table.now_ms)} and "
        f"{length if window.end_ms < NEVER else 'has no set end'}"
    )


def shortage(search: Search, option: PlacementOption) -> str:
    """Says what the hosts lack for an option that does not fit."""
    for number, part in enumerate(option.parts, 1):
        if len(option.parts) == 1:
            return _shortage(search, part)
        if not search.place_part(part):
            member = f"member {number}, with {part.slots} of the task's {option.slots} slots"
            return f"{member}: {_shortage(search, part)}"
    if (free_slots := search.room.free_slots()) < option.slots:
        return f"its members do not fit together: needs {option.slots} slots, {free_slots} are free"
    state = "even when the hosts are idle" if search.idle else "now"
    return f"each of its {len(option.parts)} members fits alone, but not all together {state}"


def _shortage(search: Search, part: Part) -> str:
    eligible = search.eligible(part)
    hosts = int(np.count_nonzero(eligible))
    if not hosts:
        return no_match(search, part)
    among = f"{hosts} matching hosts" if hosts > 1 else "the 1 matching host"
    state = "even when idle" if search.idle else "now"
    bucket = part.largest_bucket
    share = f" for {bucket} of its {part.slots} slots" if bucket < part.slots else ""
    for term in part.on_host:
        needs, most = term.total(bucket), search.room.free(term.resource)[eligible]
        # Slots that may go anywhere are counted over all the hosts, below.
        if most.max() < needs and not (term.resource == SLOTS and bucket == 1 < part.slots):
            wanted, free = (
                format_count(term.resource, max(0, n)) for n in (needs, int(most.max()))
            )
            return (
                f"{term.resource}: needs {wanted} on one host{share}, "
                f"and the most free on {among} is {free} {state}"
            )
    room_for = int(search.capacity(part, eligible).sum())
    room = f"there is room for {room_for} on {among}"
    if room_for >= part.slots:
        return f"slots: {room}, but not for {part.slots} as {part.member.text} {state}"
    return f"slots: needs {part.slots}, and {room} {state}"
