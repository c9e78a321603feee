"""Looking tasks up on a caller's behalf."""

import re
from collections.abc import Iterable, Sequence

from slotwise.common.batching import Batcher
from slotwise.common.errors import InputError
from slotwise.common.ids import format_task_id, parse_task_id, task_number
from slotwise.server.errors import denied, invalid, not_found, reading
from slotwise.server.tokens import Caller
from slotwise.server.turns import turn
from slotwise.tasks.checks import check_tags, check_text
from slotwise.tasks.queries.elements import list_elements
from slotwise.tasks.queries.views import VIEWS_READ_AT_ONCE, View, in_detail, read_views
from slotwise.tasks.store.listing import is_in_states, list_tasks, wanted_states
from slotwise.tasks.store.specs import Detail
from slotwise.tasks.store.tasks import TaskStore
from slotwise.v1.task_pb2 import Task
from slotwise.v1.tasks_pb2 import ListTasksRequest, ListTasksResponse, TaskFilter

FEW_KEYS = 20
"""Reading more tasks than this is heavy work."""

_NEWEST = 2**37
# Keeps a reply within the 4 MiB that gRPC clients accept by default, as far as one task allows.
_REPLY_BYTES = 3 * 2**20


def key_of(task_id: str, field: str = "id") -> int:
    try:
        return parse_task_id(task_id)
    except InputError as error:
        # Whatever was meant, there is no such task.
        raise (not_found if task_id and "\0" not in task_id else invalid)(
            field, str(error)
        ) from None


def page_position(token: str) -> int:
    if token and not (re.fullmatch(r"[0-9]{1,12}", token) and int(token) <= _NEWEST):
        raise invalid("page_token", "it is not one that this call gave out")
    return int(token or 0)


def page_size(asked: int) -> int:
    if asked < 0:
        raise invalid("page_size", "it must not be negative")
    return min(asked or 100, 1000)


def hide_details(task: Task, caller: Caller) -> Task:
    """Hides from all but its owner and admins what would tell of the task's files.

    The hash of a short file gives its content away, and notices name paths and programs.
    """
    if not caller.owns(task.user):
        task.ClearField("submit_dir_stamp")
        for attempt in task.attempts:
            attempt.ClearField("notices")
            attempt.ClearField("scratch_dir")
            for file in attempt.collected:
                file.sha256 = ""
    return task


def shown(view: View, caller: Caller) -> Task:
    """The task with all that this caller may see of it."""
    return hide_details(view.to_task(private=caller.owns(view.spec.task.user)), caller)


def as_many_as_fit(views: Iterable[View], caller: Caller) -> list[Task]:
    """The first of the views, as their public tasks, that fill one reply."""
    tasks: list[Task] = []
    size_bytes = 0
    for view in views:
        task = hide_details(view.to_task(), caller)
        size_bytes += task.ByteSize()
        if tasks and size_bytes > _REPLY_BYTES:
            break
        tasks.append(task)
    return tasks


