"""Raw SQL statements, with named parameters and typed rows.

Declare each at the top level of a store's module, where a test finds it and prepares it.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import starmap
from operator import itemgetter
from typing import Any, Generic, TypeVar

from sqlalchemy import DateTime, Table

RowT = TypeVar("RowT")
RawRows = Iterable[tuple[Any, ...]]

_PARAMETER = re.compile(r"%\((\w+)\)([sb])")
_PLAIN_TYPES = (bool, int, float, str, bytes)


class Statement:
    """SQL whose parameters are written `%(name)s`, or `%(name)b` to send one in binary."""

    def __init__(self, sql: str) -> None:
        # The driver gets positions, so that statements can be joined without a clash of names.
        self.sql = _PARAMETER.sub(r"%\2", sql)
        self._names = [name for name, _ in _PARAMETER.findall(sql)]
        self._distinct_names = frozenset(self._names)

    def bind(self, parameters: Mapping[str, object]) -> list[object]:
        """The values in the order in which `sql` takes them."""
        if parameters.keys() != self._distinct_names:
            raise TypeError(f"expected {sorted(self._distinct_names)}, got {sorted(parameters)}")
        return [parameters[name] for name in self._names]


class Query(Statement, Generic[RowT]):
    """A statement that gives rows of `row_type`, whose fields are matched to columns by name.

    `row_type` is a named tuple, a dataclass or a function. For one column it can be a plain type,
    such as `int`.
    """

    def __init__(self, row_type: Callable[..., RowT], sql: str) -> None:
        super().__init__(sql)
        self._row_type = row_type
        self.decode: Callable[[RawRows], Iterable[RowT]] | None = None

    def match_columns(self, columns: Sequence[str]) -> Callable[[RawRows], Iterable[RowT]]:
        """Sets `decode`. Names are matched once, so a row costs only its constructor."""
        row_type: Any = self._row_type
        decode: Callable[[RawRows], Iterable[RowT]]
        if row_type in _PLAIN_TYPES:
            fields = list(columns[:1])
            decode = partial(map, itemgetter(0))
        else:
            fields = field_names(row_type)
            if isinstance(row_type, type) and issubclass(row_type, tuple):
                decode = partial(map, partial(tuple.__new__, row_type))
            else:
                decode = partial(starmap, row_type)
        if sorted(fields) != sorted(columns):
            raise TypeError(f"{row_type} takes {fields}, but the query gives {list(columns)}")
        if fields == list(columns):
            self.decode = decode
        else:
            reorder = itemgetter(*map(columns.index, fields))
            self.decode = lambda rows: decode(map(reorder, rows))
        return self.decode


def field_names(row_type: Callable[..., object]) -> list[str]:
    return list(inspect.signature(row_type).parameters)


def columns_sql(table: Table, row_type: Callable[..., object]) -> str:
    """The table's columns for the fields of `row_type`, with times as seconds since the epoch."""
    return ", ".join(
        f"date_part('epoch', {table.name}.{name}) AS {name}"
        if isinstance(table.c[name].type, DateTime)
        else f"{table.name}.{name}"
        for name in field_names(row_type)
    )
