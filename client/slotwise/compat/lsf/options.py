"""Options as LSF writes them: one dash, names of any length, and values attached or apart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from slotwise.common.errors import InputError, quoted

Options = dict[str, list[str]]
"""The values given for each option, in order. A flag's value is empty."""


@dataclass(frozen=True, slots=True)
class Syntax:
    program: str
    flags: Sequence[str]
    valued: Sequence[str]
    lookalikes: Sequence[str] = ()
    """Unsupported options that would otherwise be read as a supported one with its value."""
    hints: Mapping[str, str] = field(default_factory=dict)

    def parse(self, words: Sequence[str]) -> tuple[Options, list[str]]:
        """The options, and all from the first word that is not one."""
        options: Options = {}
        position = 0
        while position < len(words) and words[position].startswith("-"):
            word = words[position]
            position += 1
            if word == "--":
                break
            if word in self.valued:
                if position == len(words):
                    raise InputError(f"{word} needs a value")
                options.setdefault(word, []).append(words[position])
                position += 1
            elif word in self.flags:
                options[word] = [""]
            elif word[:2] in self.valued and word not in self.lookalikes:
                options.setdefault(word[:2], []).append(word[2:])
            elif word[1:] and all(f"-{letter}" in self.flags for letter in word[1:]):
                options.update({f"-{letter}": [""] for letter in word[1:]})
            else:
                raise self._unsupported(word)
        return options, list(words[position:])

    def parse_anywhere(self, words: Sequence[str]) -> tuple[Options, list[str]]:
        """Like `parse`, for a program whose options may also follow its arguments."""
        options, rest = self.parse(words)
        later = next((at for at, word in enumerate(rest) if at and word.startswith("-")), None)
        if later is None:
            return options, rest
        more_options, more = self.parse_anywhere(rest[later:])
        return options | more_options, rest[:later] + more

    def _unsupported(self, word: str) -> InputError:
        hint = self.hints.get(word) or f"it takes {' '.join([*self.valued, *self.flags])}"
        return InputError(f"{self.program} does not support the option {quoted(word)}; {hint}")


def last(options: Options, name: str) -> str:
    return options.get(name, [""])[-1].strip()
