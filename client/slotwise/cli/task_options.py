"""Turns the options that were given to `run` or `submit` into fields of `TaskSpec`."""

import shlex
from typing import Any

from slotwise.client import SliceSpec
from slotwise.client.options import Dependencies
from slotwise.client.specs import OPTIONS, SLICE_OPTIONS
from slotwise.common.errors import InputError, quoted
from slotwise.v1.task_pb2 import Task

_OTHER_FIELDS = {
    "command": "the command",
    "task": "the task",
    "max_slots": "-n",
    "submit_dir": "the working directory",
}


def given_fields(given: dict[str, Any]) -> dict[str, Any]:
    fields = {}
    for name, option in OPTIONS.items():
        if name in given:
            value = option.from_command_line(given[name])
            # An empty `--queue "$Q"` counts as not given, so it overrides nothing in a task file.
            if value != "" or option.default != "":
                fields[name] = [_parse_slice(one) for one in value] if name == "slices" else value
    return fields


def option_name(field: str) -> str:
    """What users type for a field of `TaskSpec`, or of the API."""
    flags = (one.flags[-1] for one in OPTIONS.values() if field in (one.name, one.field))
    return _OTHER_FIELDS.get(field) or next(flags, f"--{field.replace('_', '-')}")


def dependency_key(task: Task, cause: str) -> str:
    """The field of `TaskSpec` that gave the dependency which a refusal names."""
    words = {word.strip("',") for word in cause.split()}
    named = [one for one in task.after if (one.id or one.name) in words] or list(task.after)
    kinds = [option for option in OPTIONS.values() if isinstance(option, Dependencies)]
    return next((kind.name for one in named for kind in kinds if kind.gives(one)), "after")


def _parse_slice(text: str) -> SliceSpec:
    import argparse

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name, option in SLICE_OPTIONS.items():
        action = {bool: "store_true", list: "append"}.get(option.typed_as, "store")
        parser.add_argument(*reversed(option.flags), dest=name, action=action, default=None)
    try:
        values, unknown = parser.parse_known_args(shlex.split(text))
    except (argparse.ArgumentError, ValueError) as error:
        raise InputError(f"--slice {quoted(text)}: {error}") from None
    if unknown:
        *most, last = map(option_name, SLICE_OPTIONS)
        raise InputError(f"--slice takes {', '.join(most)} and {last}, not {quoted(unknown[0])}")
    return SliceSpec(**{name: value for name, value in vars(values).items() if value is not None})
