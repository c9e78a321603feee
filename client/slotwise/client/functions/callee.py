"""The program that calls a function on a bot. It is shipped with each call, beside cloudpickle.

Its arguments are the caller's version of Python, and the files of the call and of its outcome.
"""

import os
import pickle
import sys
import traceback

RETURNED, RAISED, REFUSED = "returned", "raised", "refused"
_PROTOCOL = 4


def python_version() -> str:
    return f"{sys.implementation.name} {sys.version_info[0]}.{sys.version_info[1]}"


def _call(path: str) -> "tuple[str, bytes, str]":
    """Returns how it ended, the pickled value or exception, and the text of a traceback."""
    import cloudpickle

    try:
        with open(path, "rb") as file:
            sys.path[:] = [os.getcwd(), *sys.path, *pickle.load(file)]
            function, arguments, keywords = pickle.load(file)
        return RETURNED, cloudpickle.dumps(function(*arguments, **keywords)), ""
    except BaseException as error:
        text = traceback.format_exc()
        sys.stderr.write(text)
        try:
            return RAISED, cloudpickle.dumps(error), text
        except Exception:
            return RAISED, b"", text


def main(version: str, call_path: str, outcome_path: str) -> int:
    outcome_path = os.path.abspath(outcome_path)
    if os.path.exists(outcome_path):
        # It was passed on from another function's task, and must not be taken for this one's.
        os.remove(outcome_path)
    if python_version() == version:
        outcome = _call(call_path)
    else:
        cause = (
            f"the function comes from {version}, and the bot's {sys.executable} is "
            f"{python_version()}; name the same version with Executor(python=...)"
        )
        print(cause, file=sys.stderr)
        outcome = REFUSED, b"", cause
    # A task that is stopped now leaves no outcome, rather than half of one.
    with open(f"{outcome_path}.partial", "wb") as file:
        pickle.dump(outcome, file, _PROTOCOL)
    os.replace(file.name, outcome_path)
    return int(outcome[0] != RETURNED)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
