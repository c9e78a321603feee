"""`slotwise usage`."""

import csv
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer

from slotwise.common.errors import InputError, naming, quoted
from slotwise.common.times import to_duration, to_timestamp
from slotwise.common.units import parse_duration
from slotwise.terminal.connect import connect
from slotwise.terminal.output import JsonOption, print_json_list, print_table, to_json
from slotwise.v1.admin_pb2 import GetUsageRequest, Usage

_GROUPS = ("project", "user", "queue", "namespace")
_SHOWN = ("slot_hours", "attempts", "cpu_hours", "gpu_hours", "memory_gib_hours")
_IDLE = ("idle_slot_hours", "idle_memory_gib_hours")


def usage(
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="GROUPS",
            help="Any of project, user, queue and namespace. The default is user,queue.",
        ),
    ] = None,
    since: Annotated[
        str, typer.Option(metavar="WHEN", help="Such as 2026-12-01, or 7d for so long ago.")
    ] = "30d",
    until: Annotated[
        str | None, typer.Option(metavar="WHEN", help="Up to the start of this date, or this time.")
    ] = None,
    json: JsonOption = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Report slot, CPU, GPU, memory and licence hours. Running work counts."""
    if json and as_csv:
        raise InputError("give --json or --csv, not both")
    named = ",".join(by or ["user,queue"]).lower().split(",")
    groups = list(dict.fromkeys(name.strip() for name in named))
    with connect() as client:
        reply = client.admin.GetUsage(_request(groups, since, until))
    rows = sorted(reply.rows, key=lambda row: -row.slot_hours)
    if json:
        left_out = {"start_time", *_GROUPS} - {*groups}
        print_json_list(
            {key: value for key, value in to_json(row).items() if key not in left_out}
            for row in rows
        )
    elif as_csv:
        headings, cells = _columns(rows, [*groups, *_SHOWN, *_IDLE])
        writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(headings)
        writer.writerows(map(_for_spreadsheet, line) for line in cells)
    else:
        headings, cells = _columns(rows, [*groups, *_SHOWN])
        print_table(
            [heading.upper().replace("_", "-") for heading in headings],
            [list(map(_for_table, line)) for line in cells],
        )


def _request(groups: Sequence[str], since: str, until: str | None) -> GetUsageRequest:
    request = GetUsageRequest(by=groups)
    with naming("--since"):
        start = _parse_when(since)
        if not start:
            raise InputError("it must be above zero; for all use so far, give 1970-01-02")
    if isinstance(start, timedelta):
        request.since.CopyFrom(to_duration(start.total_seconds()))
    else:
        request.start_time.CopyFrom(to_timestamp(start))
    if until is not None:
        with naming("--until"):
            end = _parse_when(until)
        now = datetime.now(UTC)
        end = now - end if isinstance(end, timedelta) else end
        if end <= (now - start if isinstance(start, timedelta) else start):
            raise InputError(f"--until must be after --since, which is {quoted(since)}")
        request.end_time.CopyFrom(to_timestamp(end))
    return request


def _parse_when(text: str) -> datetime | timedelta:
    """A date or time, which is local unless it has a zone; or how long ago."""
    if re.fullmatch(r"20[0-9]{2}(0[1-9]|1[0-2])?", text.strip()):
        raise InputError(f"{quoted(text)} could be a date or seconds; write 2026-12-01 or 7d")
    # Dates come first, or 20261201 would be a number of seconds.
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text.strip().upper()).astimezone()
    with suppress(InputError):
        return timedelta(seconds=parse_duration(text))
    raise InputError(f"write it like 2026-12-01, 2026-12-01T08:00Z or 7d, not {quoted(text)}")


def _columns(
    rows: Sequence[Usage.Row], fields: Sequence[str]
) -> tuple[list[str], list[list[object]]]:
    """The headings and the cells of these fields, and of each licence that was used."""
    licences = sorted({name for row in rows for name in row.licence_hours})
    cells = [
        [getattr(row, field) for field in fields]
        + [row.licence_hours.get(name, 0.0) for name in licences]
        for row in rows
    ]
    return [*fields, *(f"licence_hours:{name}" for name in licences)], cells


def _for_table(cell: object) -> object:
    return f"{cell:.2f}" if isinstance(cell, float) else "-" if cell == "" else cell


def _for_spreadsheet(cell: object) -> object:
    """Puts an apostrophe before a name that a spreadsheet could read as a formula or a number."""
    if isinstance(cell, float):
        return round(cell, 6)
    if isinstance(cell, str) and cell and not (cell[0].isalpha() or cell[0] == "_"):
        return f"'{cell}"
    return cell
