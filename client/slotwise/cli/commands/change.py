"""The commands that change unfinished tasks, from `cancel` to `requeue`."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer

from slotwise.cli.options import Filters, IdsArgument, expand_options, for_each_id, read_ids
from slotwise.client import Client, Task
from slotwise.common.errors import InputError
from slotwise.common.signals import signal_name
from slotwise.terminal.connect import connect
from slotwise.terminal.describe import task_json
from slotwise.terminal.output import JsonOption, print_json, print_json_list, say


@expand_options
def cancel(
    filters: Filters,
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="ID", help="Tasks, arrays or elements.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="All of your own tasks.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Kill at once, with no grace.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Cancel tasks by id, or all that match the filters. With both, those elements of an array."""
    if ids and not filters.any_given():
        _change_each(ids, partial(Client.cancel, force=force), "Cancelled", as_json)
        return
    if not filters.any_given() and not everything:
        raise InputError("say what to cancel: ids, filters such as --tag, or --all")
    matches = [filters.message(array) for array in (read_ids(ids) if ids else [""])]
    with connect() as client:
        if everything and not filters.user:
            user = client.user_name()
            for where in matches:
                where.user = user
        count = sum(client.cancel_matching(where, force=force) for where in matches)
    if as_json:
        print_json({"cancelled": count})
    else:
        say(f"Cancelled {count:,} {'task' if count == 1 else 'tasks'}.")


def hold(ids: IdsArgument, as_json: JsonOption = False) -> None:
    """Keep tasks from starting until they are released. What already runs goes on."""
    _change_each(ids, Client.hold, "Held", as_json)


def release(ids: IdsArgument, as_json: JsonOption = False) -> None:
    """Let held tasks start."""
    _change_each(ids, Client.release, "Released", as_json)


def move(
    ids: IdsArgument,
    queue: Annotated[
        str, typer.Option("--queue", "-q", metavar="QUEUE", help="Its new queue.")
    ] = "",
    priority: Annotated[int | None, typer.Option(metavar="N", help="Lower is sooner.")] = None,
    time_limit: Annotated[
        str | None, typer.Option(metavar="8h", help="The whole limit, with the time already run.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Change tasks' time limit, or the queue or priority of those that have not started."""
    if not queue and priority is None and time_limit is None:
        raise InputError("say where to: --queue, --priority or --time-limit")

    def change(client: Client, task_id: str) -> Task:
        return client.move(task_id, queue=queue, priority=priority, time_limit=time_limit)

    _change_each(ids, change, "Moved", as_json)


def signal(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="ID... NAME", help="Tasks, then a signal such as USR1, SIGHUP or 15."
        ),
    ],
    first: Annotated[
        bool, typer.Option("--first", help="Only to the command's first process on each host.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Send a signal to every process of running tasks."""
    *ids, name = words
    if not ids:
        raise InputError("give a task and then a signal, as in `slotwise signal 12 USR1`")
    name = signal_name(name)
    send = partial(Client.signal, name=name, first_process_only=first)
    _change_each(ids, send, f"Sent {name} to", as_json)


def suspend(ids: IdsArgument, as_json: JsonOption = False) -> None:
    """Stop running tasks' processes and time limits. They keep all that they hold."""
    _change_each(ids, Client.suspend, "Suspended", as_json)


def resume(ids: IdsArgument, as_json: JsonOption = False) -> None:
    """Let suspended tasks go on."""
    _change_each(ids, Client.resume, "Resumed", as_json)


def requeue(
    ids: IdsArgument,
    hold: Annotated[bool, typer.Option("--hold", help="Then wait for `slotwise release`.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Stop running tasks as an eviction does, and queue them again. That spends no retry."""
    _change_each(ids, partial(Client.requeue, hold=hold), "Requeued", as_json)


def _change_each(
    arguments: list[str], change: Callable[[Client, str], Task], done: str, as_json: bool
) -> None:
    ids = read_ids(arguments)
    changed = []
    with connect() as client:
        for _, task in for_each_id(ids, partial(change, client)):
            changed.append(task)
            if not as_json:
                say(" ".join(task.notes) or f"{done} task {task.id}.")
    if as_json:
        print_json_list(map(task_json, changed))
    raise typer.Exit(0 if len(changed) == len(ids) else 1)
