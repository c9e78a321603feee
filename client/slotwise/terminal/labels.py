"""Putting each rank's number before its lines."""

from collections.abc import Iterable, Iterator

from slotwise.client import Output

_MAX_HELD_BYTES = 2**16


def labelled(pieces: Iterable[Output], width: int = 0) -> Iterator[Output]:
    """Gives whole lines, so that no two ranks share one. A very long line is broken."""
    unfinished: dict[Output, bytes] = {}
    for piece in pieces:
        source = piece._replace(data=b"")
        *lines, rest = (unfinished.pop(source, b"") + piece.data).split(b"\n")
        if len(rest) > _MAX_HELD_BYTES:
            lines.append(rest)
        elif rest:
            unfinished[source] = rest
        yield _with_labels(source, lines, width)
    for source, rest in unfinished.items():
        yield _with_labels(source, [rest], width)


def _with_labels(source: Output, lines: list[bytes], width: int) -> Output:
    label = b"%*d" % (width, source.rank)
    return source._replace(data=b"".join(b"%s: %s\n" % (label, line) for line in lines))
