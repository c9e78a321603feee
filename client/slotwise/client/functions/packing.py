"""The files and the command of a function's task, and the reading of its outcome."""

import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from slotwise.client.errors import FunctionError
from slotwise.client.functions import callee

try:
    import cloudpickle
except ImportError:
    raise ImportError("Executor needs cloudpickle: pip install 'slotwise[executor]'") from None

_FOLDER = ".slotwise-function"
_PROGRAM, CALL, OUTCOME = (f"{_FOLDER}/{name}" for name in ("callee.py", "call", "outcome"))
_FIRST_PYTHON = """for python in "$1" "$2" python3; do
    if [ -x "$(command -v "$python")" ]; then shift 2; exec "$python" "$@"; fi
done
echo "this bot has no python3; name one with Executor(python=...)" >&2; exit 127"""


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that a function raised. Its text is the traceback there."""


def command(python: str) -> list[str]:
    """Without `python`, the bot takes the first that it has of this one and its namesakes."""
    namesake = f"python{sys.version_info[0]}.{sys.version_info[1]}"
    start = [python] if python else ["/bin/sh", "-c", _FIRST_PYTHON, "sh", sys.executable, namesake]
    return [*start, _PROGRAM, callee.python_version(), CALL, OUTCOME]


def program_files() -> dict[str, bytes]:
    """Both ends need the same cloudpickle, so it goes along, and a bot needs only Python."""
    modules = sorted(Path(cloudpickle.__file__).parent.glob("*.py"))
    files = {f"{_FOLDER}/cloudpickle/{path.name}": path.read_bytes() for path in modules}
    return files | {_PROGRAM: Path(callee.__file__).read_bytes()}


def pack(
    function: Callable[..., Any], arguments: Any, keywords: Any, *, shares_modules: bool
) -> bytes:
    """With `shares_modules`, a bot also looks for modules in the folders that this process does."""
    folders = [os.path.abspath(folder) for folder in sys.path] if shares_modules else []
    call: bytes = cloudpickle.dumps((function, arguments, keywords))
    return pickle.dumps(folders) + call


def unpack(outcome: bytes, task_id: str) -> Any:
    """Returns what the function returned, or raises what it raised."""
    ending, pickled, text = pickle.loads(outcome)
    if ending == callee.RETURNED:
        return pickle.loads(pickled)
    if ending == callee.REFUSED:
        raise FunctionError(task_id, text)
    try:
        error = pickle.loads(pickled)
    except Exception:
        error = FunctionError(task_id, f"its exception can't be brought back:\n{text}")
    raise error from RemoteTraceback(f"in task {task_id}:\n{text.rstrip()}")
