"""`slotwise check`."""

import typer
from google.protobuf.empty_pb2 import Empty

from slotwise.common.errors import printable
from slotwise.terminal.connect import connect
from slotwise.terminal.output import JsonOption, print_json, say


def check(json: JsonOption = False) -> None:
    """Test the stored state against every invariant, and exit 0 only if all hold."""
    with connect() as client:
        invariants = list(client.admin.CheckState(Empty()).invariants)
    broken = sum(bool(invariant.violations) for invariant in invariants)
    if json:
        print_json({"ok": not broken, "invariants": invariants})
    else:
        for invariant in invariants:
            print(f"{'BROKEN' if invariant.violations else 'ok':6}  {invariant.name}")
            for violation in invariant.violations:
                print(f"          {printable(violation)}")
        say(f"{len(invariants) - broken} of {len(invariants)} invariants hold.")
    if broken:
        raise typer.Exit(1)
