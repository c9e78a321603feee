"""`slotwise wait`."""

import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from slotwise.cli.options import IdsArgument, read_ids
from slotwise.client import Task, has_ended, succeeded
from slotwise.common.units import parse_duration
from slotwise.terminal.connect import connect
from slotwise.terminal.describe import outcome, task_json
from slotwise.terminal.notices import say_notices
from slotwise.terminal.output import JsonOption, print_json_list, say

TIMED_OUT = 124
_FAILURES_SHOWN = 20


def wait(
    ids: IdsArgument,
    timeout: Annotated[
        str | None, typer.Option(metavar="10m", help="Exit 124 after this long. The tasks go on.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Wait for tasks to end. Exits 0 only if all of them succeeded."""
    ids = read_ids(ids)
    seconds = None if timeout is None else parse_duration(timeout)
    with connect() as client:
        news = client.watch(ids, timeout=seconds)
        try:
            latest = {
                task.id: task for task in (_with_bar(news, ids) if sys.stderr.isatty() else news)
            }
        except TimeoutError:
            say(f"Not every task had ended after {timeout}.")
            raise typer.Exit(TIMED_OUT) from None
        tasks = [latest[task_id] for task_id in ids]
        say_notices(client, latest.values())
    if as_json:
        print_json_list(map(task_json, tasks))
    failed = [task for task in tasks if not succeeded(task)]
    for task in failed[:_FAILURES_SHOWN]:
        say(outcome(task))
    if len(failed) > _FAILURES_SHOWN:
        say(f"In all, {len(failed):,} of {len(tasks):,} tasks did not succeed.")
    raise typer.Exit(1 if failed else 0)


def _counts(task: Task) -> tuple[int, int, int]:
    """How many of its elements there are, how many have ended, and how many of those badly."""
    if not task.array_counts:
        return 1, has_ended(task), has_ended(task) and not succeeded(task)
    counts = task.array_counts
    ended = sum(count for name, count in counts.items() if Task.State.Value(name) >= Task.SUCCEEDED)
    return sum(counts.values()), ended, ended - counts.get("SUCCEEDED", 0)


def _with_bar(news: Iterator[Task], ids: list[str]) -> Iterator[Task]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"
    known = dict.fromkeys(ids, (1, 0, 0))
    totals = [len(ids), 0, 0]
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        bar = progress.add_task("", total=len(ids))
        for task in news:
            before, known[task.id] = known[task.id], _counts(task)
            totals = [
                so_far + new - old
                for so_far, new, old in zip(totals, known[task.id], before, strict=True)
            ]
            size, ended, failed = totals
            note = f"[red]{failed:,} did not succeed" if failed else ""
            progress.update(bar, total=size, completed=ended, description=note)
            yield task
