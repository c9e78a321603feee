"""Times the scheduler core alone, in CPU time: `python -m benchmarks.core [--json] [--quick]`."""

import argparse
import gc
import itertools
import json
import random
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import psutil

from slotwise.farmfile.load import load_farm
from slotwise.scheduler.core import Core
from slotwise.scheduler.events import Host, HostSet, Job, JobAdded, JobEnded, Shape

HOSTS = 10_000
FARM = """
resources: {lic: {shared: 100000}}
limits: {each_user: {per: user, max: {slots: 100000}}}
scheduler: {topology: [rack]}
"""
MIXED = [
    ("", 1),
    ("rusage[mem=2G]", 1),
    ("rusage[mem=6G:lic=1]", 1),
    ("select[mem>8000 && model==m1] rusage[mem=8000]", 1),
    ("span[hosts=1] rusage[mem=1G]", 4),
    ("span[hosts=1] order[-mem]", 8),
    ("rusage[gpu=1:mem=4G]", 2),
    ("select[type==any && !desktop] rusage[mem=512]", 2),
    ("span[ptile=8] same[model]", 32),
    ("1*{rusage[lic=1]} + 2*{rusage[mem=1024]}", 0),
]

_numbers = itertools.count()


class Row(NamedTuple):
    name: str
    value: float
    unit: str
    goal: str = ""


def microseconds(work: Callable[[], object], count: int = 1) -> float:
    """The collector is held off, as `timeit` does: its pauses follow the whole process's heap."""
    gc.disable()
    began = time.process_time()
    work()
    elapsed = time.process_time() - began
    gc.enable()
    return elapsed * 1e6 / count


def add(core: Core, shape: Shape) -> None:
    number = next(_numbers)
    core.apply(JobAdded(Job(f"job-{number:032}", shape, sequence=number)), 0)


def big_farm() -> Core:
    core = Core(load_farm(FARM))
    for n in range(HOSTS):
        resources = {"slots": 32, "mem": 128 * 1024, "gpu": 4 * (n % 10 == 0)}
        labels = {"rack": (f"r{n // 40}",), "model": (f"m{n // 1000 % 3}",)}
        core.apply(HostSet(Host(f"h{n:05}", resources, labels)), 0)
    return core


def mixed_shapes(count: int) -> list[Shape]:
    rng = random.Random(0)
    return [
        Shape(request, slots, slots, user=f"u{rng.randrange(100)}")
        for request, slots in rng.choices(MIXED, k=count)
    ]


def place_all(core: Core, shapes: list[Shape]) -> float:
    """Microseconds to add and start each."""

    def work() -> None:
        for shape in shapes:
            add(core, shape)
        assert len(core.cycle(0).starts) == len(shapes)

    return microseconds(work, len(shapes))


def bare_pick() -> float:
    """One filter on slots and memory, and a pick of the fullest host that passes."""
    rng = np.random.default_rng(0)
    slots, mem = rng.integers(0, 33, HOSTS), rng.integers(0, 128 * 1024, HOSTS)
    fullness = 1 - slots / 32

    def work() -> None:
        for _ in range(2000):
            np.where((slots >= 1) & (mem >= 2048), fullness, -1).argmax()

    return microseconds(work, 2000)


def placement_rows() -> Iterator[Row]:
    core = big_farm()
    place_all(core, mixed_shapes(1000))
    elements = [Shape("rusage[mem=2G]")] * 5000
    rounds = [
        (bare_pick(), place_all(core, mixed_shapes(2000)), place_all(core, elements))
        for _ in range(5)
    ]
    bare, mixed, element = map(statistics.median, zip(*rounds, strict=True))
    yield Row("bare NumPy filter and pick, 10,000 hosts", bare, "µs")
    yield Row("mixed shapes placed, 10,000 hosts", 1e6 / mixed, "a second", "3,000 or more")
    yield Row("one mixed placement over the bare pick", mixed / bare, "times", "10 or less")
    yield Row("one mixed placement over an array element", mixed / element, "times", "10 or more")