class TaskFinder:
    def __init__(self, store: TaskStore) -> None:
        self._store = store
        self._reads: Batcher[Sequence[int], dict[int, View]] = Batcher(
            self._read, VIEWS_READ_AT_ONCE
        )

    async def _read(self, group: list[Sequence[int]]) -> list[dict[int, View]]:
        views = await read_views(self._store, {key for keys in group for key in keys})
        return [views] * len(group)

    async def _views(self, keys: Sequence[int]) -> dict[int, View]:
        """Reads views. Small reads share a query, and never wait for a large one."""
        if len(keys) > FEW_KEYS:
            return await read_views(self._store, keys)
        return await self._reads.submit(keys, len(keys))

    async def existing(self, keys: Sequence[int]) -> list[View]:
        views = await self._views(keys)
        return [views[key] for key in keys if key in views]

    async def visible(self, keys: Sequence[int], caller: Caller, field: str = "id") -> list[View]:
        """A view of each key. A task outside the caller's namespaces is refused as not found."""
        views = await self._views(keys)
        for key in keys:
            if key not in views or not caller.sees(views[key].spec.task.namespace):
                raise not_found(field, f"there is no task {format_task_id(key)}")
        return [views[key] for key in keys]

    async def one(self, task_id: str, caller: Caller, field: str = "id") -> View:
        """One visible task, with its outline. The methods for many tasks give only summaries."""
        (view,) = await self.visible([key_of(task_id, field)], caller, field)
        return await self.in_detail(view, Detail.OUTLINE, caller)

    async def whole(self, task_id: str, caller: Caller) -> View:
        (view,) = await self.visible([key_of(task_id)], caller)
        return await self.in_detail(view, Detail.WHOLE, caller)

    async def in_detail(self, view: View, detail: Detail, caller: Caller) -> View:
        if view.spec.detail >= detail:
            return view
        async with turn(caller.name):
            return await in_detail(self._store, view, detail)

    async def page(
        self, request: ListTasksRequest, caller: Caller
    ) -> tuple[list[View], ListTasksResponse]:
        """One page of a listing, and the view of each task on it."""
        size, position = page_size(request.page_size), page_position(request.page_token)
        found = await self.find(request.filter, caller, position, size + 1)
        keys = [key for _, key in found[:size]]
        views, tasks, left_out = await self._first_that_fit(keys, request.filter, caller)
        rest = found[size if left_out is None else keys.index(left_out) :]
        return views, ListTasksResponse(
            tasks=tasks, next_page_token=str(rest[0][0]) if rest else ""
        )

    async def _first_that_fit(
        self, keys: Sequence[int], wanted: TaskFilter, caller: Caller
    ) -> tuple[list[View], list[Task], int | None]:
        """The views and public tasks that fill one reply, and the first key that was left out."""
        views: list[View] = []
        tasks: list[Task] = []
        room_bytes, states = _REPLY_BYTES, wanted_states(wanted)
        for start in range(0, len(keys), VIEWS_READ_AT_ONCE):
            for view in await self.existing(keys[start : start + VIEWS_READ_AT_ONCE]):
                if not _still_matches(view, wanted, states):
                    continue
                task = hide_details(view.to_task(), caller)
                room_bytes -= task.ByteSize()
                if tasks and room_bytes < 0:
                    return views, tasks, view.key
                views.append(view)
                tasks.append(task)
        return views, tasks, None

    async def owned(self, task_id: str, caller: Caller, action: str) -> View:
        view = await self.one(task_id, caller)
        if not caller.owns(owner := view.spec.task.user):
            raise denied(f"only {owner} or an admin may {action} task {task_id}")
        return view

    async def find(
        self, wanted: TaskFilter, caller: Caller, position: int, limit: int
    ) -> list[tuple[int, int]]:
        """Pairs of a position and a matching key. A search from that position starts at the key."""
        check_filter(wanted)
        if wanted.parent:
            parent = await self.one(wanted.parent, caller, "filter.parent")
            return await list_elements(self._store, parent, wanted, position, limit)
        keys = await list_tasks(self._store, wanted, caller.namespaces, position or _NEWEST, limit)
        return [(task_number(key) + 1, key) for key in keys]


def _still_matches(view: View, wanted: TaskFilter, states: set[str]) -> bool:
    """A task may have started, ended or moved between being found and being read."""
    if not view.is_array:
        return is_in_states(view.row, states) and wanted.queue in ("", view.row.queue)
    return (
        view.row.state in states
        or bool(wanted.suspended and view.live and view.live.suspended)
        or (wanted.or_any_element and not states.isdisjoint(view.array_counts))
    )


def check_filter(wanted: TaskFilter) -> None:
    for name in ("user", "pool", "namespace", "queue", "project", "name", "name_part", "bot"):
        with reading(f"filter.{name}"):
            check_text(getattr(wanted, name))
    with reading("filter.tags"):
        check_tags(wanted.tags)
    if not 0 <= wanted.ended_after.seconds < 2**37 or not 0 <= wanted.ended_after.nanos < 10**9:
        raise invalid("filter.ended_after", "it is not a time from 1970 to 6000")
    if not set(wanted.states) <= set(Task.State.values()) - {Task.STATE_UNSPECIFIED}:
        raise invalid("filter.states", "one of them is not a state")
