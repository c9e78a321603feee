"""`slotwise usage`."""

from typing import Annotated

import typer

from slotwise.cli.operating import duration
from slotwise.terminal.connect import connect
from slotwise.terminal.output import JsonOption, print_json_list, print_table
from slotwise.v1.admin_pb2 import GetUsageRequest


def usage(
    since: Annotated[str, typer.Option(metavar="DURATION", help="How far to look back.")] = "30d",
    json: JsonOption = False,
) -> None:
    """Report the slot-hours that each user has had from each queue."""
    request = GetUsageRequest(since=duration(since))
    with connect() as client:
        rows = sorted(client.admin.GetUsage(request).rows, key=lambda row: -row.slot_hours)
    if json:
        print_json_list(rows)
    else:
        print_table(
            ("USER", "QUEUE", "SLOT-HOURS", "ATTEMPTS"),
            ((row.user, row.queue, f"{row.slot_hours:.2f}", row.attempts) for row in rows),
        )
