"""Copying a task's output to this process's own stdout and stderr."""

import sys
from collections.abc import Iterable, Iterator

from slotwise.client import Client, Output, Task, has_ended, task_filter
from slotwise.client.tasks import is_array


def copy_output(pieces: Iterable[Output]) -> None:
    streams = {"stdout": sys.stdout.buffer, "stderr": sys.stderr.buffer}
    for piece in pieces:
        streams[piece.stream].write(piece.data)
        streams[piece.stream].flush()


def ids_with_output(client: Client, task: Task, *, follow: bool, attempt: int = 1) -> Iterator[str]:
    """The task's id, or those of its elements that made the attempt or, with `follow`, may."""
    if not is_array(task):
        yield task.id
        return
    for element in client.list_tasks(task_filter(array=task.id), outlast_outages=follow):
        if len(element.attempts) >= attempt or (follow and not has_ended(element)):
            yield element.id
