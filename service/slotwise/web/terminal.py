"""Turning a command's output into the lines that a terminal would show."""

import codecs
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby

from rich.ansi import AnsiDecoder
from rich.color import Color, ColorSystem
from rich.style import Style

# How far the cursor may go beyond a line's end, so that a few bytes can't ask for a huge line.
_WIDTH = 500
_TAB = 8
_CSI = r"\x1b\[(?P<numbers>[0-?]{0,64})[ -/]{0,4}"
_TITLE_OR_LINK = r"\x1b[\]PX^_][^\x07\x1b\n]{0,4096}"
_CONTROL = re.compile(
    rf"{_CSI}(?P<command>[@-~])|{_TITLE_OR_LINK}(?:\x07|\x1b\\)?|\x1b[ -/]{{0,4}}[0-~]?"
    r"|[\x00-\x1f\x7f-\x9f]"
)
_UNFINISHED = re.compile(rf"(?:{_CSI}|{_TITLE_OR_LINK}\x1b?|\x1b[ -/]{{0,4}})\Z")
_EFFECTS = ("bold", "dim", "italic", "underline", "strike")


def plain(text: str) -> str:
    """The text without the codes that would steer a terminal."""
    if text.isprintable():
        return text
    return _CONTROL.sub(lambda found: found[0] if found[0] in "\n\t" else "", text)


@dataclass(slots=True)
class Line:
    key: str
    """It stays the same as more output arrives, so that a page can keep the line."""
    characters: list[str] = field(default_factory=list)
    looks: list[str] = field(default_factory=list)
    """The CSS classes of each character."""

    def put(self, column: int, text: str, look: str) -> None:
        padding = max(0, column - len(self.characters))
        start, stop = column - padding, column + len(text)
        self.characters[start:stop] = " " * padding + text
        self.looks[start:stop] = [""] * padding + [look] * len(text)

    def cut(self, column: int) -> None:
        del self.characters[column:], self.looks[column:]

    def runs(self) -> Iterator[tuple[str, str]]:
        """Each stretch of one look, as that look and its text."""
        start = 0
        for look, same in groupby(self.looks):
            stop = start + len(list(same))
            yield look, "".join(self.characters[start:stop])
            start = stop


class _Stream:
    """What one stream carries from chunk to chunk. A chunk may end inside a character or a code."""

    def __init__(self) -> None:
        self.style = Style.null()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""

    def whole_text(self, data: bytes) -> str:
        text = self._unfinished + self._decoder.decode(data)
        found = _UNFINISHED.search(text)
        self._unfinished = found[0] if found else ""
        return text.removesuffix(self._unfinished)


class Screen:
    """A terminal that is as wide as its lines, and that never clears what has scrolled by."""

    def __init__(self) -> None:
        self.lines = [Line("first")]
        self._row = self._column = 0
        self._streams: defaultdict[str, _Stream] = defaultdict(_Stream)

    def write(self, data: bytes, stream_name: str, new_keys: Iterator[str]) -> None:
        stream = self._streams[stream_name]
        text, position = stream.whole_text(data), 0
        for control in _CONTROL.finditer(text):
            self._print(text[position : control.start()], stream_name)
            position = control.end()
            if control["command"] == "m":
                stream.style = _restyled(stream.style, control[0])
            elif control["command"]:
                self._obey(control["command"], control["numbers"])
            else:
                self._move(control[0], new_keys)
            self._column = min(self._column, max(_WIDTH, len(self.lines[self._row].characters)))
        self._print(text[position:], stream_name)

    def _print(self, text: str, stream_name: str) -> None:
        if text:
            look = _look(self._streams[stream_name].style, stream_name)
            self.lines[self._row].put(self._column, text, look)
            self._column += len(text)

    def _move(self, character: str, new_keys: Iterator[str]) -> None:
        match character:
            case "\n":
                key = next(new_keys)
                self._row, self._column = self._row + 1, 0
                if self._row == len(self.lines):
                    self.lines.append(Line(key))
            case "\r":
                self._column = 0
            case "\b":
                self._column = max(0, self._column - 1)
            case "\t" if self._column == len(self.lines[self._row].characters):
                # As a tab, so that copied text has it.
                self.lines[self._row].put(self._column, "\t", "")
                self._column += 1
            case "\t":
                self._column += _TAB - self._column % _TAB

    def _obey(self, command: str, numbers: str) -> None:
        number = int(numbers) if numbers.isdigit() else 0
        steps, line = number or 1, self.lines[self._row]
        match command:
            case "A" | "F":
                self._row = max(0, self._row - steps)
            case "B" | "E":
                self._row = min(len(self.lines) - 1, self._row + steps)
            case "C":
                self._column += steps
            case "D":
                self._column = max(0, self._column - steps)
            case "G":
                self._column = steps - 1
            case "K" if number == 1:
                line.put(0, " " * min(self._column + 1, _WIDTH), "")
            case "K":
                line.cut(0 if number else self._column)
            case "J" if not numbers.strip("0"):
                line.cut(self._column)
                del self.lines[self._row + 1 :]
        if command in "EF":
            self._column = 0


@lru_cache(maxsize=1024)
def _restyled(style: Style, code: str) -> Style:
    decoder = AnsiDecoder()
    decoder.style = style
    decoder.decode_line(code)
    return decoder.style


@lru_cache(maxsize=1024)
def _look(style: Style, stream_name: str) -> str:
    """The CSS classes of a style. The page allows no inline style, so there are 16 colours."""
    text, background = _colour_number(style.color), _colour_number(style.bgcolor)
    if style.reverse:
        text, background = background or "0", text or "7"
    classes = [name for name in _EFFECTS if getattr(style, name)]
    classes += [f"fg{text}"] if text else [stream_name] if stream_name == "stderr" else []
    return " ".join([*classes, f"bg{background}"] if background else classes)


def _colour_number(colour: Color | None) -> str:
    if colour is None or colour.is_default:
        return ""
    return str(colour.downgrade(ColorSystem.STANDARD).number)
