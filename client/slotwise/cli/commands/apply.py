"""`slotwise apply` and `slotwise farm`."""

import sys
from typing import Annotated

import typer

from slotwise.cli.operating import PoolOption
from slotwise.common.errors import naming, printable
from slotwise.common.ids import DEFAULT
from slotwise.farmfile.doubts import idle_caps
from slotwise.farmfile.load import MAX_FARM_FILE_BYTES, load_farm
from slotwise.terminal.connect import connect
from slotwise.terminal.output import JsonOption, print_json, say
from slotwise.v1.pools_pb2 import ApplyFarmRequest, GetFarmRequest, GetPoolUsageRequest


def apply(
    file: Annotated[typer.FileBinaryRead, typer.Argument(help="A farm file, or - for stdin.")],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check it and show the difference, and no more.")
    ] = False,
    pool: PoolOption = DEFAULT,
    json: JsonOption = False,
) -> None:
    """Replace the pool's farm file, whole and with no restart, and show what changes."""
    content = file.read(MAX_FARM_FILE_BYTES + 1)
    with naming(file.name):
        settings = load_farm(content)
    request = ApplyFarmRequest(pool=pool, text=content.decode("utf-8-sig"), validate_only=dry_run)
    with connect() as client:
        capacity = client.pools.GetPoolUsage(GetPoolUsageRequest(pool=pool)).capacity
        reply = client.pools.ApplyFarm(request)
    for doubt in idle_caps(settings, capacity) if capacity else ():
        say(f"warning: {doubt}")
    if json:
        print_json({"changes": list(reply.changes), "version": reply.version, "dry_run": dry_run})
        return
    for change in reply.changes:
        print(printable(change))
    if not reply.changes:
        say("No difference from the settings in force.")
    else:
        say("Valid; nothing was applied." if dry_run else f"Applied as version {reply.version}.")


def farm(pool: PoolOption = DEFAULT, json: JsonOption = False) -> None:
    """Print the farm file that is in force, with any counts from `licences set`."""
    with connect() as client:
        reply = client.pools.GetFarm(GetFarmRequest(pool=pool))
    if json:
        print_json(reply)
    elif reply.text:
        sys.stdout.write(reply.text)
    else:
        say("The pool has no farm file, and runs on the defaults.")
