"""`slotwise record`."""

import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, BinaryIO

import typer

from slotwise.cli.operating import PoolOption, duration
from slotwise.common.errors import InputError
from slotwise.common.ids import DEFAULT
from slotwise.common.outfiles import write_whole
from slotwise.terminal.connect import connect
from slotwise.terminal.output import say
from slotwise.v1.pools_pb2 import ExportRecordingRequest


def record(
    output: Annotated[
        Path, typer.Option("--output", "-o", dir_okay=False, help="The file, or - for stdout.")
    ],
    since: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Reach back at least this far, like 2h."),
    ] = None,
    pool: PoolOption = DEFAULT,
) -> None:
    """Export all that the scheduler saw and decided, for `slotwise replay`."""
    request = ExportRecordingRequest(pool=pool, since=duration(since))
    with connect() as client, _open(output) as file:
        size_bytes = sum(file.write(chunk.data) for chunk in client.pools.ExportRecording(request))
    say(f"Wrote {size_bytes:,} bytes to {output}.")


def _open(path: Path) -> AbstractContextManager[BinaryIO]:
    if str(path) != "-":
        return write_whole(path)
    if sys.stdout.isatty():
        raise InputError("a recording is binary; send it to a file or a pipe")
    return nullcontext(sys.stdout.buffer)
