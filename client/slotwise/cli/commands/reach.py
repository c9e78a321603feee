"""`slotwise exec` and `slotwise forward`, which reach into a running task."""

import os
import re
import socket
from typing import Annotated

import typer

from slotwise.cli.options import IdArgument
from slotwise.client import SlotwiseError
from slotwise.client.following import canonical_id
from slotwise.client.specs import OPTIONS
from slotwise.common.errors import InputError, quoted
from slotwise.common.relays import MAX_PORT
from slotwise.terminal.connect import connect
from slotwise.terminal.describe import outcome
from slotwise.terminal.failures import NO_EXIT_CODE, report_failure
from slotwise.terminal.forwarding import Forwarder
from slotwise.terminal.interactive import run_inside, say_if_stdin_is_unread
from slotwise.terminal.output import say

RankOption = Annotated[int, typer.Option(min=0, metavar="N", help="On this host of a gang.")]


def execute(
    task_id: IdArgument,
    command: Annotated[
        list[str],
        typer.Argument(metavar="-- CMD", help="The program and its arguments."),
    ],
    rank: RankOption = 0,
    interactive: Annotated[
        bool, typer.Option("--interactive", "-i", help="Pass on stdin.")
    ] = False,
    tty: Annotated[
        bool, typer.Option("--tty", "-t", help="Give it a terminal, and pass on stdin.")
    ] = False,
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY[=VALUE]", help="Set a further variable; repeatable."),
    ] = None,
) -> None:
    """Run a further command inside a running task, and exit with its code, or 125 if it gave none.

    It has the task's account, directory, variables and limits, and ends with the task.
    """
    try:
        variables = OPTIONS["env"].from_command_line(env or [])
        if not (interactive or tty):
            say_if_stdin_is_unread()
        with connect() as client:
            code = run_inside(
                client, task_id, command, rank=rank, env=variables, interactive=interactive, tty=tty
            )
    except (InputError, SlotwiseError, UnicodeEncodeError) as error:
        report_failure(error)
        code = None
    raise typer.Exit(NO_EXIT_CODE if code is None else code)


def forward(
    task_id: IdArgument,
    ports: Annotated[
        str,
        typer.Argument(
            metavar="[LOCAL:]PORT", help="The task's port. LOCAL is the same, or if 0, a free one."
        ),
    ],
    rank: RankOption = 0,
) -> None:
    """Connect a loopback port here to a port of a running task, until that ends or Ctrl-C."""
    task_id = canonical_id(task_id)
    local_port, port = _parse_ports(ports)
    with connect() as client:
        client.open_port(task_id, port, rank=rank, validate_only=True).close()
        with _listen(local_port) as listener:
            host, local_port = listener.getsockname()
            print(f"Forwarding {host}:{local_port} to port {port} of task {task_id}", flush=True)
            say(outcome(Forwarder(client, listener, task_id, port, rank).run()))


def _parse_ports(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"\s*(?:([0-9]{1,5}):)?([0-9]{1,5})\s*", text):
        local_port, port = int(match[1] or match[2]), int(match[2])
        if local_port <= MAX_PORT and 0 < port <= MAX_PORT:
            return local_port, port
    raise InputError(f"{quoted(text)} is not a port like 8888, or a pair like 9000:8888")


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise InputError(f"cannot listen on port {port}: {cause}; give LOCAL:PORT") from None
