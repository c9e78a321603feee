"""The format strings of `squeue` and `sinfo`: `%.8j` after -o, and `Name:.8` after -O."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from slotwise.common.errors import InputError, printable, quoted
from slotwise.compat.options import Options, last_given

Row = TypeVar("Row")

_WIDTH_OF_NAMED_FIELDS = 20


class Field(NamedTuple, Generic[Row]):
    letter: str
    names: str
    """In lower case, with spaces between."""
    heading: str
    value: Callable[[Row], object]


class Column(NamedTuple, Generic[Row]):
    field: Field[Row]
    width: int | None
    """Zero is no padding, and None is as wide as the widest value."""
    is_right: bool
    suffix: str


class Format(NamedTuple, Generic[Row]):
    prefix: str
    columns: list[Column[Row]]

    def print(self, rows: Iterable[Row], *, has_headings: bool) -> None:
        lines = [[column.field.heading for column in self.columns]]
        lines += ([printable(str(one.field.value(row))) for one in self.columns] for row in rows)
        widths = [
            max(len(line[at]) for line in lines) if column.width is None else column.width
            for at, column in enumerate(self.columns)
        ]
        for line in lines if has_headings else lines[1:]:
            print(self.prefix + "".join(map(_cell, self.columns, line, widths)))


def _cell(column: Column[Row], text: str, width: int) -> str:
    cut = text[: width or None]
    return (cut.rjust(width) if column.is_right else cut.ljust(width)) + column.suffix


def read_format(options: Options, fields: Sequence[Field[Row]], default: str) -> Format[Row]:
    given = last_given(options, "--format", "--Format")
    text = options[given][-1] if given else default
    if given == "--Format":
        return Format("", [_named_column(item, fields) for item in text.split(",") if item])
    by_letter = {field.letter: field for field in fields if field.letter}
    if text == "%all":
        text = "|".join(f"%{letter}" for letter in by_letter)
    prefix, *items = text.split("%")
    columns = []
    for item in items:
        match = re.fullmatch(r"(\.?)-?(#|[0-9]{0,4})(.?)(.*)", item, re.DOTALL)
        if not match or match[3] not in by_letter:
            raise InputError(f"Invalid format specification: {quoted('%' + item)}")
        width = None if match[2] == "#" else int(match[2] or 0)
        columns.append(Column(by_letter[match[3]], width, bool(match[1]), match[4]))
    return Format(prefix, columns)


def _named_column(item: str, fields: Sequence[Field[Row]]) -> Column[Row]:
    name, colon, rest = item.partition(":")
    match = re.fullmatch(r"(\.?)([0-9]{0,4})(.*)", rest, re.DOTALL)
    field = next((one for one in fields if name.strip().lower() in one.names.split()), None)
    if not field or not match:
        raise InputError(f"Invalid format specification: {quoted(name)}")
    width = int(match[2] or 0) if colon else _WIDTH_OF_NAMED_FIELDS
    return Column(field, width, bool(match[1]), match[3])


def sorted_by(rows: list[Row], keys: str, fields: Sequence[Field[Row]]) -> list[Row]:
    """Sorts by letters such as `P,-t`. Numbers inside a value count as numbers."""
    for sign, letter in reversed(re.findall(r"([+-]?)([^,+-])", keys)):
        if not (field := next((one for one in fields if one.letter == letter), None)):
            raise InputError(f"Invalid sort specification: {quoted(letter)}")
        texts = {id(row): re.sub(r"[0-9]+", _padded, str(field.value(row))) for row in rows}
        rows = sorted(rows, key=lambda row: texts[id(row)], reverse=sign == "-")
    return rows


def _padded(number: re.Match[str]) -> str:
    return number[0].zfill(20)
