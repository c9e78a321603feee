"""`--each FILE`: a task for each line."""

import dataclasses
from collections.abc import Iterator

from slotwise.client import TaskSpec
from slotwise.client.items import for_item
from slotwise.common.errors import InputError
from slotwise.terminal.textfiles import file_name, read_text, split_command

MAX_LIST_BYTES = 64 * 2**20
MAX_LINES = 1_000_000
MAX_LINE_BYTES = 100_000
"""Linux refuses an argument of more than 128 KiB."""


def read_list(path: str, template: TaskSpec) -> tuple[int, Iterator[TaskSpec]]:
    """How many tasks, and the tasks. Without a command in `template`, each line is a command."""
    lines: list[str] = []
    for number, untrimmed in enumerate(read_text(path, MAX_LIST_BYTES).split("\n"), 1):
        line = untrimmed.strip()
        if not line or (line.startswith("#") and not template.command):
            continue
        try:
            _check(line, len(lines), template)
        except InputError as error:
            raise InputError(f"{file_name(path)}: line {number}: {error}") from None
        lines.append(line)
    if not lines:
        raise InputError(f"{file_name(path)} has no lines to run")
    if template.command:
        return len(lines), (for_item(template, line) for line in lines)
    return len(lines), (dataclasses.replace(template, command=split_command(one)) for one in lines)


def _check(line: str, lines_before: int, template: TaskSpec) -> None:
    if lines_before >= MAX_LINES:
        raise InputError(f"the list is over the limit of {MAX_LINES:,} lines")
    if len(line.encode()) > MAX_LINE_BYTES:
        raise InputError(f"the line is over the limit of {MAX_LINE_BYTES:,} bytes")
    if not template.command and not split_command(line)[0]:
        raise InputError("the command is empty")
