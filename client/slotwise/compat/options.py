"""Tables of another scheduler's options, and the one rule that they follow.

An option that changes what runs, where, or with what limits is honoured, or refused by name. One
that gives only a hint or a label is accepted, and all of those share one line on stderr.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from slotwise.common.errors import InputError, quoted
from slotwise.terminal.output import say

Options = dict[str, list[str]]
"""The values of each option, with the option that was given last at the end. A flag's is empty."""


@dataclass(frozen=True, slots=True)
class Syntax:
    """The options of one program. A name that is in none of these tables is refused.

    A name with one dash may have any length. One-letter names may be joined, as in `-aJ NAME` and
    `-n4`. A name with two dashes takes `=VALUE` too, and may be cut short while it stays unique.
    """

    program: str
    flags: Sequence[str] = ()
    valued: Sequence[str] = ()
    optional: Sequence[str] = ()
    """Options that have a value only if it is attached, as in `--exclusive=user`."""
    ignored_flags: Sequence[str] = ()
    ignored_valued: Sequence[str] = ()
    """These two are the hints and labels."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """The name that each other spelling is read as."""
    refused: Mapping[str, str] = field(default_factory=dict)
    """Advice, which may be empty. List each name that could be misread as joined options."""

    def parse(self, words: Sequence[str]) -> tuple[Options, list[str]]:
        """Returns the options, and all from the first word that is not one."""
        options: Options = {}
        rest = list(reversed(words))
        while rest and rest[-1].startswith("-") and rest[-1] != "-":
            if (word := rest.pop()) == "--":
                break
            for name, value in self._split(word):
                if value is None and name in (*self.valued, *self.ignored_valued):
                    if not rest:
                        raise InputError(f"{name} needs a value")
                    value = rest.pop()
                options[name] = [*options.pop(name, []), value or ""]
        return options, rest[::-1]

    def parse_anywhere(self, words: Sequence[str]) -> tuple[Options, list[str]]:
        """Like `parse`, for a program whose options may also follow its arguments."""
        options: Options = {}
        arguments: list[str] = []
        while words:
            found, rest = self.parse(words)
            for name, values in found.items():
                options[name] = [*options.pop(name, []), *values]
            starts = (at for at, word in enumerate(rest) if at and word.startswith("-"))
            end = next(starts, len(rest))
            arguments, words = arguments + rest[:end], rest[end:]
        return options, arguments

    def ignored(self, options: Options) -> list[str]:
        """Returns a remark on the hints and labels that were given, if there are any."""
        names = [name for name in options if name in (*self.ignored_flags, *self.ignored_valued)]
        return [f"accepted, with no effect here: {' '.join(names)}"] if names else []

    def remark(self, remarks: Iterable[str]) -> None:
        """Says all the remarks in one line."""
        if line := "; ".join(dict.fromkeys(remarks)):
            say(f"{self.program}: {line}")

    def _split(self, word: str) -> list[tuple[str, str | None]]:
        """The options in a word, each with its attached value."""
        if word.startswith("--"):
            given, equals, value = word.partition("=")
            name = self._accepted(self._completed(given), given)
            if equals and self._is_flag(name):
                raise InputError(f"{name} takes no value")
            return [(name, value if equals else None)]
        if word in self._names():
            return [(self._accepted(word, word), None)]
        # Two letters are too few to tell: `-oout` is `-o out`, but `-envall` is not `-e nvall`.
        if whole := [name for name in self.valued if name[3:] and word.startswith(name)]:
            name = max(whole, key=len)
            return [(name, word.removeprefix(name))]
        found: list[tuple[str, str | None]] = []
        for end, letter in enumerate(word[1:], 2):
            name = self._accepted(f"-{letter}", word)
            if not self._is_flag(name):
                return [*found, (name, word[end:] or None)]
            found.append((name, None))
        return found

    def _names(self) -> list[str]:
        taken = (*self.flags, *self.valued, *self.optional, *self.aliases)
        return [*taken, *self.ignored_flags, *self.ignored_valued, *self.refused]

    def _is_flag(self, name: str) -> bool:
        return name in self.flags or name in self.ignored_flags

    def _completed(self, start: str) -> str:
        names = self._names()
        fitting = {self.aliases.get(name, name) for name in names if name.startswith(start)}
        if start in names or not fitting:
            return start
        if len(fitting) > 1:
            raise InputError(f"{quoted(start)} could be {' or '.join(sorted(fitting))}")
        return fitting.pop()

    def _accepted(self, name: str, word: str) -> str:
        name = self.aliases.get(name, name)
        if name in self._names() and name not in self.refused:
            return name
        advice = self.refused.get(name)
        cause = f"{self.program} does not support the option {quoted(word)}"
        raise InputError(f"{cause}; {advice}" if advice else cause)


def last(options: Options, name: str) -> str:
    return options.get(name, [""])[-1].strip()


def last_given(options: Options, *names: str) -> str:
    """Returns whichever of these options was given last, or nothing."""
    return next((name for name in reversed(options) if name in names), "")


def overridden(weaker: Options, stronger: Options) -> Options:
    """Returns a script's options, say, with the command line's in their place and after them."""
    return {name: values for name, values in weaker.items() if name not in stronger} | stronger
