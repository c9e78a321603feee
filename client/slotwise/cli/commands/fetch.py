"""`slotwise fetch`."""

from pathlib import Path
from typing import Annotated

import typer

from slotwise.cli.options import AttemptOption, IdArgument
from slotwise.client import has_ended, task_filter
from slotwise.client.following import canonical_id
from slotwise.client.tasks import is_array
from slotwise.common.errors import InputError, printable
from slotwise.common.ids import array_index, parse_task_id
from slotwise.common.suspension import shown_state
from slotwise.terminal.connect import connect
from slotwise.terminal.notices import say_notices
from slotwise.terminal.output import JsonOption, print_json_list, say


def fetch(
    task_id: IdArgument,
    folder: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="Where the files go.")
    ] = Path(),
    attempt: AttemptOption = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace files that differ.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Download what a task collected.

    An array's elements go in folders named by their index, and a gang's ranks in rank0, rank1...
    """
    task_id = canonical_id(task_id)
    paths: list[Path] = []
    with connect() as client:
        task = client.get(task_id)
        if not task.collect:
            raise InputError(f"task {task_id} kept no files; submit it with --collect GLOB")
        if is_array(task):
            for element in client.list_tasks(task_filter(array=task_id)):
                if len(element.attempts) >= (attempt or 1):
                    own = folder / str(array_index(parse_task_id(element.id)))
                    paths += client.fetch(element, own, attempt=attempt or 0, overwrite=overwrite)
        else:
            paths = client.fetch(task, folder, attempt=attempt or 0, overwrite=overwrite)
        say_notices(client, [task], attempt)
    if not paths and not has_ended(task):
        raise InputError(f"task {task_id} is {shown_state(task)}; `slotwise wait {task_id}` first")
    if not paths:
        raise InputError(f"task {task_id} collected no file for {', '.join(task.collect)}")
    if as_json:
        print_json_list(map(str, paths))
    else:
        print(*(printable(str(path)) for path in paths), sep="\n")
    if is_array(task) and not has_ended(task):
        say(f"Task {task_id} has not ended, so there may be more to fetch later.")
