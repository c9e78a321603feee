"""`slotwise bots`."""

from slotwise.cli.operating import PoolOption, describe_window, pages
from slotwise.common.amounts import amounts_of
from slotwise.common.ids import DEFAULT
from slotwise.common.units import format_amount
from slotwise.terminal.connect import connect
from slotwise.terminal.output import JsonOption, format_time, print_json_list, print_table
from slotwise.v1.pools_pb2 import Bot, ListBotsRequest

_HEADINGS = ("BOT", "STATE", "TASKS", "SLOTS", "RESOURCES", "LAST SEEN", "DIMENSIONS", "NOTE")


def bots(pool: PoolOption = DEFAULT, json: JsonOption = False) -> None:
    """List the pool's bots, with how much of each resource is in use."""
    with connect() as client:
        replies = pages(client.pools.ListBots, ListBotsRequest(pool=pool))
        found = [bot for reply in replies for bot in reply.bots]
    if json:
        print_json_list(found)
    else:
        print_table(_HEADINGS, map(_row, found))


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
