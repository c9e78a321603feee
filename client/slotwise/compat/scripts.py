"""Job scripts: their lines of options, such as `#BSUB -n 4`, and the task that runs one."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence

from slotwise.common.errors import InputError, naming, quoted
from slotwise.common.scripts import MAX_SCRIPT_BYTES, SCRIPT_WORD
from slotwise.compat.options import Options, Syntax, overridden
from slotwise.terminal.textfiles import read_text

_BEFORE_COMMENT = re.compile(r"""(?:\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<=\S)#|[^#])*+""")
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-?\s*['"\\]?([A-Za-z_]\w*)""")


def read_script(path: str) -> str:
    """Returns the text of a file, or of stdin for `-`."""
    return read_text(path, MAX_SCRIPT_BYTES)


def leading_text(path: str) -> str:
    """Returns the text that a program starts with, as it is saved. A binary has next to none."""
    try:
        with open(path, "rb") as file:
            return file.read(MAX_SCRIPT_BYTES).partition(b"\0")[0].decode(errors="replace")
    except PermissionError:
        return ""


def embedded_options(
    script: str, marker: str, syntax: Syntax, remarks: list[str], *, only_at_top: bool = False
) -> Options:
    """Returns the options on the lines that start with `marker`, and adds to `remarks`.

    With `only_at_top`, the first command ends them.
    """
    directive = re.compile(rf"\s*{marker}(?=[\s-]|$)(.*)")
    near_miss = re.compile(rf"\s*#\s*{marker[1:]}\s+-", re.IGNORECASE)
    options: Options = {}
    is_past_top = False
    for number, line in _own_lines(script.split("\n")):
        match = directive.match(line)
        if match and is_past_top:
            remarks.append(f"line {number} follows a command, so it is taken as a comment")
        elif match:
            with naming(f"line {number}"):
                found = _parse_directive(match[1], marker, syntax)
            every = {name: options.get(name, []) + values for name, values in found.items()}
            options = overridden(options, every)
        elif near_miss.match(line):
            remarks.append(f"line {number} is taken as a comment; options follow {marker}")
        is_past_top |= only_at_top and has_command(line)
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


def _parse_directive(text: str, marker: str, syntax: Syntax) -> Options:
    uncommented = _BEFORE_COMMENT.match(text.replace("\N{NO-BREAK SPACE}", " "))
    assert uncommented
    try:
        words = shlex.split(uncommented[0])
    except ValueError as error:
        raise InputError(f"this {marker} line has {str(error).lower()}") from None
    options, rest = syntax.parse(words)
    if rest:
        raise InputError(
            f"{quoted(rest[0])} is not an option; quote a value with spaces, and start a comment "
            "with #"
        )
    return options


def has_command(script: str) -> bool:
    return any(line.strip()[:1] not in ("", "#") for line in script.split("\n"))


def script_command(script: str, arguments: Sequence[str] = ()) -> list[str]:
    """Returns the command that runs a task's `script` under its `#!` line, or /bin/sh."""
    first_line = script.lstrip().partition("\n")[0]
    named = first_line[2:].partition(" #")[0].split() if first_line.startswith("#!") else []
    return [*(named or ["/bin/sh"]), SCRIPT_WORD, *arguments]


def fresh_start(program: str, login_shell: str = "") -> list[str]:
    """Returns the words to put before the command of a job that lacks the submitter's PATH.

    They read the shell's profile, if one is named, and let the job find the links beside `program`.
    """
    link = shutil.which(program)
    step = f'PATH="$PATH":{shlex.quote(os.path.dirname(os.path.abspath(link)))}; ' if link else ""
    shell = [login_shell, "-l"] if login_shell else ["/bin/sh"]
    return [*shell, "-c", f'{step}exec "$@"', shell[0]] if link or login_shell else []


def literal(text: str) -> str:
    """Returns a template that stands for just this text."""
    return text.replace("%", "%{percent}")


def shell_line(words: Sequence[str]) -> str:
    """The line that a shell gets. `$VAR` and `>` still work, but a word with spaces stays whole."""
    if len(words) == 1:
        return words[0]
    return " ".join(word if word.split() == [word] else shlex.quote(word) for word in words)
