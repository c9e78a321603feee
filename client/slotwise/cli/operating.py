"""What the operators' commands share."""

from collections.abc import Mapping
from typing import Annotated

import typer
from google.protobuf.duration_pb2 import Duration

from slotwise.common.times import to_duration
from slotwise.common.units import format_amount, format_duration, parse_duration
from slotwise.terminal.output import format_time
from slotwise.v1.pools_pb2 import MaintenanceWindow

PoolOption = Annotated[str, typer.Option(envvar="SLOTWISE_POOL", help="The pool.")]


def duration(text: str | None) -> Duration | None:
    return None if text is None else to_duration(parse_duration(text))


def format_amounts(amounts: Mapping[str, float]) -> str:
    """The amounts as text, such as `slots=4 mem=2G`."""
    names = sorted(amounts, key=lambda name: (name != "slots", name))
    return " ".join(f"{name}={format_amount(name, amounts[name])}" for name in names) or "-"


def describe_window(window: MaintenanceWindow) -> str:
    length = f"for {format_duration(window.duration.ToMilliseconds() / 1000)}"
    return (
        f"maintenance from {format_time(window.start_time) or 'now'} "
        + (length if window.HasField("duration") else "until undrained")
        + (f" ({window.reason})" if window.reason else "")
    )


def chosen_pool(context: typer.Context, pool: str) -> str:
    """The pool of a subcommand, whether `--pool` came before its name or after."""
    source = context.get_parameter_source("pool")
    if context.parent and not (source and source.name == "COMMANDLINE"):
        return str(context.parent.params["pool"])
    return pool


def wants_json(context: typer.Context, *, json: bool) -> bool:
    """Whether a subcommand got `--json`, before its name or after."""
    return json or bool(context.parent and context.parent.params.get("json"))
