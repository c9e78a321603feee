"""`slotwise delete`."""

import typer

from slotwise.cli.options import IdsArgument, for_each_id, read_ids
from slotwise.terminal.connect import connect
from slotwise.terminal.output import JsonOption, print_json, say


def delete(ids: IdsArgument, as_json: JsonOption = False) -> None:
    """Erase ended tasks, with their output, files and variables. It can't be undone."""
    wanted = read_ids(ids)
    deleted = []
    with connect() as client:
        for task_id, _ in for_each_id(wanted, client.delete):
            deleted.append(task_id)
            if not as_json:
                say(f"Deleted task {task_id}.")
    if as_json:
        print_json({"deleted": deleted})
    raise typer.Exit(0 if deleted == wanted else 1)
