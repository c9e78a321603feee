"""Staying with tasks until they end, as `slotwise run` does."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from slotwise.client import Client, SlotwiseError, Task, has_ended, succeeded, task_filter
from slotwise.client.tasks import is_array
from slotwise.common.scratch import by_folder
from slotwise.terminal.console import own_terminal
from slotwise.terminal.describe import detail, outcome, some_of
from slotwise.terminal.interactive import converse, pass_stdin
from slotwise.terminal.notices import say_notices
from slotwise.terminal.output import say
from slotwise.terminal.streams import copy_output, ids_with_output

_PATIENCE_SECONDS = 3


def attend(client: Client, store: Callable[[], list[Task]]) -> int | None:
    """Stores tasks and shows their output. Returns the exit code, if there is one."""
    # The relay outlasts a cancel, or the task would end as if it had broken.
    with ExitStack() as relays, cancelled_if_interrupted(client, store) as tasks:
        with _explaining_a_long_wait(client, tasks[0].id):
            if tasks[0].interactive or tasks[0].tty:
                _give_input(client, tasks[0], relays)
            for task in tasks:
                for task_id in ids_with_output(client, task, follow=True):
                    _show_every_attempt(client, task_id)
        ended = client.wait_all([task.id for task in tasks])
    say_notices(client, ended)
    for task in ended:
        _report(task, is_alone=len(ended) == 1)
    failed = next((task for task in ended if not succeeded(task)), None)
    return exit_code(client, failed) if failed else 0


def _give_input(client: Client, task: Task, relays: ExitStack) -> None:
    """Lends the command this terminal until it exits, or starts to send it stdin."""
    if relay := client.attach(task.id, terminal=own_terminal() if task.tty else None):
        relays.enter_context(relay)
        if task.tty:
            converse(relay, passes_stdin=True, tty=True)
        else:
            pass_stdin(relay)


def exit_code(client: Client, failed: Task) -> int | None:
    if is_array(failed):
        elements = client.list_tasks(task_filter(array=failed.id))
        failed = next((element for element in elements if not succeeded(element)), failed)
    # A command that was stopped can still exit 0, and that must not pass for success.
    return failed.exit_code or None


@contextmanager
def cancelled_if_interrupted(
    client: Client, store: Callable[[], list[Task]]
) -> Iterator[list[Task]]:
    """Stores tasks, and cancels them if the block is interrupted.

    `store` must be safe to repeat, since that is how the ids are found if it is itself interrupted.
    """
    tasks: list[Task] = []
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        tasks = store()
        yield tasks
    except (KeyboardInterrupt, BrokenPipeError) as cause:
        # Last first, or the end of one would start a task that waits for it.
        ids = [task.id for task in reversed(tasks or store())]
        for task_id in ids:
            client.cancel(task_id)
        if isinstance(cause, KeyboardInterrupt):
            what = f"task {ids[0]}" if len(ids) == 1 else f"{len(ids):,} tasks"
            say(f"Cancelled {what}. Waiting for it to stop; Ctrl-C again leaves at once.")
            client.wait_all(ids)
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)


def _show_every_attempt(client: Client, task_id: str) -> None:
    """Copies each attempt's output in turn, since the first may be over before we look."""
    number = 1
    while True:
        try:
            copy_output(client.stream_output(task_id, attempt=number))
        except SlotwiseError as error:
            # The task ended without making this attempt.
            if error.field != "attempt":
                raise
        task = client.get(task_id, outlast_outages=True)
        if has_ended(task) and len(task.attempts) <= number:
            return
        number += 1


@contextmanager
def _explaining_a_long_wait(client: Client, task_id: str) -> Iterator[None]:
    def explain() -> None:
        with suppress(SlotwiseError, RuntimeError):
            task = client.get(task_id)
            if task.state in (Task.WAITING, Task.PENDING):
                say(f"Task {task_id} has not started yet. {detail(task)}")

    timer = threading.Timer(_PATIENCE_SECONDS, explain)
    timer.daemon = True
    if sys.stderr.isatty():
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def say_where_it_ran(task: Task) -> None:
    """Names the task's scratch directory, if it ran in one."""
    if task.attempts and (last := task.attempts[-1]).scratch_dir:
        say(f"Task {task.id} ran on {last.bot}, in the scratch directory {last.scratch_dir}")


def _report(task: Task, *, is_alone: bool) -> None:
    """Says only what the command's own output and exit code do not."""
    if task.attempts and is_alone:
        say_where_it_ran(task)
        if source := task.attempts[-1].reused_from:
            say(f"Task {task.id} ran nothing: it reused the result of task {source}.")
        if collected := task.attempts[-1].collected:
            folders = some_of(sorted(filter(None, by_folder(collected))))
            where = f", into the folders {folders}" if folders else ""
            say(f"`slotwise fetch {task.id}` downloads the files that it collected{where}.")
    speaks_for_itself = is_alone and task.state == Task.FAILED and task.exit_code
    if not succeeded(task) and (task.message or not speaks_for_itself):
        say(outcome(task))
    if is_alone and task.state == Task.NO_RESOURCE:
        say("`slotwise bots` shows each bot's dimensions, and --wait-for-capacity waits for one.")
