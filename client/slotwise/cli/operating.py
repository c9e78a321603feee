"""What the operators' commands share."""

from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

import typer
from google.protobuf.duration_pb2 import Duration

from slotwise.common.times import to_duration
from slotwise.common.units import format_amount, parse_duration

PoolOption = Annotated[str, typer.Option(envvar="SLOTWISE_POOL", help="The pool.")]

PAGE_SIZE = 1000


def duration(text: str | None) -> Duration | None:
    return None if text is None else to_duration(parse_duration(text))


def pages(call: Callable[[Any], Any], request: Any) -> Iterator[Any]:
    """Every reply of a listing."""
    request.page_size = PAGE_SIZE
    while True:
        reply = call(request)
        yield reply
        if not reply.next_page_token:
            return
        request.page_token = reply.next_page_token


def format_amounts(amounts: Mapping[str, int]) -> str:
    """The amounts as text, such as `slots=4 mem=2G`."""
    names = sorted(amounts, key=lambda name: (name != "slots", name))
    return " ".join(f"{name}={format_amount(name, amounts[name])}" for name in names) or "-"


def chosen_pool(context: typer.Context, pool: str) -> str:
    """The pool of a subcommand, whether `--pool` came before its name or after."""
    source = context.get_parameter_source("pool")
    if context.parent and not (source and source.name == "COMMANDLINE"):
        return str(context.parent.params["pool"])
    return pool
