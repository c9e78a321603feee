"""What commands print: data on stdout as tables or JSON, and messages on stderr."""

import functools
import itertools
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from slotwise.common.errors import printable

if TYPE_CHECKING:
    from google.protobuf.message import Message
    from google.protobuf.timestamp_pb2 import Timestamp

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_ROWS_THAT_SET_WIDTHS = 1000


def say(message: str) -> None:
    """Prints one line on stderr, for the person at the terminal."""
    print(printable(message), file=sys.stderr, flush=True)


def to_json(message: "Message") -> dict[str, Any]:
    """Every field under its own name: times in RFC 3339, durations in seconds, unset as None."""
    fields = {name: make() for name, make in _unset_values(message.DESCRIPTOR)}
    for field, value in message.ListFields():
        if not field.is_repeated:
            fields[field.name] = _json_value(field, value)
        elif _is_map(field):
            assert field.message_type
            item = field.message_type.fields_by_name["value"]
            fields[field.name] = {key: _json_value(item, value[key]) for key in sorted(value)}
        else:
            fields[field.name] = [_json_value(field, item) for item in value]
    return fields


@functools.cache
def _unset_values(descriptor: Any) -> list[tuple[str, Callable[[], Any]]]:
    def maker(field: Any) -> Callable[[], Any]:
        if field.is_repeated:
            return dict if _is_map(field) else list
        value = None if field.has_presence else _json_value(field, field.default_value)
        return lambda: value

    return [(field.name, maker(field)) for field in descriptor.fields]


def _is_map(field: Any) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def _json_value(field: Any, value: Any) -> Any:
    if field.enum_type:
        known = field.enum_type.values_by_number.get(value)
        return value if not known else None if known.name.endswith("_UNSPECIFIED") else known.name
    if not field.message_type:
        return value
    match field.message_type.full_name:
        case "google.protobuf.Timestamp":
            return value.ToJsonString()
        case "google.protobuf.Duration":
            return value.seconds + value.nanos / 1e9 if value.nanos else value.seconds
    return to_json(value)


def print_json(data: object) -> None:
    """Prints plain data, in which protobuf messages may stand anywhere."""
    print(json.dumps(data, indent=2, default=to_json))


def print_json_list(items: Iterable[object]) -> None:
    """Prints a list with one item on each line, without holding it all."""
    opening = "["
    for item in items:
        sys.stdout.write(f"{opening}\n{json.dumps(item, default=to_json)}")
        opening = ","
    print("[]" if opening == "[" else "\n]")


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], *, has_headings: bool = True
) -> None:
    """Aligned columns of plain text. Rows are printed as they come, so any number will do."""
    lines = ([printable(str(cell)) for cell in row] for row in itertools.chain([headings], rows))
    first = list(itertools.islice(lines, _ROWS_THAT_SET_WIDTHS))
    widths = [max(map(len, column)) for column in zip(*first, strict=True)]
    for line in itertools.chain(first if has_headings else first[1:], lines):
        sys.stdout.write("  ".join(map(str.ljust, line, widths)).rstrip() + "\n")


def print_fields(fields: Iterable[tuple[str, object]], indent: str = "") -> None:
    """A label and its value on each line. Those whose value is None or empty are left out."""
    shown = [(label, str(value)) for label, value in fields if value not in (None, "")]
    width = max((len(label) for label, _ in shown), default=0)
    for label, value in shown:
        print(printable(f"{indent}{label:{width}}  {value}"))


def local_time(time: "Timestamp") -> datetime:
    return time.ToDatetime(UTC).astimezone()


def format_time(time: "Timestamp") -> str:
    """The time in the local zone, or nothing if it is unset."""
    return f"{local_time(time):%Y-%m-%d %H:%M:%S}" if time.seconds else ""
