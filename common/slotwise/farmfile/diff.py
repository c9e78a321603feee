"""The difference between two farm files, in lines for an operator to read."""

from collections.abc import Iterator

from pydantic import BaseModel

from slotwise.common.errors import printable
from slotwise.common.units import format_duration, parse_duration
from slotwise.farmfile.model import Farm


def diff_farms(old: Farm, new: Farm) -> list[str]:
    """`+` for what is added, `-` for what is removed, `~` for what changes. Empty if equal."""
    return [printable(line) for line in _differences("", old, new)]


def _differences(path: str, old: object, new: object) -> Iterator[str]:
    if old == new:
        return
    if old is None:
        yield f"+ {path}: {_show(path, new)}"
    elif new is None:
        yield f"- {path}: {_show(path, old)}"
    elif isinstance(old, BaseModel | dict) and isinstance(new, BaseModel | dict):
        before, after = dict(old), dict(new)
        for key in before | after:
            yield from _differences(
                f"{path}.{key}" if path else key, before.get(key), after.get(key)
            )
    else:
        yield f"~ {path}: {_show(path, old)} -> {_show(path, new)}"


def _show(path: str, value: object) -> str:
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        value = {
            key: item
            for key, item in value
            if item != fields[key].get_default(call_default_factory=True)
        }
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_show(key, item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple):
        return f"[{', '.join(value)}]"
    if isinstance(value, float):
        # Every float in a farm but a weight is a duration.
        short = format_duration(value)
        if path.endswith("weight"):
            return f"{value:.15g}"
        return short if parse_duration(short) == value else f"{value:.15g}s"
    return str(value).lower() if isinstance(value, bool) else str(value) or '""'
