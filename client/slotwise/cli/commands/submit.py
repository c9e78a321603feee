"""`slotwise submit` and `slotwise run`."""

import itertools
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import typer

from slotwise.cli.quick import TaskCommand
from slotwise.cli.task_options import dependency_key, given_fields, option_name
from slotwise.client import Client, SlotwiseError, Task, TaskSpec
from slotwise.client.options import Switch, Text
from slotwise.client.retries import is_transient
from slotwise.client.specs import FLOW, OPTIONS, to_message
from slotwise.client.submitting import MAX_BATCH_BYTES, MAX_BATCH_TASKS, new_request_id
from slotwise.common.errors import FieldError, InputError, quoted
from slotwise.terminal.connect import connect
from slotwise.terminal.failures import NO_EXIT_CODE, report_failure
from slotwise.terminal.output import print_json, print_json_list, say

# These say how tasks are submitted, and are no part of any task.
_REQUEST_ID = Text(None, "KEY", "The same key gives the same task, not a second.")
_EACH = Text(FLOW, "FILE", "A task for each line, which replaces {} or is appended.")
_FILE = Text(FLOW, "FILE", "A task, or a graph of them, in YAML or JSON.", flags="--file -f")
_JSON = Switch(None, "Print JSON.").named("json")
_STDIN_NAMES = {"-", "/dev/stdin"}
_OPTIONS = [
    *OPTIONS.values(),
    *(_REQUEST_ID.named("request_id"), _EACH.named("each"), _FILE.named("file")),
]


@dataclass(frozen=True)
class _Work:
    """The tasks that one command line asks for."""

    specs: Iterator[TaskSpec]
    count: int
    request_id: str
    is_file: bool = False
    is_list: bool = False
    """The tasks are independent, so they need not fit in one call."""
    is_interactive: bool = False


def _submit(options: dict[str, Any]) -> None:
    """Submit a command and print its id. With --each or --file, print one id on each line."""
    work = _read(options)
    if work.is_interactive:
        raise InputError("an interactive task needs a client to stay with it; use `slotwise run`")
    with connect(start_local_farm=True) as client:
        tasks = _store(client, work, _prepare(client, work))
        if "json" not in options:
            sys.stdout.writelines(f"{task.id}\n" for task in tasks)
        elif work.count > 1 or work.is_list:
            print_json_list({"id": task.id, "name": task.name} for task in tasks)
        else:
            from slotwise.terminal.describe import task_json

            print_json(task_json(next(tasks)))


def _run(options: dict[str, Any]) -> None:
    """Run a command, show its output, and exit with its code, or 125 if it gave none.

    Ctrl-C cancels it. Of many tasks, the output comes one task at a time, in order, and the exit
    code is that of the first that failed.
    """
    from slotwise.terminal.attached import attend
    from slotwise.terminal.interactive import say_if_stdin_is_unread

    try:
        work = _read(options)
        if work.is_interactive and work.count != 1:
            raise InputError("there is one stdin, so an interactive task must be the only one")
        if not (work.is_interactive or _STDIN_NAMES & {options.get("each"), options.get("file")}):
            say_if_stdin_is_unread()
        with connect(start_local_farm=True) as client:
            batches = list(_prepare(client, work))
            code = attend(client, lambda: list(_store(client, work, iter(batches))))
    except (InputError, SlotwiseError, OSError, UnicodeEncodeError) as error:
        if isinstance(error, BrokenPipeError):
            raise
        report_failure(error)
        code = None
    raise typer.Exit(NO_EXIT_CODE if code is None else code)


submit = TaskCommand(_submit, [*_OPTIONS, _JSON])
run = TaskCommand(_run, _OPTIONS)


def _read(options: dict[str, Any]) -> _Work:
    """Checks all that can be checked without the server."""
    given = given_fields(options)
    command = options.get("command", [])
    request_id = options.get("request_id") or new_request_id()
    try:
        to_message(TaskSpec(command or ["any"], **given))
    except FieldError as error:
        raise InputError(f"{option_name(str(error.path[0]))}: {error}") from None
    is_interactive = "interactive" in given or "tty" in given
    if "file" in options:
        from slotwise.cli.taskfile import read_task_file

        if command or "each" in options:
            raise InputError("--file names its own commands, so give no command and no --each")
        specs = read_task_file(options["file"], given)
        is_interactive = any(spec.interactive or spec.tty for spec in specs)
        return _Work(
            iter(specs), len(specs), request_id, is_file=True, is_interactive=is_interactive
        )
    if "each" in options:
        from slotwise.cli.each import read_list

        count, listed = read_list(options["each"], TaskSpec(command, **given))
        return _Work(listed, count, request_id, is_list=True, is_interactive=is_interactive)
    if not command:
        raise InputError("there is no command; put it after --, as in `slotwise run -- echo hi`")
    return _Work(iter([TaskSpec(command, **given)]), 1, request_id, is_interactive=is_interactive)


def _prepare(client: Client, work: _Work) -> Iterator[list[Task]]:
    """The messages, in batches that are each stored whole or not at all."""
    if not work.is_list:
        yield client.prepare(work.specs)
        return
    while messages := client.prepare(itertools.islice(work.specs, MAX_BATCH_TASKS)):
        size = max(1, MAX_BATCH_BYTES // max(message.ByteSize() for message in messages))
        yield from (messages[start : start + size] for start in range(0, len(messages), size))


def _store(client: Client, work: _Work, batches: Iterator[list[Task]]) -> Iterator[Task]:
    """Stores the tasks, and yields them with their ids. A repeat stores nothing more."""
    stored = 0
    batch: list[Task] = []
    try:
        for batch in batches:
            if work.count == 1:
                batch = [client.enqueue(batch[0], request_id=work.request_id)]
                for note in batch[0].notes:
                    say(note)
                yield batch[0]
            else:
                ids = client.submit_graph(batch, request_id=f"{work.request_id}/{stored}")
                for task_id, task in zip(ids, batch, strict=True):
                    yield Task(id=task_id, name=task.name, array=task.array)
            stored += len(batch)
    except SlotwiseError as error:
        cause = _in_users_words(error, work, batch, stored)
        if stored or is_transient(error):
            again = (
                f"To go on without submitting anything twice, add --request-id {work.request_id}"
            )
            raise InputError(f"{cause}\n{again}") from None
        if error.field:
            raise InputError(cause) from None
        raise


def _in_users_words(error: SlotwiseError, work: _Work, batch: list[Task], stored: int) -> str:
    """The server's refusal, with the option or key that was typed in place of the API's field."""
    place = re.fullmatch(r"(?:requests\[(\d+)\]\.)?(?:\S+\.)?(\w+)", error.field or "")
    if not place or place[2] == "requests":
        return error.cause
    field = place[2]
    if field == "after" and batch:
        field = dependency_key(batch[int(place[1] or 0)], error.cause)
    field = field if work.is_file else option_name(field)
    if place[1] is None:
        return f"{field}: {error.cause}"
    name, number = batch[int(place[1])].name, stored + int(place[1]) + 1
    return f"{quoted(name) if name else f'entry {number}'}: {field}: {error.cause}"
