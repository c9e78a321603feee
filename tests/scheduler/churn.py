"""Random farms, and random things that happen to them. A seed gives the same run every time."""

import itertools
import random
from dataclasses import replace

from slotwise.farmfile.model import Farm
from slotwise.scheduler import events
from slotwise.scheduler.events import Job, Shape
from tests.scheduler.driver import make_host

QUEUES = ["a", "b", "c"]
HOSTS = ["h1", "h2", "h3", "h4", "h5"]
USERS = ["ann", "bo", "cy"]
REQUESTS = [
    *[""] * 8,
    "rusage[mem=10]",
    "rusage[mem=37] span[hosts=1]",
    "rusage[mem=25/job]",
    "rusage[lic=1]",
    "rusage[lic=1/host] span[ptile=2]",
    "rusage[gpu=1]",
    "rusage[gpu=2] span[hosts=1]",
    "rusage[gpu=0.3]",
    "rusage[gpu=0.46:mem=10]",
    "rusage[gpu=0.7/job]",
    "select[gpu<0.6] rusage[gpu=0.1]",
    "rusage[gpu=1||gpu=0.25]",
    "1*{rusage[gpu=0.5]} + 2*{rusage[mem=20]}",
    "1*{rusage[gpu=1]} + 1*{rusage[gpu=1:mem=30]}",
    "rusage[lic=2||mem=30]",
    "span[ptile=2]",
    "span[block=2]",
    "span[hosts=1] order[-mem]",
    "select[mem>40]",
    "select[mem<40]",
    "select[rack==r1 || lic>1]",
    "select[rack==r0]",
    "same[rack]",
    "cu[type=rack:maxcus=1]",
    "cu[type=rack:maxcus=2] span[ptile=3]",
    "1*{rusage[lic=1]} + 2*{rusage[mem=20]}",
    "1*{} + 4*{span[hosts=1]}",
    "1*{rusage[mem=30]} + 2*{same[rack] rusage[mem=15]} + 1*{rusage[mem=70]}",
    "{select[gpu>0] rusage[gpu=1]} || {rusage[mem=45]}",
]
LIMITS = [
    {"max": {"slots": 12}},
    {"per": "user", "max": {"slots": 5, "lic": 1}},
    {"per": "user", "max": {"tasks": 3}},
    {"per": "queue", "max": {"mem": 120, "gpu": 2}},
    {"per": "host", "max": {"slots": "75%"}},
    {"per": "user", "max": {"gpu": 1.5}},
    {"per": "host", "users": ["ann"], "max": {"tasks": 1}},
    {"hosts": ["h1", "h2"], "max": {"slots": 5}},
    {"hosts": ["h2", "h3"], "per": "user", "max": {"tasks": 2, "mem": 60}},
]


def random_queue(rng, parents, evicts):
    queue = {
        "parent": rng.choice(parents),
        "strategy": rng.choice(["backfill", "backfill", "best_effort", "strict"]),
        "order": rng.choice(["fifo", "fifo", "fifo", "fair", "adaptive"]),
        "weight": rng.choice([1, 1, 3]),
        "reclaim": evicts and rng.random() < 0.7,
        "preempt": evicts and rng.random() < 0.5,
        "min_runtime": rng.choice([0, 0, 7]),
    }
    for key in ("borrow", "lend"):
        if rng.random() < 0.2:
            queue[key] = {"slots": rng.randint(0, 4)}
    return queue


def random_farm(rng, evicts):
    queues = {name: random_queue(rng, ["root", "root", "team"], evicts) for name in QUEUES}
    if evicts or rng.random() < 0.4:
        for queue in queues.values():
            queue["quota"] = {"slots": rng.randint(0, 8)}
            if rng.random() < 0.15:
                queue["quota"]["lic"] = 2
            if rng.random() < 0.15:
                queue["quota"]["gpu"] = 1.5
    return Farm.model_validate(
        {
            "resources": {"lic": {"shared": rng.randint(1, 3)}},
            "limits": {f"l{n}": limit for n, limit in enumerate(LIMITS) if rng.random() < 0.15},
            "queues": {"root": {}, "team": {"parent": "root"}, **queues},
            "scheduler": {
                "placement": rng.choice(["pack", "pack", "spread"]),
                "topology": rng.choice([[], ["rack"]]),
                "fair_half_life": 60,
                "fair_weights": {"bo": 2},
            },
        }
    )


