"""`slotwise drain` and `slotwise undrain`."""

from typing import Annotated

import typer

from slotwise.cli.operating import PoolOption, duration
from slotwise.common.ids import DEFAULT
from slotwise.terminal.connect import connect
from slotwise.terminal.output import JsonOption, print_json, say
from slotwise.v1.pools_pb2 import Bot, DrainBotRequest, UndrainBotRequest

BotArgument = Annotated[str, typer.Argument(help="Its name, as in `slotwise bots`.")]


def drain(
    bot: BotArgument,
    deadline: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Evict what still runs after this long, like 10m."),
    ] = None,
    pool: PoolOption = DEFAULT,
    json: JsonOption = False,
) -> None:
    """Give a bot no new work. What it runs may finish, unless there is a deadline."""
    request = DrainBotRequest(pool=pool, bot=bot, deadline=duration(deadline))
    with connect() as client:
        _report(client.pools.DrainBot(request), json)


def undrain(bot: BotArgument, pool: PoolOption = DEFAULT, json: JsonOption = False) -> None:
    """Put a drained bot back to work."""
    with connect() as client:
        _report(client.pools.UndrainBot(UndrainBotRequest(pool=pool, bot=bot)), json)


def _report(bot: Bot, json: bool) -> None:
    if json:
        print_json(bot)
    else:
        running = f", with {bot.running} running" if bot.running else ""
        say(f"{bot.name} is {Bot.State.Name(bot.state).lower()}{running}.")
