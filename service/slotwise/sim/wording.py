"""Counts and lists of names, as parts of sentences."""

from collections.abc import Sequence

_MOST_NAMED = 5


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str]) -> str:
    """The first few of some names, such as `a, b and c`."""
    shown = list(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        shown.append(f"{len(names) - _MOST_NAMED:,} more")
    return " and ".join(filter(None, (", ".join(shown[:-1]), shown[-1])))
