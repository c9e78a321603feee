"""The options of `run` and `submit`, and the tasks that they describe."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from slotwise.client import SliceSpec, TaskSpec
from slotwise.client.following import canonical_id
from slotwise.common.errors import InputError, quoted

_PLACE, _LIMIT, _FLOW, _WORLD = "Where it runs", "Limits", "Many tasks", "Environment and files"

_OPTION_NAMES = {
    "command": "the command",
    "task": "the task",
    "slices": "--slice",
    "tags": "--tag",
    "slots": "-n",
    "max_slots": "-n",
    "request": "-R",
    "dimensions": "-d",
    "queue": "-q",
    "inputs": "--input",
    "stdout_file": "--output",
    "stderr_file": "--error",
    "mem_limit_mib": "--mem-limit",
    "submit_dir": "the working directory",
}

Many = list[str] | None


def _option(panel: str | None, names: str, metavar: str | None, text: str) -> Any:
    return typer.Option(
        *names.split(), metavar=metavar, help=text, rich_help_panel=panel, show_default=False
    )


# fmt: off
@dataclass(frozen=True)
class TaskOptions:
    command: Annotated[Many, typer.Argument(
        metavar="-- CMD", help="The program and its arguments. No shell reads them.")] = None
    name: Annotated[str, _option(None, "--name", "NAME", "A name to list it by.")] = ""
    tags: Annotated[Many, _option(None, "--tag", "TAG", "A tag to filter by; repeatable.")] = None
    request_id: Annotated[str, _option(
        None, "--request-id", "KEY", "The same key gives the same task, not a second.")] = ""

    slots: Annotated[str | None, _option(
        _PLACE, "--slots -n", "N[,MAX]", "Slots, or the least and the most.")] = None
    request: Annotated[Many, _option(
        _PLACE, "--request -R", "REQUEST", "Such as `rusage[mem=4G]`; repeatable.")] = None
    dimensions: Annotated[Many, _option(
        _PLACE, "--dimension -d", "KEY=VALUE", "A label the bot must have; repeatable.")] = None
    queue: Annotated[str, _option(_PLACE, "--queue -q", "QUEUE", "The queue.")] = ""
    namespace: Annotated[str, _option(_PLACE, "--namespace", "NAME", "The namespace.")] = ""
    pool: Annotated[str, _option(_PLACE, "--pool", "NAME", "The pool; or SLOTWISE_POOL.")] = ""
    priority: Annotated[int | None, _option(
        _PLACE, "--priority", "N", "Lower is sooner. The default is 100.")] = None
    launch: Annotated[str, _option(
        _PLACE, "--launch", "first|all", "On which of its hosts the command runs.")] = ""
    exclusive: Annotated[bool, _option(
        _PLACE, "--exclusive", None, "Share no host with another task.")] = False
    wait_for_capacity: Annotated[bool, _option(
        _PLACE, "--wait-for-capacity", None, "Wait even if no such bot is online.")] = False
    slices: Annotated[Many, _option(
        _PLACE, "--slice", "OPTIONS",
        "One way to place it, such as `'-d cache=warm --expire 30s'`; tried in order.")] = None

    time_limit: Annotated[str | None, _option(
        _LIMIT, "--time-limit", "1h30m", "Stop the command after this long.")] = None
    grace: Annotated[str | None, _option(
        _LIMIT, "--grace", "30s", "The time between SIGTERM and SIGKILL.")] = None
    expire: Annotated[str | None, _option(
        _LIMIT, "--expire", "10m", "Give up if it has not started by then.")] = None
    mem_limit: Annotated[str | None, _option(
        _LIMIT, "--mem-limit", "16G", "Kill it if it uses more memory.")] = None
    retries: Annotated[int, _option(
        _LIMIT, "--retries", "N", "Further attempts after a failure.")] = 0
    no_rerun: Annotated[bool, _option(
        _LIMIT, "--no-rerun", None, "Once started, never queue it again, even if evicted.")] = False

    array: Annotated[str | None, _option(
        _FLOW, "--array", "1-100%10", "A task for each index; % caps how many run at once.")] = None
    each: Annotated[str | None, _option(
        _FLOW, "--each", "FILE", "A task for each line, which replaces {} or is appended.")] = None
    file: Annotated[str | None, _option(
        _FLOW, "--file -f", "FILE", "A task, or a graph of them, in YAML or JSON.")] = None
    after: Annotated[Many, _option(_FLOW, "--after", "ID", "Start once it has succeeded.")] = None
    after_any: Annotated[Many, _option(
        _FLOW, "--after-any", "ID", "Start once it has ended, in any way.")] = None
    after_failure: Annotated[Many, _option(
        _FLOW, "--after-failure", "ID", "Start once it has ended without success.")] = None
    hold: Annotated[bool, _option(_FLOW, "--hold", None, "Wait for `slotwise release`.")] = False

    env: Annotated[Many, _option(
        _WORLD, "--env", "KEY[=VALUE]", "Set a variable, or pass yours on; repeatable.")] = None
    cwd: Annotated[str, _option(_WORLD, "--cwd", "DIR", "Run here; the bot must have it.")] = ""
    inputs: Annotated[Many, _option(
        _WORLD, "--input", "PATH", "Ship a file or folder to a scratch directory.")] = None
    collect: Annotated[Many, _option(
        _WORLD, "--collect", "GLOB", "Keep these files for `slotwise fetch`.")] = None
    output: Annotated[str, _option(
        _WORLD, "--output", "PATH", "Also write stdout here; %J is the id, %I the index.")] = ""
    error: Annotated[str, _option(_WORLD, "--error", "PATH", "Also write stderr here.")] = ""
    merge_streams: Annotated[bool, _option(
        _WORLD, "--merge-streams", None, "Send stderr to stdout, in the order written.")] = False
# fmt: on


def given_fields(options: TaskOptions) -> dict[str, Any]:
    """The fields of `TaskSpec` that the options set."""
    unset = vars(TaskOptions())
    given = {
        name: value
        for name, value in vars(options).items()
        if value != unset[name] and name in TaskSpec.__dataclass_fields__ and name != "command"
    }
    if options.array == "":
        raise InputError("--array: it is empty")
    if "env" in given:
        given["env"] = _environment(given["env"])
    if "slices" in given:
        given["slices"] = [_parse_slice(text) for text in given["slices"]]
    for name in given.keys() & {"after", "after_any", "after_failure"}:
        given[name] = [canonical_id(one) for ids in given[name] for one in _split_ids(ids)]
    return given


def _split_ids(text: str) -> list[str]:
    # A failed `$(slotwise submit ...)` gives an empty value, which stays to be refused.
    return text.replace(",", " ").split() or [text]


def option_name(field: str) -> str:
    """For a field of `TaskSpec`, or of the message."""
    return _OPTION_NAMES.get(field, f"--{field.replace('_', '-')}")


def _environment(settings: Sequence[str]) -> Mapping[str, str]:
    env = {}
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not equals and key not in os.environ:
            raise InputError(f"--env: {quoted(key)} is not set here; write KEY=VALUE")
        env[key] = value if equals else os.environ[key]
    return env


def _parse_slice(text: str) -> SliceSpec:
    import argparse

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-n", "--slots")
    parser.add_argument("-R", "--request", action="append", default=[])
    parser.add_argument("-d", "--dimension", dest="dimensions", action="append", default=[])
    parser.add_argument("--expire")
    parser.add_argument("--wait-for-capacity", action="store_true", default=None)
    try:
        values, unknown = parser.parse_known_args(shlex.split(text))
    except (argparse.ArgumentError, ValueError) as error:
        raise InputError(f"--slice {quoted(text)}: {error}") from None
    if unknown:
        raise InputError(
            f"--slice takes -n, -R, -d, --expire and --wait-for-capacity, not {quoted(unknown[0])}"
        )
    return SliceSpec(**vars(values))
