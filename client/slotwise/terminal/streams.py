"""Copying a task's output to this process's own stdout and stderr."""

import sys
from collections.abc import Iterable, Iterator, Sequence

from slotwise.client import Client, Output, Task, has_ended, task_filter
from slotwise.client.tasks import is_array


def copy_output(pieces: Iterable[Output]) -> None:
    streams = {"stdout": sys.stdout.buffer, "stderr": sys.stderr.buffer}
    for piece in pieces:
        streams[piece.stream].write(piece.data)
        streams[piece.stream].flush()


def ids_with_output(
    client: Client, task: Task, *, follow: bool, attempt: int = 1, states: Sequence[str] = ()
) -> Iterator[str]:
    """The task's id, or those of its elements that made the attempt or, with `follow`, may.

    With `states`, only those that are in one of them.
    """
    if not is_array(task) and not states:
        yield task.id
        return
    where = task_filter(array=task.id, states=states)
    for element in client.list_tasks(where, outlast_outages=follow):
        if len(element.attempts) >= attempt or (follow and not has_ended(element)):
            yield element.id
