"""Reading the lists and scripts that users hand to a command."""

import codecs
import re
import shlex
import sys

from slotwise.common.errors import InputError, quoted

_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)


def read_text(path: str, max_bytes: int) -> str:
    """The file, or stdin for `-`, with any line endings as LF."""
    if path == "-":
        content = sys.stdin.buffer.read(max_bytes + 1)
    else:
        with open(path, "rb") as file:
            content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise InputError(f"{file_name(path)} is over the limit of {max_bytes // 2**20} MiB")
    content = content.removeprefix(codecs.BOM_UTF8)
    try:
        text = content.decode()
        bad_offset = content.find(b"\0")
    except UnicodeDecodeError as error:
        bad_offset = error.start
    if bad_offset >= 0:
        line = content.count(b"\n", 0, bad_offset) + 1
        raise InputError(f"{file_name(path)}: line {line} is not UTF-8 text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def file_name(path: str) -> str:
    return "stdin" if path == "-" else path


def split_command(text: str) -> list[str]:
    """The words of a command. What only a shell would understand is refused, not passed as text."""
    if syntax := re.search(r"[|&;<>$`*\n]|(?<!\S)#", _QUOTED.sub("_", text.strip())):
        what = "a second line" if syntax[0] == "\n" else quoted(syntax[0])
        raise InputError(f"{what} needs a shell, and none is used; write sh -c '...'")
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(f"cannot split {quoted(text)} into words: {str(error).lower()}") from None
