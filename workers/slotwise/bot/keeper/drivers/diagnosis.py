"""Why a program did not start, where the system's own error would mislead."""

import errno
import os

from slotwise.common.errors import quoted

_MAX_FIRST_LINE_BYTES = 256


def why_not_run(program: str, search_path: str, error: OSError) -> str | None:
    """Returns the real cause, as Linux gives the same error for a program and its interpreter."""
    first_line = _first_line(program, search_path)
    if first_line is None:
        return None
    if not first_line.startswith(b"#!"):
        return {
            errno.ENOENT: "it exists, but this host lacks the loader that it was built for",
            errno.ENOEXEC: "it has no #! line, and is not a program for this host",
        }.get(error.errno or 0)
    interpreter = first_line[2:].replace(b"\t", b" ").lstrip(b" ").partition(b" ")[0]
    if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ENOEXEC):
        return None
    name = quoted(os.fsdecode(interpreter.removesuffix(b"\r")), _MAX_FIRST_LINE_BYTES)
    if interpreter.endswith(b"\r"):
        return f"its #! line names {name} with a carriage return; save it with Unix line endings"
    problem = "cannot be run" if os.path.exists(interpreter) else "this host lacks"
    return f"its #! line names the interpreter {name}, which {problem}"


def _first_line(program: str, search_path: str) -> bytes | None:
    """Returns the program's first line, or None if there is no such executable file."""
    for folder in [""] if "/" in program else search_path.split(os.pathsep):
        path = os.path.join(folder, program)
        if os.path.isfile(path) and os.access(path, os.X_OK):
            try:
                with open(path, "rb") as file:
                    return file.readline(_MAX_FIRST_LINE_BYTES).removesuffix(b"\n")
            except OSError:
                return None
    return None
