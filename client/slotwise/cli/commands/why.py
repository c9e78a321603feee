"""`slotwise why`."""

from datetime import datetime
from typing import Annotated

import typer

from slotwise.common.errors import printable
from slotwise.common.moments import parse_past
from slotwise.common.units import format_duration
from slotwise.terminal.connect import connect
from slotwise.terminal.output import JsonOption, format_time, print_fields, print_json, print_table
from slotwise.v1.pools_pb2 import Explanation
from slotwise.v1.tasks_pb2 import ExplainTaskRequest


def why(
    id: Annotated[str, typer.Argument(help="A task, such as 12 or 12[7].")],
    at: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Also trace the scheduler's decision at this moment: "
            "now, 10m ago, 14:05, or 2030-05-17T14:05:30Z.",
        ),
    ] = None,
    json: JsonOption = False,
) -> None:
    """Say why a task waits and when it may start, or why it waited."""
    request = ExplainTaskRequest(id=id.strip())
    if at is not None:
        request.time.FromDatetime(parse_past(at, datetime.now().astimezone()))
    with connect() as client:
        explanation = client.tasks.ExplainTask(request)
    if json:
        print_json(explanation)
    else:
        print_explanation(explanation)


def print_explanation(why: Explanation) -> None:
    print(printable(f"{why.reason}: {why.message}" if why.reason else why.message))
    is_over = why.timeline and why.is_over
    print_fields(
        [
            ("Place", f"{why.place_in_queue} in queue {why.queue}" if why.place_in_queue else ""),
            *(("Ruled out", f"{_hosts(out.hosts)} by {out.cause}") for out in why.ruled_out),
            ("Held by", ", ".join(why.holders)),
            ("Reserved hosts", ", ".join(why.reserved_hosts)),
            ("Reserved start", format_time(why.reserved_start_time)),
            ("Estimated start", _estimate(why)),
            ("Note", "it no longer waits; this held it longest" if is_over else ""),
            *(("Note", note) for note in why.notes),
        ],
        indent="  ",
    )
    if why.timeline:
        print()
        print_table(("FROM", "FOR", "REASON", "DETAIL"), map(_span_row, why.timeline))
    if why.trace:
        print("", *map(printable, why.trace.splitlines()), sep="\n")


def _estimate(why: Explanation) -> str:
    if why.HasField("estimated_start_time"):
        return f"{format_time(why.estimated_start_time)}, {why.estimate_note}"
    return why.estimate_note and f"not known: {why.estimate_note}"


def _hosts(count: int) -> str:
    return "1 host" if count == 1 else f"{count} hosts"


def _span_row(span: Explanation.Span) -> tuple[str, ...]:
    return (
        format_time(span.start_time),
        format_duration(span.duration.ToMilliseconds() / 1000),
        span.reason or "-",
        span.message + (f"; held by {', '.join(span.holders)}" if span.holders else ""),
    )
