"""A singleton waits for its user's unfinished tasks of the same name."""

from collections.abc import Sequence

from slotwise.db.database import Database, SqlConnection
from slotwise.tasks.store.change import Change
from slotwise.tasks.store.dependencies import Edge, lock_names, unfinished_named
from slotwise.v1.task_pb2 import Dependency, Task

Keyed = Sequence[tuple[int, Task]]
"""The new tasks of one commit, in order, each with its key."""


class NewNamesakeError(Exception):
    """A namesake was stored since the last look, so its row is not among those that are locked."""


async def singleton_edges(connection: SqlConnection | Database, tasks: Keyed) -> set[Edge]:
    names = {(task.user, task.name) for _, task in tasks if task.singleton}
    earlier = {name: await unfinished_named(connection, *name) for name in names}
    edges: set[Edge] = set()
    for key, task in tasks:
        if (namesakes := earlier.get((task.user, task.name))) is not None:
            if task.singleton:
                edges.update(Edge(key, other, Dependency.ANY) for other in namesakes)
            namesakes.append(key)
    return edges


async def confirm_edges(change: Change, tasks: Keyed, edges: set[Edge]) -> None:
    """Shuts out other singletons of these names until the commit, and then looks again."""
    await lock_names(change, {f"{task.user}/{task.name}" for _, task in tasks if task.singleton})
    if not await singleton_edges(change.connection, tasks) <= edges:
        raise NewNamesakeError
