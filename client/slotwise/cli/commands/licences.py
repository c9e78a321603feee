"""`slotwise licences`."""

import time
from typing import Annotated

import typer
from grpc import StatusCode

from slotwise.cli.licence_follower import Follower, NoCountError
from slotwise.cli.operating import PoolOption, chosen_pool
from slotwise.client import SlotwiseError
from slotwise.common.amounts import amount_of
from slotwise.common.errors import InputError
from slotwise.common.ids import DEFAULT
from slotwise.common.units import format_amount, parse_amount, parse_duration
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
                (
                    one.name,
                    one.scope or "-",
                    one.resource,
                    *_use(one.resource, amount_of(one, "used"), amount_of(one, "max")),
                )
                for one in usage.limits
            ),
        )
    if not usage.shared and not usage.limits:
        say("No shared resources or limits are in use; declare them with `slotwise apply`.")


def _use(resource: str, used: float, total: float) -> list[str]:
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


@app.command()
def follow(
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="A shared resource of the farm file.")],
    command: Annotated[
        list[str],
        typer.Argument(help="After `--`. It prints the total, and may add how many are in use."),
    ],
    spare: Annotated[
        int, typer.Option(min=0, metavar="N", help="Leave this many more for use outside the farm.")
    ] = 0,
    every: Annotated[str, typer.Option(metavar="DURATION", help="The rest between runs.")] = "30s",
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="The longest run.")] = "1m",
    once: Annotated[bool, typer.Option("--once", help="Set the count once, and exit.")] = False,
    pool: PoolOption = DEFAULT,
) -> None:
    """Keep a count in step with a licence server. If the command fails, the last count stays."""
    rest_seconds, timeout_seconds = parse_duration(every), parse_duration(timeout)
    if not rest_seconds or not 0 < timeout_seconds <= 86400:
        raise InputError("--every must be above zero, and --timeout from that to 1d")
    with connect() as client:
        pool = chosen_pool(context, pool)
        follower = Follower(client, pool, name, command, spare, timeout_seconds)
        last_news = ""
        while True:
            try:
                news = f"The count of {name} is now {follower.update()}."
            except NoCountError as error:
                news = f"The count of {name} stays, as the command failed: {error}"
                if once:
                    say(news)
                    raise typer.Exit(1) from None
            except SlotwiseError as error:
                if once or error.code not in (StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED):
                    raise
                news = f"The count of {name} stays: {error.message}"
            if news != last_news:
                say(last_news := news)
            if once:
                return
            time.sleep(rest_seconds)
