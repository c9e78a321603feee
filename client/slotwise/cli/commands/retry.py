"""`slotwise retry`."""

import sys
from typing import Annotated

import typer

from slotwise.cli.options import IdsArgument, for_each_id, read_ids
from slotwise.client import Client, Task
from slotwise.client.submitting import new_request_id
from slotwise.terminal.connect import connect
from slotwise.terminal.describe import some_of, task_json
from slotwise.terminal.output import JsonOption, print_json_list, say


def retry(
    ids: IdsArgument,
    dependants: Annotated[
        bool,
        typer.Option("--dependants", "--dependents", help="Also what was skipped because of it."),
    ] = False,
    request_id: Annotated[
        str, typer.Option(metavar="KEY", help="The same key gives the same retry, not a second.")
    ] = "",
    as_json: JsonOption = False,
) -> None:
    """Submit an ended task again, and print its new id. Of an array, only what did not succeed."""
    ids = read_ids(ids)
    request_id = request_id or new_request_id()
    created: list[list[Task]] = []
    with connect() as client:
        for _, tasks in for_each_id(ids, lambda one: _retry(client, one, dependants, request_id)):
            created.append(tasks)
            if not as_json:
                print(*(task.id for task in tasks), sep="\n", flush=True)
    if as_json:
        print_json_list(task_json(task) for tasks in created for task in tasks)
    raise typer.Exit(0 if len(created) == len(ids) else 1)


def _retry(client: Client, task_id: str, with_dependants: bool, request_id: str) -> list[Task]:
    key = f"{request_id}/{task_id}"
    reply = client.retry(task_id, with_dependants=with_dependants, request_id=key)
    if reply.skipped_dependants:
        say(f"Skipped because of task {task_id}: {some_of(reply.skipped_dependants)}.")
        if not (sys.stdin.isatty() and sys.stderr.isatty()):
            again = f"slotwise retry '{task_id}' --dependants --request-id {request_id}"
            say(f"To run them after task {reply.tasks[0].id}: {again}")
        elif typer.confirm(f"Run them after task {reply.tasks[0].id}?", default=True, err=True):
            reply = client.retry(task_id, with_dependants=True, request_id=key)
    for task in reply.tasks:
        for note in task.notes:
            say(note)
    return list(reply.tasks)
