"""The decision trace: how one cycle dealt with one job."""

from dataclasses import dataclass, field

from slotwise.common.errors import printable
from slotwise.common.units import format_count
from slotwise.farmfile.model import SLOTS
from slotwise.scheduler.events import Allocation, Job
from slotwise.scheduler.model.decisions import Reason, Why


@dataclass(frozen=True, slots=True)
class RuledOut:
    """The hosts that one part of a request rejected. Each counts under the first part it fails."""

    part: str
    hosts: int
    examples: tuple[str, ...]
    """The names of the first few."""


@dataclass(frozen=True, slots=True)
class Check:
    """One limit, quota or shared resource, with its numbers as `to_count` counts them."""

    kind: str
    """`limit`, `quota` or `shared`."""
    name: str
    resource: str
    used: int
    cap: int
    needs: int
    own: int = 0
    """A queue's own quota. Its cap is lower while others borrow from it."""

    @property
    def reason(self) -> Reason:
        return Reason.SHARED_RESOURCE if self.kind == "shared" else Reason(self.kind.upper())

    @property
    def passed(self) -> bool:
        return self.used + self.needs <= self.cap

    def __str__(self) -> str:
        used, cap, needs = (
            format_count(self.resource, amount) for amount in (self.used, self.cap, self.needs)
        )
        unit = "" if self.resource in (SLOTS, self.name) else f" {self.resource}"
        text = f"{self.kind} {self.name}: {used} of {cap}{unit} in use, needs {needs}"
        if self.own > self.cap:
            lent, own = (format_count(self.resource, n) for n in (self.own - self.cap, self.own))
            text += f" (others have borrowed {lent} of its {own})"
        return text


@dataclass(frozen=True, slots=True)
class PlanTrace:
    buckets: tuple[int, ...]
    hosts: tuple[str, ...]
    """One for each bucket; empty if the plan did not fit."""


@dataclass(slots=True)
class MemberTrace:
    """How one member of a request fared in the search."""

    alternative: int
    """Counts from 1, as `member` does."""
    member: int
    slots: int
    text: str
    outcome: str = "not tried"
    """`placed`, `failed` or `not tried`. A placed member is undone if a later one fails."""
    ruled_out: list[RuledOut] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    plans: list[PlanTrace] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class VictimTrace:
    job: Job
    action: str
    outcome: str
    """`evicted`, or why not."""


@dataclass(slots=True)
class JobTrace:
    job: Job
    time_ms: int
    queue: str
    source: str = "search"
    """`search`, `cache` (its shape failed before and nothing has helped since), or `queue` (it
    was held back before any search). A cached answer still shows its members."""
    members: list[MemberTrace] = field(default_factory=list)
    victims: list[VictimTrace] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Bookings and searches that were cut short, in words."""
    allocation: Allocation | None = None
    """Where the job started, if it did."""
    why: Why | None = None
    """Why the job did not start, if it did not."""


def render(trace: JobTrace, when: str = "") -> str:
    """The trace as indented plain text. `when` words its time, which is otherwise in seconds."""
    job = trace.job
    when = when or f"{trace.time_ms / 1000:.15g}"
    lines = [f"task {job.task or job.id} at {when} in queue {trace.queue}"]
    lines.append(f"  answer from: {trace.source}")
    several = any(member.alternative > 1 for member in trace.members)
    for member in trace.members:
        lines += _member_lines(member, several)
    lines += [
        f"  {victim.action} victim {victim.job.task or victim.job.id}: {victim.outcome}"
        for victim in trace.victims
    ]
    lines += [f"  {note}" for note in trace.notes]
    if trace.allocation:
        hosts = ", ".join(f"{share.host}: {share.slots}" for share in trace.allocation.hosts)
        shared = "".join(f", {name} {amount}" for name, amount in trace.allocation.shared)
        lines.append(f"  started on {{{hosts}}}{shared}")
    elif trace.why:
        lines.append(f"  pending on {trace.why.reason}: {trace.why.message}")
    return "\n".join(map(printable, lines))


def _member_lines(member: MemberTrace, name_alternative: bool) -> list[str]:
    prefix = f"alternative {member.alternative}, " if name_alternative else ""
    title = f"{prefix}member {member.member}, {member.slots}*{{{member.text}}}"
    lines = [f"  {title}: {member.outcome}"]
    for cause in member.ruled_out:
        more = cause.hosts - len(cause.examples)
        names = ", ".join(cause.examples) + (f" and {more} more" if more else "")
        lines.append(f"    {names} ruled out by {cause.part}")
    lines += [f"    {check}: {'ok' if check.passed else 'stops it'}" for check in member.checks]
    lines += [
        f"    plan {list(plan.buckets)}: {', '.join(plan.hosts) or 'does not fit'}"
        for plan in member.plans
    ]
    return lines
