"""Listing the elements of an array that match a filter, whether or not they have rows yet."""

from slotwise.common.suspension import SUSPENDED
from slotwise.tasks.queries.views import View
from slotwise.tasks.store.listing import is_in_states, keys_on_bot, matching_elements, wanted_states
from slotwise.tasks.store.rows import ArrayRow, unmade
from slotwise.tasks.store.tasks import TaskStore
from slotwise.v1.task_pb2 import Task
from slotwise.v1.tasks_pb2 import TaskFilter

_ELEMENTS_SCANNED_AT_ONCE = 20_000


def _spec_matches(spec: Task, wanted: TaskFilter) -> bool:
    names = ("user", "pool", "namespace", "project", "name")
    same = all(getattr(wanted, name) in ("", getattr(spec, name)) for name in names)
    has_part = wanted.name_part.lower() in spec.name.lower()
    return same and has_part and set(wanted.tags) <= set(spec.tags)


async def list_elements(
    store: TaskStore, parent: View, wanted: TaskFilter, position: int, limit: int
) -> list[tuple[int, int]]:
    """Pairs of position and key, from `position` on, in the order that the array lists them."""
    states, array = wanted_states(wanted), parent.spec.array
    if not _spec_matches(parent.spec.task, wanted):
        return []
    on_bot = None
    if wanted.bot:
        on_bot = await keys_on_bot(store, parent.key, wanted, is_array=parent.is_array)
        if not on_bot:
            return []
    if not (parent.is_array and array):
        matches = is_in_states(parent.row, states) and wanted.queue in ("", parent.row.queue)
        return [(0, parent.key)] if matches and not position else []

    def keys_between(start: int, stop: int) -> list[tuple[int, int]]:
        keys = (parent.key + index + 1 for index in array.indices(start, stop))
        return list(enumerate(keys, start))

    if not (wanted.states or wanted.suspended or wanted.queue or on_bot):
        return keys_between(position, position + limit)
    head = parent.live
    made = array.size - unmade(head)
    found: list[tuple[int, int]] = []
    some_match = states & parent.array_counts.keys() or (
        SUSPENDED in states and head and head.suspended
    )
    while some_match and position < made and len(found) < limit:
        page = keys_between(position, min(made, position + _ELEMENTS_SCANNED_AT_ONCE))
        keys = (key for _, key in page if on_bot is None or key in on_bot)
        matching = await matching_elements(store, keys, wanted)
        found += [pair for pair in page if pair[1] in matching]
        position += len(page)
    if (
        isinstance(head, ArrayRow)
        and not on_bot
        and head.state_of_unmade in states
        and wanted.queue in ("", head.queue)
    ):
        start = max(position, made)
        found += keys_between(start, start + limit)
    return found[:limit]
