"""`slotwise bots`."""

from typing import Annotated

import typer

from slotwise.cli.operating import PoolOption, chosen_pool, describe_window, wants_json
from slotwise.client.stubs import pages
from slotwise.common.amounts import amounts_of
from slotwise.common.ids import DEFAULT
from slotwise.common.units import format_amount
from slotwise.terminal.connect import connect
from slotwise.terminal.output import (
    JsonOption,
    format_time,
    print_json,
    print_json_list,
    print_table,
    say,
)
from slotwise.v1.pools_pb2 import Bot, GetUnmetDemandRequest, ListBotsRequest, RemoveBotsRequest

_HEADINGS = ("BOT", "STATE", "TASKS", "SLOTS", "RESOURCES", "LAST SEEN", "DIMENSIONS", "NOTE")


app = typer.Typer()


@app.callback(invoke_without_command=True)
def bots(context: typer.Context, pool: PoolOption = DEFAULT, json: JsonOption = False) -> None:
    """List the pool's bots, with how much of each resource is in use."""
    if context.invoked_subcommand:
        return
    with connect() as client:
        replies = pages(client.pools.ListBots, ListBotsRequest(pool=pool))
        found = [bot for reply in replies for bot in reply.bots]
    if json:
        print_json_list(found)
    else:
        print_table(_HEADINGS, map(_row, found))


@app.command()
def remove(
    context: typer.Context,
    names: Annotated[
        list[str], typer.Argument(metavar="BOT...", help="Names, or patterns such as 'cloud-*'.")
    ],
    pool: PoolOption = DEFAULT,
    json: JsonOption = False,
) -> None:
    """Forget offline bots that are gone for good, and free the licences that they held."""
    with connect() as client:
        reply = client.pools.RemoveBots(
            RemoveBotsRequest(pool=chosen_pool(context, pool), bots=names)
        )
    if wants_json(context, json=json):
        print_json({"removed": list(reply.removed)})
    else:
        say(f"Removed {', '.join(reply.removed)}." if reply.removed else "None of them is offline.")


@app.command()
def demand(context: typer.Context, pool: PoolOption = DEFAULT, json: JsonOption = False) -> None:
    """Show what more bots could serve, leaving out work that waits for anything else."""
    with connect() as client:
        reply = client.pools.GetUnmetDemand(GetUnmetDemandRequest(pool=chosen_pool(context, pool)))
    if wants_json(context, json=json):
        print_json(reply)
        return
    rows = (
        (name, *(_amount(name, amounts[name]) for amounts in (reply.unmet, reply.unmatched)))
        for name in sorted(reply.unmet)
    )
    print_table(("RESOURCE", "FOR BOTS LIKE THESE", "FOR ANOTHER KIND"), rows)


def _amount(resource: str, amount: float) -> str:
    return format_amount(resource, int(amount)) if amount.is_integer() else str(amount)


def _row(bot: Bot) -> tuple[object, ...]:
    others = [f"{name}={_use(bot, name)}" for name in sorted(bot.capacity) if name != "slots"]
    return (
        bot.name,
        Bot.State.Name(bot.state),
        bot.running,
        _use(bot, "slots"),
        " ".join(others) or "-",
        format_time(bot.last_seen_time),
        " ".join(pair for pair in bot.dimensions if pair != f"id={bot.name}") or "-",
        "; ".join(filter(None, [bot.message, *map(describe_window, bot.windows)])),
    )


def _use(bot: Bot, resource: str) -> str:
    used, capacity = amounts_of(bot, "used").get(resource, 0), bot.capacity.get(resource, 0)
    return f"{format_amount(resource, used)}/{format_amount(resource, capacity)}"
