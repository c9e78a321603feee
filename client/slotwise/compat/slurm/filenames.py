"""Slurm's patterns for file names, such as `%x-%j.out`."""

import re
from collections.abc import Callable

from slotwise.compat.scripts import literal
from slotwise.compat.slurm.ids import ELEMENT_NUMBER_TEMPLATE

NO_INDEX = "4294967294"
"""What `%a` gives for a job that is no array."""

_PLACEHOLDER = re.compile(r"%([0-9]*)([AaJjNnstux%])|%")
_WIDEST = 10


def fill_pattern(pattern: str, value: Callable[[str, int], str], percent: str = "%") -> str:
    """`value` gives the text for a letter and a width. A backslash turns all patterns off."""
    if "\\" in pattern:
        return pattern.replace("\\", "").replace("%", percent)

    def replace(match: re.Match[str]) -> str:
        if match[2] in (None, "%"):
            return percent
        return value(match[2], min(int(match[1] or 0), _WIDEST) if match[2] in "AaJjnt" else 0)

    return _PLACEHOLDER.sub(replace, pattern)


def batch_template(pattern: str, *, is_array: bool) -> str:
    """Returns the template from which the bot names a batch script's file."""

    def value(letter: str, width: int) -> str:
        number = f"%{{number:{width}}}" if width else "%{number}"
        index = f"%{{index:{width}}}" if width else "%{index}"
        return {
            "A": number,
            "a": index if is_array else NO_INDEX,
            **dict.fromkeys("Jj", ELEMENT_NUMBER_TEMPLATE if is_array else number),
            **dict.fromkeys("nt", "0".zfill(width)),
            "N": "%{host}",
            "s": "batch",
            "u": "%{user}",
            "x": "%{name}",
        }[letter]

    return fill_pattern(pattern, value, literal("%"))
