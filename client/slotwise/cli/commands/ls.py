"""`slotwise ls`."""

import itertools
from typing import Annotated

import typer

from slotwise.cli.options import Filters, expand_options
from slotwise.client import Task
from slotwise.client.following import canonical_id
from slotwise.common.errors import InputError
from slotwise.common.suspension import shown_state
from slotwise.terminal.connect import connect
from slotwise.terminal.describe import command_line, detail, run_time, shortened, task_json
from slotwise.terminal.output import JsonOption, format_time, print_json_list, print_table, say

_HEADINGS = "ID", "STATE", "USER", "QUEUE", "SUBMITTED", "RAN", "NAME", "DETAIL"


@expand_options
def ls(
    filters: Filters,
    array: Annotated[
        str | None, typer.Argument(metavar="ID", help="List this array's elements.")
    ] = None,
    bot: Annotated[
        str | None, typer.Option(metavar="NAME", help="With an attempt on this bot.")
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option("--limit", "-n", min=1, max=10**9, metavar="N", help="Stop after N."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List tasks, newest first, with the reason that each waits."""
    where = filters.message("" if array is None else canonical_id(array))
    if bot == "":
        raise InputError("--bot: it is empty")
    where.bot = bot or ""
    with connect() as client:
        tasks = itertools.islice(client.list_tasks(where), limit)
        # Fetched before anything is printed, so that a refusal leaves stdout empty.
        first = list(itertools.islice(tasks, 1))
        if as_json:
            print_json_list(map(task_json, itertools.chain(first, tasks)))
        elif first:
            print_table(_HEADINGS, map(_row, itertools.chain(first, tasks)))
        else:
            say("No task matches." if bot or filters.any_given() else "There are no tasks.")


def _row(task: Task) -> tuple[str, ...]:
    return (
        task.id,
        shown_state(task),
        task.user,
        task.queue,
        format_time(task.create_time),
        run_time(task),
        shortened(task.name or command_line(task), 32),
        detail(task),
    )