def cannot_fit(number: int) -> Shape:
    """In turn, one that lacks only room and so may reserve it, and one that no host can hold."""
    too_busy = f"select[hname==h00000] rusage[mem={number + 1}]"
    return Shape(f"rusage[mem={200_000 + number}]" if number % 2 else too_busy, 32, 32)


def blocked_rows() -> Iterator[Row]:
    core = big_farm()
    place_all(core, mixed_shapes(1000))

    def one_that_fits() -> float:
        return statistics.median(place_all(core, [Shape("rusage[mem=1G]")]) for _ in range(300))

    yield Row("one task on its own", one_that_fits(), "µs")
    add(core, cannot_fit(0))
    behind_one = one_that_fits()
    yield Row("one task behind a task with a reservation", behind_one, "µs")
    for number in range(10_000):
        add(core, cannot_fit(number))
    first_try = microseconds(lambda: core.cycle(0), 10_000)
    behind_all = one_that_fits() / behind_one
    yield Row("the same behind 10,000 shapes that can't fit", behind_all, "times", "2 or less")
    yield Row("first try of a shape that can't fit", first_try, "µs")


def one_bot(slots: int) -> Core:
    core = Core()
    core.apply(HostSet(Host("bot", {"slots": slots})), 0)
    return core


def plain_rows() -> Iterator[Row]:
    shape = Shape()
    for slots in (500, 16, 1):
        core, rounds = one_bot(slots), 10_000 // slots + 30

        def work(core: Core = core, slots: int = slots, rounds: int = rounds) -> None:
            for _ in range(rounds):
                for _ in range(slots):
                    add(core, shape)
                for start in core.cycle(0).starts:
                    core.apply(JobEnded(start.job.id), 0)

        each = microseconds(work, rounds * slots)
        yield Row(f"add, start and end a plain task, {slots:,} a session", each, "µs")


def cycle_after_one_end(pending: int) -> tuple[float, float, float]:
    """Microseconds for that cycle, MiB for the backlog, and microseconds to restore each job."""
    core, process = one_bot(64), psutil.Process()
    shapes = [Shape(user=f"u{n}") for n in range(100)]
    before = process.memory_info().rss
    for n in range(pending):
        add(core, shapes[n % 100])
    running = deque(core.cycle(0).starts)
    mebibytes = (process.memory_info().rss - before) / 2**20

    def work() -> None:
        core.apply(JobEnded(running.popleft().job.id), 0)
        running.extend(core.cycle(0).starts)

    cycle = statistics.median(microseconds(work) for _ in range(1000))
    snapshot = core.snapshot()
    shuffled = replace(snapshot, pending=tuple(random.sample(snapshot.pending, pending - 1064)))
    return cycle, mebibytes, microseconds(lambda: Core.restore(shuffled).cycle(0), pending)


def backlog_rows(many: int) -> Iterator[Row]:
    large, mebibytes, restore_large = cycle_after_one_end(many)
    small, _, restore_small = cycle_after_one_end(10_000)
    yield Row("session after one end, 10,000 pending", small, "µs")
    yield Row(f"the same with {many:,} pending", large / small, "times", "2 or less")
    yield Row(f"memory for {many:,} pending", mebibytes, "MiB", "under 1,024 with the backend's")
    yield Row("restore, for each of 10,000 pending", restore_small, "µs")
    yield Row(f"restore, for each of {many:,} pending", restore_large, "µs")


def print_rows(rows: Iterable[Row], *, as_json: bool) -> None:
    for row in rows:
        if as_json:
            print(json.dumps(row._asdict()), flush=True)
        else:
            goal = f"  (goal: {row.goal})" if row.goal else ""
            print(f"{row.name:<52}{row.value:>10,.2f} {row.unit}{goal}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one object a line")
    parser.add_argument("--quick", action="store_true", help="100,000 pending, not a million")
    options = parser.parse_args()
    many = 100_000 if options.quick else 1_000_000
    rows = itertools.chain(backlog_rows(many), plain_rows(), placement_rows(), blocked_rows())
    print_rows(rows, as_json=options.json)


if __name__ == "__main__":
    main()
