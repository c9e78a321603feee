"""`slotwise licences`."""

from typing import Annotated

import typer

from slotwise.cli.operating import PoolOption, chosen_pool
from slotwise.common.ids import DEFAULT
from slotwise.common.units import format_amount, parse_amount
from slotwise.terminal.connect import connect
from slotwise.terminal.output import JsonOption, print_json, print_table, say
from slotwise.v1.pools_pb2 import GetPoolUsageRequest, SetSharedCountRequest

app = typer.Typer()


@app.callback(invoke_without_command=True)
def show(context: typer.Context, pool: PoolOption = DEFAULT, json: JsonOption = False) -> None:
    """Show the shared resources and the limits, with their use."""
    if context.invoked_subcommand:
        return
    with connect() as client:
        usage = client.pools.GetPoolUsage(GetPoolUsageRequest(pool=pool))
    if json:
        print_json({"shared": list(usage.shared), "limits": list(usage.limits)})
        return
    if usage.shared:
        rows = [(one.name, *_use(one.name, one.used, one.count)) for one in usage.shared]
        print_table(("SHARED", "IN USE", "COUNT", "FREE"), rows)
    if usage.shared and usage.limits:
        print()
    if usage.limits:
        print_table(
            ("LIMIT", "FOR", "RESOURCE", "IN USE", "MAX", "FREE"),
            (
                (one.name, one.scope or "-", one.resource, *_use(one.resource, one.used, one.max))
                for one in usage.limits
            ),
        )
    if not usage.shared and not usage.limits:
        say("No shared resources or limits are in use; declare them with `slotwise apply`.")


def _use(resource: str, used: int, total: int) -> list[str]:
    return [format_amount(resource, amount) for amount in (used, total, max(total - used, 0))]


# So that a negative count is refused as a count, not as an unknown option.
@app.command("set", context_settings={"ignore_unknown_options": True})
def set_count(
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="A shared resource of the farm file.")],
    count: Annotated[str, typer.Argument(help="How many there are now.")],
    pool: PoolOption = DEFAULT,
) -> None:
    """Set one count, until the next `apply`. Lowering it stops new starts and kills nothing."""
    amount = parse_amount(name, count)
    with connect() as client:
        client.pools.SetSharedCount(
            SetSharedCountRequest(pool=chosen_pool(context, pool), resource=name, count=amount)
        )
    say(f"The count of {name} is now {amount}.")
