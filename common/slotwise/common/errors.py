"""The errors that bad input raises, and the pieces their messages are made of."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Something a user gave is wrong. The message is fit to show them."""


class FieldError(InputError):
    """A check across a whole document failed; `path` leads to the key at fault."""

    def __init__(self, message: str, *path: str | int) -> None:
        super().__init__(message)
        self.path = path


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Puts the name of a file, a line or an option before an error about what it holds."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def printable(text: str) -> str:
    """The text with `?` for each character that could steer a terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else "?" for character in text)


def quoted(value: object, max_length: int = 60) -> str:
    """A user's value, short and safe enough to put in a message."""
    text = str(value)
    return f"'{printable(text[:max_length])}{'...' if len(text) > max_length else ''}'"


def did_you_mean(name: str, known: Iterable[str], *, cutoff: float = 0.6) -> str:
    """`; did you mean 'x'?` for the nearest known name, or nothing if none is near."""
    import difflib

    by_lower_case = {candidate.lower(): candidate for candidate in sorted(known)}
    nearest = difflib.get_close_matches(name[:100].lower(), by_lower_case, n=1, cutoff=cutoff)
    return f"; did you mean {quoted(by_lower_case[nearest[0]])}?" if nearest else ""
