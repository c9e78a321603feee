"""`slotwise drain` and `slotwise undrain`."""

from datetime import datetime, timedelta
from typing import Annotated

import typer

from slotwise.cli.operating import PoolOption, describe_window, duration
from slotwise.common.errors import naming
from slotwise.common.ids import DEFAULT
from slotwise.common.moments import parse_future
from slotwise.terminal.connect import connect
from slotwise.terminal.output import JsonOption, print_json, say
from slotwise.v1.pools_pb2 import (
    BatchDrainBotsRequest,
    BatchDrainBotsResponse,
    BatchUndrainBotsRequest,
    Bot,
    MaintenanceWindow,
)

BotsArgument = Annotated[
    list[str],
    typer.Argument(metavar="BOT...", help="Names as in `slotwise bots`, or patterns like 'gpu*'."),
]


def drain(
    bots: BotsArgument,
    at: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="When a maintenance window begins, like 18:00 or +2h."),
    ] = None,
    length: Annotated[
        str | None,
        typer.Option("--for", metavar="DURATION", help="How long it lasts, if not until undrain."),
    ] = None,
    reason: Annotated[
        str, typer.Option(metavar="TEXT", help="What `bots` and `why` say of it.")
    ] = "",
    deadline: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Evict what still runs this long after it begins."),
    ] = None,
    pool: PoolOption = DEFAULT,
    json: JsonOption = False,
) -> None:
    """Give bots no new work, or none that could run into a maintenance window.

    What they run may finish, unless there is a deadline.
    """
    request = BatchDrainBotsRequest(pool=pool, bots=bots, deadline=duration(deadline))
    if at is not None or length is not None or reason:
        request.window.MergeFrom(_window(at, length, reason))
    with connect() as client:
        reply = client.pools.BatchDrainBots(request)
    if json or not request.HasField("window"):
        _report(bots, reply, json)
        return
    which = f"{reply.bots[0].name} has" if len(reply.bots) == 1 else f"{len(reply.bots)} bots have"
    say(f"{which} {describe_window(request.window)}.")
    if reply.overrunning:
        fate = (
            "are left to finish, as there is no --deadline" if deadline is None else "face eviction"
        )
        say(f"Running tasks that may not end before it: {reply.overrunning}. They {fate}.")


def _window(at: str | None, length: str | None, reason: str) -> MaintenanceWindow:
    with naming("--for"):
        window = MaintenanceWindow(duration=duration(length), reason=reason)
    if at is not None:
        now = datetime.now().astimezone()
        with naming("--at"):
            start = parse_future(at, now)
        window.start_time.FromDatetime(now + start if isinstance(start, timedelta) else start)
    return window


def undrain(bots: BotsArgument, pool: PoolOption = DEFAULT, json: JsonOption = False) -> None:
    """Put bots back to work: drop their drains and windows, and forget their failures."""
    with connect() as client:
        reply = client.pools.BatchUndrainBots(BatchUndrainBotsRequest(pool=pool, bots=bots))
        _report(bots, reply, json)


def _report(asked: list[str], reply: BatchDrainBotsResponse, json: bool) -> None:
    if json:
        is_one_name = asked == [reply.bots[0].name]
        print_json(reply.bots[0] if is_one_name else list(reply.bots))
        return
    for bot in reply.bots:
        running = f", with {bot.running} running" if bot.running else ""
        say(f"{bot.name} is {Bot.State.Name(bot.state).lower()}{running}.")
