"""The pages about tasks: finding them, and one task with why it waits."""

import asyncio
import time
import zlib
from contextlib import suppress

from starlette.responses import RedirectResponse, Response

from slotwise.common.errors import InputError, quoted
from slotwise.common.ids import format_task_id, parse_task_id
from slotwise.common.suspension import SUSPENDED, element_counts
from slotwise.server.errors import RefusedError, invalid
from slotwise.server.turns import turn
from slotwise.v1 import tasks_pb2
from slotwise.v1.task_pb2 import Attempt, LiveUse, Task
from slotwise.web.output_pages import Written, find_writer, tail_start
from slotwise.web.visit import Visit, render
from slotwise.web.wording import is_array, task_path
from slotwise.web.workflow import read_workflow

MAX_COUNTED = 10_000
_PAGE_SIZE = 50
_GRID_SIZE = 500
_ARRAYS_OPENED, _ELEMENTS_SHOWN, _LARGEST_OPENED = 5, 5, 20_000
_MAX_ATTEMPTS_SHOWN = 20
_PAST_WAITS_SECONDS = 30
_STATES = Task.State.keys()[1:]
_STATES.insert(_STATES.index("RUNNING") + 1, SUSPENDED)


async def find(visit: Visit) -> Response:
    """Leads to the task with that id, or else to those with that text in their name."""
    text = visit.text("q")
    with suppress(InputError):
        task_id = format_task_id(parse_task_id(text.removeprefix("#")))
        if await visit.visible_tasks([task_id]):
            return RedirectResponse(task_path(task_id), 303)
    return RedirectResponse(visit.link("/tasks", name=text, pool=""), 303)


async def tasks(visit: Visit) -> Response:
    state, tag = visit.text("state").upper(), visit.text("tag")
    if state and state not in _STATES:
        raise invalid("state", f"{quoted(state)} is not a state of a task")
    wanted = tasks_pb2.TaskFilter(
        states=[] if state in ("", SUSPENDED) else [Task.State.Value(state)],
        suspended=state == SUSPENDED,
        or_any_element=True,
        tags=[tag] if tag else [],
        pool=visit.text("pool"),
        user=visit.text("user"),
        queue=visit.text("queue"),
        namespace=visit.text("namespace"),
        project=visit.text("project"),
        name_part=visit.text("name"),
        bot=visit.text("bot"),
        parent=visit.text("array"),
    )
    reply = await _list(visit, wanted, _PAGE_SIZE, visit.text("page"))
    total, is_exact = len(reply.tasks), True
    if reply.next_page_token or visit.text("page"):
        total, is_exact = await _count(visit, wanted, state)
    return visit.page(
        "tasks.html",
        reply=reply,
        states=_STATES,
        total=total,
        is_exact=is_exact,
        elements=await _first_elements(visit, reply, wanted) if state or wanted.bot else {},
    )


async def _list(
    visit: Visit, wanted: tasks_pb2.TaskFilter, size: int, page: str = ""
) -> tasks_pb2.ListTasksResponse:
    request = tasks_pb2.ListTasksRequest(filter=wanted, page_size=size, page_token=page)
    return await visit.call(visit.tasks.list_tasks, request)


async def _count(visit: Visit, wanted: tasks_pb2.TaskFilter, state: str) -> tuple[int, bool]:
    """How many match, and whether that is all of them. An array keeps its own counts."""
    narrowed = any(map(visit.text, ("tag", "user", "queue", "namespace", "project", "name", "bot")))
    if wanted.parent and not narrowed:
        for array in (await visit.visible_tasks([wanted.parent])).values():
            counts = element_counts(array) if state == SUSPENDED else dict(array.array_counts)
            return counts.get(state, 0) if state else sum(counts.values()), True
    async with turn(visit.caller.name):
        found = await visit.finder.find(wanted, visit.caller, 0, MAX_COUNTED + 1)
    return min(len(found), MAX_COUNTED), len(found) <= MAX_COUNTED


async def _first_elements(
    visit: Visit, reply: tasks_pb2.ListTasksResponse, wanted: tasks_pb2.TaskFilter
) -> dict[str, tasks_pb2.ListTasksResponse]:
    """For the first few arrays, the first elements that match. Finding them reads the array."""
    arrays = [one for one in reply.tasks if 0 < sum(one.array_counts.values()) <= _LARGEST_OPENED]
    elements = {}
    for array in arrays[:_ARRAYS_OPENED]:
        within = tasks_pb2.TaskFilter(parent=array.id)
        within.MergeFrom(wanted)
        elements[array.id] = await _list(visit, within, _ELEMENTS_SHOWN)
    return elements


async def task(visit: Visit) -> Response:
    found = await visit.task()
    visit.pool = found.pool
    number = visit.number("attempt", bits=32)
    shown = next((one for one in reversed(found.attempts) if number in (0, one.number)), None)
    grid = written = None
    if is_array(found):
        wanted = tasks_pb2.TaskFilter(parent=found.id)
        grid = await _list(visit, wanted, _GRID_SIZE, visit.text("page"))
    elif shown and visit.caller.owns(found.user):
        written = await find_writer(visit, shown)
    use, store_trouble = await asyncio.gather(_live_use(visit, found), _store_trouble(visit, found))
    return visit.page(
        "task.html",
        task=found,
        use=use,
        store_trouble=store_trouble,
        attempts=found.attempts[-_MAX_ATTEMPTS_SHOWN:],
        ended=found.state >= Task.SUCCEEDED,
        shown=shown,
        writer=written and written.writer,
        output_version=written and await _output_version(visit, written),
        waits_version=_waits_version(found),
        grid=grid,
        workflow=await read_workflow(visit, found),
    )


async def _output_version(visit: Visit, written: Written) -> str:
    """Changes when there may be more output. The sequence 0 may or may not have come yet."""
    attempt, last_sequence = written.attempt, await tail_start(visit, written, 1)
    is_unsure = attempt.state == Attempt.RUNNING and not last_sequence
    return f"{attempt.state}.{time.time() if is_unsure else last_sequence}"


def _waits_version(found: Task) -> int:
    """Changes when the story of the task's wait is worth a new search of the recording."""
    period = time.time() // _PAST_WAITS_SECONDS if found.pending_reason.reason else 0
    facts = (found.state, len(found.attempts), found.pending_reason.reason, period)
    return zlib.crc32(repr(facts).encode())


async def _live_use(visit: Visit, found: Task) -> LiveUse | None:
    if found.state == Task.RUNNING and found.attempts:
        # It may have ended since it was read.
        with suppress(RefusedError):
            request = tasks_pb2.MeasureTaskRequest(id=found.id)
            return await visit.call(visit.tasks.measure_task, request)
    return None


async def _store_trouble(visit: Visit, found: Task) -> str | None:
    """A task stays running until its output and files are stored."""
    objects = visit.blobs.objects
    return await objects.trouble() if objects and found.state == Task.RUNNING else None


async def why(visit: Visit) -> Response:
    """What keeps the task waiting at this moment."""
    request = tasks_pb2.ExplainTaskRequest(id=visit.task_id, present_only=True)
    return render("why.html", why=await visit.call(visit.tasks.explain_task, request))


async def waits(visit: Visit) -> Response:
    """What the task has waited for so far, and when it is likely to start."""
    request = tasks_pb2.ExplainTaskRequest(id=visit.task_id)
    explanation = await visit.call(visit.tasks.explain_task, request)
    return render("waits.html", why=explanation, is_over=bool(visit.text("over")))
