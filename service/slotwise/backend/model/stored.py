"""Fields that report their own changes, so that no rule has to remember to save a record."""

from collections.abc import Callable
from typing import Any, TypeVar

Record = TypeVar("Record")


class _StoredField:
    """A descriptor that watches assignments. It has no `__get__`, so reads stay plain."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __set__(self, record: Any, value: object) -> None:
        values = record.__dict__
        old = values.setdefault(self._name, value)
        if old is value:
            return
        values[self._name] = value
        if old != value:
            record.note_change()


def stored_fields(*names: str) -> Callable[[type[Record]], type[Record]]:
    """Makes a dataclass call its `note_change` whenever one of these fields gets a new value.

    The value that the constructor sets is no change. A change inside a value is not seen, so
    replace a message rather than alter it.
    """

    def watch(record_type: type[Record]) -> type[Record]:
        for name in names:
            setattr(record_type, name, _StoredField(name))
        return record_type

    return watch
