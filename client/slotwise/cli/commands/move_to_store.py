"""`slotwise move-to-store`."""

import time

from google.protobuf.empty_pb2 import Empty

from slotwise.terminal.connect import connect
from slotwise.terminal.output import JsonOption, print_json, say

_REPORT_SECONDS = 10


def move_to_store(as_json: JsonOption = False) -> None:
    """Move files and large output from PostgreSQL to the farm's object store.

    The farm keeps working meanwhile. It is safe to interrupt, and to repeat.
    """
    moved_bytes, reported_at = 0, time.monotonic()
    with connect() as client:
        for progress in client.admin.MoveToStore(Empty()):
            moved_bytes = progress.moved_bytes
            if time.monotonic() - reported_at > _REPORT_SECONDS:
                reported_at = time.monotonic()
                say(f"{moved_bytes / 2**20:,.0f} MiB so far")
    if as_json:
        print_json({"moved_bytes": moved_bytes})
    else:
        say(f"Moved {moved_bytes / 2**20:,.1f} MiB to the object store.")
