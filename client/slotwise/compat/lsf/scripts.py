"""Job scripts: their `#BSUB` lines, and the command that runs one."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence

from slotwise.common.errors import InputError, naming, quoted
from slotwise.compat.lsf.options import Options, Syntax
from slotwise.terminal.output import say

MAX_SCRIPT_BYTES = 2**20

# Linux refuses a variable of 128 KiB, and a character has up to four bytes.
_CHARACTERS_PER_VARIABLE = 30_000
_BOURNE_SHELLS = frozenset({"sh", "bash", "dash", "ksh", "zsh"})
_FROM_A_FILE = (
    'f=$(mktemp) && printf %s "{text}" >"$f" && unset {names} && exec 9<"$f" && rm "$f" '
    "&& exec {interpreter} /dev/fd/9"
)

_DIRECTIVE = re.compile(r"\s*#BSUB(?=[\s-]|$)(.*)")
_NEAR_MISS = re.compile(r"\s*#\s*BSUB\s+-", re.IGNORECASE)
_BEFORE_COMMENT = re.compile(r"""(?:\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<=\S)#|[^#])*+""")
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-?\s*['"\\]?([A-Za-z_]\w*)""")


def embedded_options(script: str, syntax: Syntax) -> Options:
    options: Options = {}
    for number, line in _own_lines(script.split("\n")):
        if directive := _DIRECTIVE.match(line):
            with naming(f"line {number}"):
                found = _parse_directive(directive[1], syntax)
            for name, values in found.items():
                if name != "-R" and options.get(name, values)[-1] != values[-1]:
                    say(f"line {number}: {name} is given again, and this later value is used")
                options.setdefault(name, []).extend(values)
        elif _NEAR_MISS.match(line):
            say(f"line {number} is taken as a comment; a line of options starts with #BSUB")
    return options


def _own_lines(lines: list[str]) -> Iterator[tuple[int, str]]:
    """The numbered lines outside here-documents, whose `#BSUB` lines are for other jobs."""
    last_seen = {line.strip(): number for number, line in enumerate(lines, 1)}
    terminator = None
    for number, line in enumerate(lines, 1):
        if terminator:
            terminator = None if line.strip() == terminator else terminator
            continue
        yield number, line
        opening = None if line.lstrip().startswith("#") else _HERE_DOCUMENT.search(line)
        if opening and last_seen.get(opening[1], 0) > number:
            terminator = opening[1]


def _parse_directive(text: str, syntax: Syntax) -> Options:
    uncommented = _BEFORE_COMMENT.match(text.replace("\N{NO-BREAK SPACE}", " "))
    assert uncommented
    try:
        words = shlex.split(uncommented[0])
    except ValueError as error:
        raise InputError(f"this #BSUB line has {str(error).lower()}") from None
    options, rest = syntax.parse(words)
    if rest:
        raise InputError(
            f"{quoted(rest[0])} is not an option; quote a value with spaces, and start a comment "
            "with #"
        )
    return options


def has_command(script: str) -> bool:
    return any(line.strip()[:1] not in ("", "#") for line in script.split("\n"))


def script_command(script: str) -> tuple[list[str], dict[str, str]]:
    """What runs the script under its `#!` line or /bin/sh, and the variables that hold its text.

    Scripts often hold secrets. Other users can read a command, but not its environment.
    """
    first_line = script.lstrip().partition("\n")[0]
    named = first_line[2:].partition(" #")[0].split() if first_line.startswith("#!") else []
    interpreter = named or ["/bin/sh"]
    env = {
        f"SLOTWISE_SCRIPT_{number}": script[start : start + _CHARACTERS_PER_VARIABLE]
        for number, start in enumerate(range(0, len(script), _CHARACTERS_PER_VARIABLE))
    }
    names, text = " ".join(env), "".join(f"${name}" for name in env)
    if os.path.basename(interpreter[-1]) in _BOURNE_SHELLS:
        return [*interpreter, "-c", f'eval "unset {names}; {text}"'], env
    line = _FROM_A_FILE.format(text=text, names=names, interpreter=shlex.join(interpreter))
    return ["/bin/sh", "-c", line], env


def shell_line(words: Sequence[str]) -> str:
    """The line that a shell gets. `$VAR` and `>` still work, but a word with spaces stays whole."""
    if len(words) == 1:
        return words[0]
    return " ".join(word if word.split() == [word] else shlex.quote(word) for word in words)
