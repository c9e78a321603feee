import os
from typing import Annotated

import typer

from slotwise.common.errors import InputError
from slotwise.common.home import Home, running_farm
from slotwise.local.config import Config
from slotwise.local.control import start_farm
from slotwise.terminal.output import say

MAX_SLOTS = 100_000


def up(
    bot: Annotated[
        bool | None,
        typer.Option("--bot/--no-bot", help="Whether this machine runs tasks. It does by default."),
    ] = None,
    slots: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_SLOTS, help="The bot's slots. The default is one a core."),
    ] = None,
) -> None:
    """Start the local farm in the background, and return when it is ready.

    It lives in SLOTWISE_HOME, with a PostgreSQL of its own unless SLOTWISE_DATABASE_URL names one.
    On a running farm, these options replace its bot.
    """
    if slots and bot is False:
        raise InputError("--slots is for the bot, so it cannot go with --no-bot")
    was_running = running_farm() is not None
    home = Home.find()
    earlier = Config.load(home)
    farm = start_farm(bot=bot, slots=slots)
    config = Config.load(home)
    say(f"The local farm is {'running' if was_running else 'up'} at {farm.server}, in {home.path}.")
    if not config.bot:
        say("It has no bot of its own; `slotwise up --bot` adds one.")
    elif earlier.slots and not config.slots:
        say(f"Its bot has a slot for each core. Last time it had `--slots {earlier.slots}`.")
    if os.environ.get("SLOTWISE_SERVER", "") not in ("", farm.server):
        say('SLOTWISE_SERVER names another farm. To use this one: eval "$(slotwise env)"')
