from collections.abc import Collection
from functools import partial
from typing import Annotated

import typer

from slotwise.common.home import Home
from slotwise.local.control import stop_farm
from slotwise.local.departure import stop_bot, undelivered
from slotwise.terminal.output import say
from slotwise.v1.task_pb2 import Task

_MAX_IDS_SHOWN = 20


def down(
    wait: Annotated[bool, typer.Option("--wait", help="Let running tasks finish first.")] = False,
) -> None:
    """Stop the local farm. Its tasks are kept, and those that it interrupts start again at `up`."""
    home = Home.find()
    try:
        interrupted = stop_bot(home, partial(_say_awaited, home, wait), lets_finish=wait)
    except KeyboardInterrupt:
        say("The farm is still up, and its bot takes no new work. Run `slotwise down` or `up`.")
        raise
    say("The local farm has stopped." if stop_farm() else "The local farm is not running.")
    if interrupted is None:
        say("It could not say which tasks were running; any that were have been interrupted.")
    else:
        ended = {task.id for task in interrupted if task.state >= Task.SUCCEEDED}
        requeued = {task.id for task in interrupted} - ended
        _say_ids("Interrupted, to start again at `slotwise up`", requeued)
        _say_ids("Interrupted, and not to run again", ended)
    results = undelivered(home)
    _say_ids("Not delivered yet, and kept on disk until `slotwise up`", results.on_disk)
    _say_ids(
        "Not delivered yet, and kept only in memory until you free some disk space",
        results.in_memory,
    )


def _say_awaited(home: Home, lets_finish: bool, tasks: list[Task] | None) -> None:
    ids = None if tasks is None else [task.id for task in tasks]
    if ids != [] and home.is_disk_full():
        say(f"The disk that holds {home.path} is full, so the bot may not get its output stored.")
        if ids is None:
            say("Waiting for the bot to end its tasks and try.")
        _say_ids("Waiting for", ids or ())
    elif lets_finish:
        _say_ids("Waiting for", ids or ())
    if lets_finish:
        suspended = [task.id for task in tasks or () if task.suspended]
        _say_ids("Suspended, and not to finish until `slotwise resume`", suspended)


def _say_ids(heading: str, ids: Collection[str]) -> None:
    if ids:
        shown = sorted(ids, key=lambda task_id: (len(task_id), task_id))[:_MAX_IDS_SHOWN]
        rest = f" and {len(ids) - len(shown):,} more" if len(ids) > len(shown) else ""
        say(f"{heading}: {'task' if len(ids) == 1 else 'tasks'} {', '.join(shown)}{rest}.")