def random_host(rng, name):
    return make_host(
        name,
        slots=rng.choice([2, 4, 4, 8]),
        labels={"rack": rng.choice(["r0", "r1", "r2"])} if rng.random() < 0.9 else {},
        accepting=rng.random() < 0.9,
        mem=rng.choice([50, 100]),
        gpu=rng.choice([0, 2, 3]),
    )


def random_shape(rng, queues):
    request = rng.choice(REQUESTS)
    fewest, most = rng.choice([(0, 0), (0, 0), (1, 1), (2, 2), (4, 4), (6, 6), (2, 8)])
    return Shape(
        request,
        *((0, 0) if "*{" in request else (fewest, most)),
        avoid=rng.choice([(), (), ("h1",)]),
        queue=rng.choice(queues),
        user=rng.choice(USERS),
        time_limit_ms=rng.choice([0, 5_000, 20_000, 60_000]),
        exclusive=rng.random() < 0.12,
    )


class Churn:
    """Makes the events of each step from what the cycles before it decided."""

    def __init__(self, seed, *, evicts=None, reconfigures=True):
        rng = self.rng = random.Random(seed)
        self._evicts = rng.random() < 0.5 if evicts is None else evicts
        self._reconfigures = reconfigures
        self.farm = random_farm(rng, self._evicts)
        self.hosts = {name: random_host(rng, name) for name in HOSTS[: rng.randint(1, 5)]}
        queues = QUEUES[: rng.randint(2 if self._evicts else 1, 3)]
        self._shapes = [random_shape(rng, queues) for _ in range(rng.randint(3, 14))]
        self._numbers = itertools.count()
        self.now_ms = 0
        self.pending, self.running, self.exiting = {}, {}, set()
        self.lines, self._line_rng = {}, random.Random(seed)

    def opening(self):
        return [events.HostSet(host) for host in self.hosts.values()]

    def step(self):
        rng = self.rng
        self.now_ms += rng.choice([0, 1, 1000, 3000, 9000])
        kinds = [self.submit] * 6 + [self._finish] * 6 + [self.exit] * 4 + [self._meddle]
        if self._reconfigures:
            kinds += [self._change_host, self._operate, self._maintain]
        return [event for _ in range(rng.randint(0, 4)) for event in rng.choice(kinds)()]

    def note(self, result):
        for start in result.starts:
            del self.pending[start.job.id]
            self.running[start.job.id] = start
        self.exiting.update(evict.victim.id for evict in result.evictions)

    def line_up(self, core):
        """Lines up the followers that the core names for some running jobs, as a backend would."""
        free = [name for name in sorted(self.running) if name not in self.lines]
        for name in self._line_rng.sample(free, min(len(free), 2)):
            if jobs := core.followers(name, 2, self.now_ms):
                assert all(job.shape == self.running[name].job.shape for job in jobs)
                self.lines[name] = [job.id for job in jobs]
                yield events.JobsLinedUp(tuple(self.lines[name]))

    def _queued(self, job):
        for line in self.lines.values():
            line[:] = [name for name in line if name != job.id or job == self.pending[name]]
        self.pending[job.id] = job
        return events.JobAdded(job)

    def submit(self):
        rng = self.rng
        like = Job("", rng.choice(self._shapes), "", rng.choice([100, 100, 50, 10]), self.now_ms)
        if rng.random() < 0.15:
            like = replace(like, array=f"array{next(self._numbers)}", throttle=2)
        if rng.random() < 0.1:
            like = replace(like, backoffs=self.now_ms // 1000 % 2, not_before_ms=self.now_ms + 5000)
        numbers = itertools.islice(self._numbers, rng.choice([1, 1, 1, 3, 6]))
        return [self._queued(replace(like, id=f"j{n}", sequence=n)) for n in numbers]

    def _finish(self):
        names = self.rng.sample(sorted(self.running), min(len(self.running), 2))
        return [event for name in names for event in self._pass_on(name)]

    def _pass_on(self, name):
        line, start = self.lines.pop(name, []), self.running[name]
        line = [each for each in line if each in self.pending]
        if not line or self._line_rng.random() < 0.3:
            return [self._ended(name), *map(events.JobReturned, line)]
        heir, *self.lines[line[0]] = line
        self.running[heir] = replace(start, job=self.pending.pop(heir))
        return [replace(self._ended(name), heir=heir)]

    def _ended(self, name):
        self.running.pop(name, None) or self.pending.pop(name)
        self.exiting.discard(name)
        return events.JobEnded(name)

    def exit(self):
        if not self.exiting:
            return []
        job = self.running[self.rng.choice(sorted(self.exiting))].job
        again = replace(job, id=job.id + "+", queued_at_ms=self.now_ms)
        return [self._ended(job.id), self._queued(again)]

    def _meddle(self):
        rng = self.rng
        gangs = [start for start in self.running.values() if len(start.allocation.hosts) > 1]
        if gangs and rng.random() < 0.4:
            start = rng.choice(gangs)
            *stay, leaves = start.allocation.hosts
            left = replace(start.allocation, hosts=tuple(stay))
            self.running[start.job.id] = replace(start, allocation=left)
            return [events.MemberEnded(start.job.id, leaves.host)]
        if self.running and rng.random() < 0.2:
            job_id, limit_ms = rng.choice(sorted(self.running)), rng.choice((0, 5000, 600_000))
            start = self.running[job_id]
            self.running[job_id] = replace(start, job=start.job.with_time_limit(limit_ms))
            return [events.JobRetimed(job_id, limit_ms)]
        if not self.pending:
            return []
        job = self.pending[rng.choice(sorted(self.pending))]
        changed = [job, replace(job, priority=1), replace(job, shape=rng.choice(self._shapes))]
        return [self._ended(job.id) if rng.random() < 0.5 else self._queued(rng.choice(changed))]

    def _change_host(self):
        name, luck = self.rng.choice(HOSTS), self.rng.random()
        if name in self.hosts and luck < 0.2:
            del self.hosts[name]
            return [events.HostRemoved(name)]
        if name in self.hosts and luck < 0.8:
            self.hosts[name] = replace(self.hosts[name], accepting=luck < 0.55)
        else:
            self.hosts[name] = random_host(self.rng, name)
        return [events.HostSet(self.hosts[name])]

    def _maintain(self):
        rng = self.rng
        start_ms = self.now_ms + rng.choice([0, 4_000, 15_000, 50_000])
        end_ms = rng.choice([start_ms + 3_000, start_ms + 12_000, start_ms + 30_000, events.NEVER])
        change = rng.choice(
            [
                {"windows": (events.Window(start_ms, end_ms, "fans"),)},
                {"windows": (events.Window(start_ms, end_ms), events.Window(start_ms + 90_000))},
                {"windows": (), "set_aside": False, "set_aside_for": ()},
                {"set_aside": rng.random() < 0.3, "set_aside_for": (rng.choice(USERS),)},
            ]
        )
        names = rng.sample(sorted(self.hosts), min(len(self.hosts), rng.randint(1, 3)))
        self.hosts |= {name: replace(self.hosts[name], **change) for name in names}
        return [events.HostSet(self.hosts[name]) for name in names]

    def _operate(self):
        rng, luck = self.rng, self.rng.random()
        if luck < 0.15:
            self.farm = random_farm(rng, self._evicts)
            return [events.FarmApplied(self.farm)]
        if luck < 0.45:
            return [events.SharedCountSet("lic", rng.randint(0, 3))]
        if luck < 0.55:
            return [events.QueueStopped(rng.choice(["a", "team"]))]
        return [events.QueueResumed("a"), events.QueueResumed("team")]
