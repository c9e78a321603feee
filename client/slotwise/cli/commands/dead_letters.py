"""`slotwise dead-letters`."""

from typing import Annotated

import typer

from slotwise.cli.operating import wants_json
from slotwise.client.stubs import pages
from slotwise.terminal.connect import connect
from slotwise.terminal.output import (
    JsonOption,
    format_time,
    print_json,
    print_json_list,
    print_table,
    say,
)
from slotwise.v1.admin_pb2 import DeadLetter, ListDeadLettersRequest, RetryDeadLetterRequest

app = typer.Typer()


@app.callback(invoke_without_command=True)
def default(context: typer.Context, json: JsonOption = False) -> None:
    """List or retry the work that a backend refused for good."""
    if not context.invoked_subcommand:
        list_letters(context, json)


@app.command("list")
def list_letters(context: typer.Context, json: JsonOption = False) -> None:
    """List the dead letters. This is the default."""
    with connect() as client:
        replies = pages(client.admin.ListDeadLetters, ListDeadLettersRequest())
        letters = (letter for reply in replies for letter in reply.dead_letters)
        if wants_json(context, json=json):
            print_json_list(letters)
        else:
            print_table(("ID", "SINCE", "KIND", "POOL", "TASK", "ERROR"), map(_row, letters))


def _row(letter: DeadLetter) -> tuple[object, ...]:
    since = format_time(letter.create_time)
    return letter.id, since, letter.kind, letter.pool, letter.task_id or "-", letter.error


@app.command()
def retry(
    context: typer.Context,
    id: Annotated[int, typer.Argument(min=0, max=2**63 - 1, help="The dead letter's id.")],
    json: JsonOption = False,
) -> None:
    """Queue one again. If its task has ended, submit that again and print the new id."""
    with connect() as client:
        reply = client.admin.RetryDeadLetter(RetryDeadLetterRequest(id=id))
    if wants_json(context, json=json):
        print_json(reply)
    elif reply.new_task_id:
        say("Its task had ended, so it was submitted again.")
        print(reply.new_task_id)
    else:
        say(f"Queued dead letter {id} again.")
