"""`slotwise logs`."""

import sys
from typing import Annotated

import typer

from slotwise.cli.options import AttemptOption, IdArgument
from slotwise.client.following import canonical_id
from slotwise.common.errors import InputError
from slotwise.common.notices import TRUNCATED
from slotwise.terminal.connect import connect
from slotwise.terminal.describe import outcome
from slotwise.terminal.labels import labelled
from slotwise.terminal.output import say
from slotwise.terminal.streams import copy_output, ids_with_output


def logs(
    task_id: IdArgument,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until it ends.")] = False,
    attempt: AttemptOption = None,
    rank: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Only from this host of a gang.")
    ] = None,
    state: Annotated[
        list[str] | None,
        typer.Option(
            "--state", "-s", metavar="STATE", help="Only of the elements in it, such as failed."
        ),
    ] = None,
    label: Annotated[bool, typer.Option("--label", help="Put its rank before each line.")] = False,
) -> None:
    """Print a task's stdout and stderr on those streams; of an array, each element's in order."""
    task_id = canonical_id(task_id)
    states = ",".join(state).split(",") if state else []
    if states and follow:
        raise InputError("--state can't go with --follow; run `slotwise wait` first")
    with connect() as client:
        task = client.get(task_id)
        ids = ids_with_output(client, task, follow=follow, attempt=attempt or 1, states=states)
        for one in ids:
            if states and sys.stderr.isatty():
                say(f"Task {one}:")
            pieces = client.stream_output(one, attempt=attempt or 0, follow=follow)
            chosen = (piece for piece in pieces if rank in (None, piece.rank))
            copy_output(labelled(chosen) if label else chosen)
        if follow:
            task = client.get(task_id, outlast_outages=True)
    if not (follow or task.attempts or task.array) and sys.stderr.isatty():
        say(f"There is no output. {outcome(task)}")
    shown = [one for one in task.attempts if attempt in (None, one.number)]
    if shown and shown[-1].output_truncated:
        say(f"Task {task.id}: {TRUNCATED}")
