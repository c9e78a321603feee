"""A core with a clock and short ways to talk to it. Times here are seconds."""

import itertools
from dataclasses import fields

from slotwise.farmfile.load import load_farm
from slotwise.scheduler import events
from slotwise.scheduler.core import Core
from slotwise.scheduler.events import Host, Job, Shape

_SHAPE_FIELDS = {field.name for field in fields(Shape)}


def make_host(name, slots=4, labels=None, accepting=True, windows=(), **resources):
    values = {k: (v,) if isinstance(v, str) else v for k, v in (labels or {}).items()}
    return Host(name, {"slots": slots, **resources}, values, accepting, windows)


class Driver:
    def __init__(self, farm="", hosts=None, **options):
        """`hosts` maps a name to its slots, or to the keywords of `make_host`."""
        self.core = Core(load_farm(farm), **options)
        self.now_ms = 0
        self._sequence = itertools.count()
        for name, host in (hosts or {}).items():
            self.host(name, **(host if isinstance(host, dict) else {"slots": host}))

    def apply(self, event):
        self.core.apply(event, self.now_ms)

    def at(self, seconds):
        self.now_ms = round(seconds * 1000)
        return self

    def configure(self, farm):
        self.apply(events.FarmApplied(load_farm(farm)))

    def host(self, name, **keywords):
        self.apply(events.HostSet(make_host(name, **keywords)))

    def add(self, name, request="", slots=0, limit=0, **more):
        fewest, most = slots if isinstance(slots, tuple) else (slots, 0)
        of_shape = {key: more.pop(key) for key in _SHAPE_FIELDS & more.keys()}
        shape = Shape(request, fewest, most, time_limit_ms=limit * 1000, **of_shape)
        more = {"queued_at_ms": self.now_ms, "sequence": next(self._sequence)} | more
        job = Job(name, shape, name, **more)
        self.apply(events.JobAdded(job))
        return job

    def add_many(self, prefix, count, *arguments, **keywords):
        for number in range(1, count + 1):
            self.add(f"{prefix}{number}", *arguments, **keywords)

    def end(self, *names):
        for name in names:
            self.apply(events.JobEnded(name))

    def cycle(self, **options):
        return self.core.cycle(self.now_ms, **options)

    def starts(self):
        """Runs a cycle: the slots on each host, by the job that started."""
        return {
            start.job.id: {share.host: share.slots for share in start.allocation.hosts}
            for start in self.cycle().starts
        }

    def started(self):
        return list(self.starts())

    def evicted(self):
        return [evict.victim.id for evict in self.cycle().evictions]

    def place(self, request="", slots=0, **more):
        """Where one more job goes, or None."""
        name = f"job{next(self._sequence)}"
        self.add(name, request, slots, **more)
        return self.starts().get(name)

    def reason(self, name):
        return self.core.reason_of(name).reason

    def message(self, name):
        return self.core.reason_of(name).message

    def explain(self, name):
        return self.core.explain(name, self.now_ms)

    def source(self, name):
        """Runs a cycle: whether the job was searched for, or left parked."""
        return self.cycle(trace=[name]).traces[0].source

    def in_use(self):
        """Every amount that the views show as used."""
        core = self.core
        return (
            {(view.host.name, *each) for view in core.hosts() for each in view.used.items()}
            | {(view.name, *each) for view in core.queues(0) for each in view.used.items()}
            | {(view.name, view.subject, view.used) for view in core.limits() if view.used}
            | {(view.resource, view.used) for view in core.shared() if view.used}
        )
