"""The pages about tasks, and what their owners can do on them."""

from base64 import b64encode
from contextlib import suppress

from starlette.responses import JSONResponse, Response

from slotwise.common.errors import quoted
from slotwise.common.ids import parse_task_id
from slotwise.common.suspension import SUSPENDED
from slotwise.server.errors import RefusedError, invalid
from slotwise.tasks.queries.output import Cursor
from slotwise.v1 import tasks_pb2
from slotwise.v1.task_pb2 import Attempt, LiveUse, OutputChunk, Task
from slotwise.web.visit import Visit, read_form, render
from slotwise.web.wording import task_path

_PAGE_SIZE = 50
_MAX_ATTEMPTS_SHOWN = 20
_OUTPUT_REPLY_BYTES = 2**20
_TAIL_BYTES = 2**18
_STATES = Task.State.keys()[1:]
_STATES.insert(_STATES.index("RUNNING") + 1, SUSPENDED)


async def tasks(visit: Visit) -> Response:
    state, tag = visit.text("state").upper(), visit.text("tag")
    if state and state not in _STATES:
        raise invalid("state", f"{quoted(state)} is not a state of a task")
    wanted = tasks_pb2.TaskFilter(
        states=[] if state in ("", SUSPENDED) else [Task.State.Value(state)],
        suspended=state == SUSPENDED,
        tags=[tag] if tag else [],
        pool=visit.text("pool"),
        user=visit.text("user"),
        queue=visit.text("queue"),
        namespace=visit.text("namespace"),
        name=visit.text("name"),
        parent=visit.text("array"),
    )
    request = tasks_pb2.ListTasksRequest(
        filter=wanted, page_size=_PAGE_SIZE, page_token=visit.text("page")
    )
    reply = await visit.call(visit.tasks.list_tasks, request)
    return await visit.page("tasks.html", reply=reply, states=_STATES)


def _id(visit: Visit) -> str:
    return str(visit.request.path_params["id"])


async def _get(visit: Visit) -> Task:
    return await visit.call(visit.tasks.get_task, tasks_pb2.GetTaskRequest(id=_id(visit)))


async def task(visit: Visit) -> Response:
    found = await _get(visit)
    latest = found.attempts[-1].number if found.attempts else 0
    return await visit.page(
        "task.html",
        task=found,
        use=await _live_use(visit, found),
        attempts=found.attempts[-_MAX_ATTEMPTS_SHOWN:],
        ended=found.state >= Task.SUCCEEDED,
        is_array=bool(found.array) and "[" not in found.id,
        shown_attempt=visit.number("attempt", bits=32) or latest,
    )


async def _live_use(visit: Visit, found: Task) -> LiveUse | None:
    if found.state == Task.RUNNING and found.attempts:
        # It may have ended since it was read.
        with suppress(RefusedError):
            request = tasks_pb2.MeasureTaskRequest(id=found.id)
            return await visit.call(visit.tasks.measure_task, request)
    return None


async def why(visit: Visit) -> Response:
    request = tasks_pb2.ExplainTaskRequest(id=_id(visit))
    return render("why.html", why=await visit.call(visit.tasks.explain_task, request))


async def output(visit: Visit) -> Response:
    """The next stretch of one attempt's output."""
    request = tasks_pb2.StreamOutputRequest(
        id=_id(visit), attempt=visit.number("attempt", bits=32), cursor=visit.text("cursor")
    )
    # Asked first: an attempt that had ended by now has all its output stored.
    attempts = (await _get(visit)).attempts
    attempt = next((one for one in reversed(attempts) if request.attempt in (0, one.number)), None)
    skipped = False
    if attempt and not request.cursor:
        tail = await _near_the_end(visit, attempt)
        request.cursor, skipped = str(tail), any(tail.sequences)
    chunks: list[OutputChunk] = []
    cursor, size_bytes = request.cursor, 0
    async for reply in visit.stream(visit.tasks.stream_output, request):
        chunks += reply.chunks
        cursor = reply.cursor
        size_bytes += reply.ByteSize()
        if size_bytes >= _OUTPUT_REPLY_BYTES:
            break
    return JSONResponse(
        {
            "chunks": list(map(_chunk_json, chunks)),
            "cursor": cursor,
            "more": size_bytes >= _OUTPUT_REPLY_BYTES,
            "skipped": skipped,
            "ended": bool(attempt and attempt.state != Attempt.RUNNING),
        }
    )


async def _near_the_end(visit: Visit, attempt: Attempt) -> Cursor:
    """A cursor near the end of the output, so that a page need not read all of a long log."""
    ranks = len(attempt.allocation.hosts) or 1
    key, size_bytes = parse_task_id(_id(visit)), _TAIL_BYTES // ranks + 1
    return Cursor(
        attempt.number, await visit.blobs.find_tail(key, attempt.number, ranks, size_bytes)
    )


def _chunk_json(chunk: OutputChunk) -> dict[str, object]:
    stream = OutputChunk.Stream.Name(chunk.stream).lower()
    return {"stream": stream, "rank": chunk.rank, "data": b64encode(chunk.data).decode()}


async def cancel(visit: Visit) -> Response:
    found = await visit.call(visit.tasks.cancel_task, tasks_pb2.CancelTaskRequest(id=_id(visit)))
    return JSONResponse({"message": " ".join(found.notes) or f"Cancelled task {found.id}."})


async def retry(visit: Visit) -> Response:
    form = await read_form(visit.request)
    request = tasks_pb2.RetryTaskRequest(id=_id(visit), with_dependants="dependants" in form)
    new, *dependants = (await visit.call(visit.tasks.retry_task, request)).tasks
    others = f", and {len(dependants)} that depend on it" if dependants else ""
    message = f"Submitted as task {new.id}{others}."
    return JSONResponse({"message": message, "location": task_path(new.id)})
