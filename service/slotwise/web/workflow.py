"""The graph of the tasks that a task depends on or that depend on it, laid out left to right."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from graphlib import TopologicalSorter
from statistics import fmean
from typing import NamedTuple

from slotwise.common.ids import parse_task_id, task_number
from slotwise.v1.task_pb2 import Task
from slotwise.web.store import NEIGHBOURS, Link
from slotwise.web.visit import Visit

MAX_TASKS = 60
_MAX_STEPS = 12
_MAX_LINKS_READ = 1000


class Place(NamedTuple):
    column: int
    row: int


class Workflow(NamedTuple):
    """Tasks are named by their numbers. An element stands as its array."""

    tasks: dict[int, Task]
    places: dict[int, Place]
    links: list[Link]
    is_cut: bool


async def read_workflow(visit: Visit, task: Task) -> Workflow | None:
    """The nearest tasks that the caller may see. None for a task that stands alone."""
    own = task_number(parse_task_id(task.id))
    tasks: dict[int, Task] = {}
    links: set[Link] = set()
    met, frontier = {own}, [own]
    for _ in range(_MAX_STEPS):
        links.update(await visit.database.fetch(NEIGHBOURS, numbers=frontier, most=_MAX_LINKS_READ))
        if not links:
            return None
        new = sorted({number for link in links for number in (link.before, link.after)} - met)
        met.update(new)
        wanted = [*([] if tasks else [own]), *new]
        room = MAX_TASKS - len(tasks)
        found = await visit.visible_tasks(map(str, wanted[:room]))
        tasks |= {int(number): one for number, one in found.items()}
        frontier = [number for number in new if number in tasks]
        if not frontier or len(wanted) > room:
            break
    shown = sorted(link for link in links if link.before in tasks and link.after in tasks)
    is_cut = bool(frontier) or len(wanted) > room
    return Workflow(tasks, lay_out(tasks, shown), shown, is_cut) if shown else None


def lay_out(numbers: Collection[int], links: Iterable[Link]) -> dict[int, Place]:
    """Puts each task to the right of all that it waits for, and in their order from the top."""
    earlier: dict[int, set[int]] = {number: set() for number in numbers}
    for link in links:
        earlier[link.after].add(link.before)
    column_of: dict[int, int] = {}
    columns: defaultdict[int, list[int]] = defaultdict(list)
    for number in TopologicalSorter(earlier).static_order():
        column_of[number] = max((column_of[other] + 1 for other in earlier[number]), default=0)
        columns[column_of[number]].append(number)
    places: dict[int, Place] = {}

    def height(number: int) -> tuple[float, int]:
        return fmean([places[other].row for other in earlier[number]] or [0]), number

    for column, members in sorted(columns.items()):
        for row, number in enumerate(sorted(members, key=height)):
            places[number] = Place(column, row)
    return places
