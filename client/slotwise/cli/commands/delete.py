"""`slotwise delete`."""

import typer

from slotwise.cli.options import IdsArgument, read_ids
from slotwise.client import SlotwiseError
from slotwise.client.retries import is_transient
from slotwise.terminal.connect import connect
from slotwise.terminal.output import JsonOption, print_json, say


def delete(ids: IdsArgument, as_json: JsonOption = False) -> None:
    """Erase ended tasks, with their output, files and variables. It can't be undone."""
    wanted = list(dict.fromkeys(read_ids(ids)))
    deleted = []
    with connect() as client:
        for task_id in wanted:
            try:
                client.delete(task_id)
            except SlotwiseError as error:
                if len(wanted) == 1 or is_transient(error):
                    raise
                say(f"error: task {task_id}: {error}")
                continue
            deleted.append(task_id)
            if not as_json:
                say(f"Deleted task {task_id}.")
    if as_json:
        print_json({"deleted": deleted})
    raise typer.Exit(0 if deleted == wanted else 1)
