"""What a request comes to on a given farm: its slots, its totals, and the lines `submit` shows."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from slotwise.common.errors import InputError, did_you_mean, quoted
from slotwise.common.units import GPU, MEMORY_RESOURCES, format_count, to_count
from slotwise.farmfile.model import Farm
from slotwise.request.model import MAX_SLOTS, Compound, Member, Request, Usage

Range = tuple[int, int]


@dataclass(frozen=True, slots=True)
class Resolved:
    min_slots: int
    max_slots: int
    resources: frozenset[str]
    """Every name in its `rusage`; see `check_resources`."""
    totals: tuple[str, ...]
    notes: tuple[str, ...]
    """What was accepted but is not acted on."""

    @property
    def lines(self) -> tuple[str, ...]:
        return self.totals + self.notes


def resolve(request: Request, min_slots: int, max_slots: int, farm: Farm) -> Resolved:
    """`min_slots` and `max_slots` are what the user asked for, or 0. Raises `InputError`."""
    compounds, ranges = request.alternatives, slot_ranges(request, min_slots, max_slots, farm)
    totals = []
    for number, (compound, slots) in enumerate(zip(compounds, ranges, strict=True), 1):
        prefix = f"alternative {number}: " if len(compounds) > 1 else ""
        totals += [prefix + line for line in _compound_lines(compound, slots, farm)]
    fewest, most = min(low for low, _ in ranges), max(high for _, high in ranges)
    return Resolved(fewest, most, request.resources, tuple(totals), request.notes)


def slot_ranges(request: Request, min_slots: int, max_slots: int, farm: Farm) -> list[Range]:
    """The slots of each alternative. It refuses all that `resolve` does, and is much cheaper."""
    asked = _asked(min_slots, max_slots)
    compounds = request.alternatives
    counted = [bool(compound.members[-1].slots) for compound in compounds]
    if not asked and any(one.counted_slots for one in compounds) and not all(counted):
        raise InputError("part of the request has no slot count; add one (N*{...}) or give -n")
    ranges = [_slot_range(compound, asked) for compound in compounds]
    for compound, slots in zip(compounds, ranges, strict=True):
        check_gpu_shares(compound, slots, farm)
        for member, share in _shares(compound, slots):
            if member.span and member.span.kind == "block":
                _whole_blocks(share, member.span.count)
            if member.cu and not member.cu.label and not farm.scheduler.topology:
                raise InputError(
                    "cu[...] names no type, and the farm file sets no topology; "
                    "name a host label, as in cu[type=rack]"
                )
    return ranges


def check_gpu_shares(compound: Compound, slots: Range, farm: Farm) -> None:
    """Refuses a share of a GPU unless it is all that the task would have of them on its host."""
    takers = [
        (usages, share)
        for member, share in _shares(compound, slots)
        if (usages := [u for each in member.rusage for u in each if u.resource == GPU and u.amount])
    ]
    for usages, (_, most_slots) in takers:
        for usage in (usage for usage in usages if usage.amount < 1):
            if not farm.is_device(GPU):
                raise InputError("the farm file says that gpu is no device, so it has no shares")
            if len(takers) > 1:
                raise InputError("with a share of a GPU, only one member may ask for GPUs")
            if most_slots > 1 and (usage.scope or farm.scope_of(GPU)) == "slot":
                raise InputError(
                    "a share of a GPU can't be for each slot; "
                    f"write rusage[gpu={usage.amount}/host]"
                )


def check_resources(names: Iterable[str], known: Collection[str]) -> None:
    """Refuses a name that neither the farm file nor any host has declared."""
    for name in sorted(names):
        if name not in known:
            hint = did_you_mean(name, known, cutoff=0.4)
            raise InputError(
                f"no host and no farm file declares the resource {quoted(name)}"
                + (hint or f"; those declared are: {', '.join(sorted(known)[:20]) or 'none'}")
            )


def _asked(min_slots: int, max_slots: int) -> Range | None:
    if not (0 <= min_slots <= MAX_SLOTS and 0 <= max_slots <= MAX_SLOTS):
        raise InputError(f"a task takes from 1 to {MAX_SLOTS:,} slots")
    if 0 < max_slots < min_slots:
        raise InputError(f"the slot range {min_slots},{max_slots} ends below its start")
    return (min_slots or 1, max_slots or min_slots) if min_slots or max_slots else None


def _slot_range(compound: Compound, asked: Range | None) -> Range:
    fewest, most = compound.slot_range(*(asked or (0, 0)))
    if asked and not asked[0] <= fewest <= asked[1]:
        bound = "" if compound.members[-1].slots else "at least "
        raise InputError(
            f"the compound request counts {bound}{fewest} slots, but the task asks for "
            f"{_between(asked)}; make them agree"
        )
    return fewest, most


def _shares(compound: Compound, slots: Range) -> list[tuple[Member, Range]]:
    left = (slots[0] - compound.counted_slots, slots[1] - compound.counted_slots)
    return [(one, (one.slots, one.slots) if one.slots else left) for one in compound.members]


def _compound_lines(compound: Compound, slots: Range, farm: Farm) -> list[str]:
    lines = []
    for number, (member, share) in enumerate(_shares(compound, slots), 1):
        prefix = f"member {number}: " if len(compound.members) > 1 else ""
        lines += [prefix + line for line in _member_lines(member, share, farm)]
    return lines


def _member_lines(member: Member, slots: Range, farm: Farm) -> list[str]:
    if member.span and member.span.kind == "block":
        slots = _whole_blocks(slots, member.span.count)
    hosts = _hosts(member, slots)
    lines = [f"{_between(slots)} slot{'s' if slots[1] > 1 else ''}{_layout(member, farm)}"]
    for number, usages in enumerate(member.rusage):
        if usages:
            amounts = "; ".join(_usage_text(usage, slots, hosts, farm) for usage in usages)
            lines.append(f"or else {amounts}" if number else amounts)
    return lines


def _whole_blocks(slots: Range, block: int) -> Range:
    fewest, most = -(-slots[0] // block) * block, slots[1] // block * block
    if fewest > most:
        cause = f"span[block={block}] needs a multiple of {block} slots, not {_between(slots)}"
        raise InputError(cause)
    return fewest, most


def _hosts(member: Member, slots: Range) -> Range | None:
    """How many hosts it takes, if that is known before it is placed."""
    span = member.span
    if slots[1] == 1 or (span and span.kind == "hosts"):
        return 1, 1
    if span and span.kind == "ptile":
        return -(-slots[0] // span.count), -(-slots[1] // span.count)
    return None


def _layout(member: Member, farm: Farm) -> str:
    parts = []
    if span := member.span:
        layouts = {"hosts": "on one host", "ptile": "{} on each host", "block": "in blocks of {}"}
        parts.append(layouts[span.kind].format(span.count))
    if member.same:
        parts.append(f"on hosts of the same {' and '.join(member.same)}")
    if cu := member.cu:
        most = f" (at most {cu.max_units})" if cu.max_units else ""
        parts.append(f"in the fewest of {cu.label or farm.scheduler.topology[-1]}{most}")
    return "".join(f", {part}" for part in parts)


def _usage_text(usage: Usage, slots: Range, hosts: Range | None, farm: Farm) -> str:
    def show(count: int) -> str:
        return format_count(usage.resource, count)

    count = to_count(usage.resource, usage.amount)
    scope = usage.scope or farm.scope_of(usage.resource)
    text = f"{usage.resource} {show(count)} per {'task' if scope == 'job' else scope}"
    if times := {"slot": slots, "host": hosts, "job": None}[scope]:
        total = (count * times[0], count * times[1])
        text += f", {_between(total, show)} in all"
        if usage.resource in MEMORY_RESOURCES and total[1] >= 1024:
            text += f" ({_between(total)} MiB)"
    return text + (", shared" if farm.is_shared(usage.resource) else "")


def _between(bounds: Range, show: Callable[[int], str] = str) -> str:
    return show(bounds[0]) if bounds[0] == bounds[1] else f"{show(bounds[0])} to {show(bounds[1])}"
