"""The token that a command gets, to act for its submitter while its attempt runs.

It is a hash of the secret that the bot registered with its claim. So the bot and any server can
work it out, nothing more is stored, and the command does not learn how to report its own result.
"""

import hashlib
import re

_FORM = re.compile(r"sw\.([0-9]{1,18})\.[0-9a-f]{64}")


def command_token(task_key: int, attempt_token: str) -> str:
    digest = hashlib.sha256(f"command {task_key} {attempt_token}".encode()).hexdigest()
    return f"sw.{task_key}.{digest}"


def task_key_in(token: str) -> int | None:
    """Returns the task that a command's token names, or None for any other kind of token."""
    match = _FORM.fullmatch(token)
    return int(match[1]) if match else None
