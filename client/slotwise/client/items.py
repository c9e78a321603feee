"""One task for each item: the item stands in for `{}`, or else becomes the last argument."""

import dataclasses
import os
import re
import shlex
from collections.abc import Sequence

from slotwise.client.specs import TaskSpec

ITEM_VARIABLE = "SLOTWISE_ITEM"

_SHELLS = frozenset({"sh", "bash", "dash", "ash", "ksh", "zsh"})
_SCRIPT_FLAG = re.compile(r"-[a-zA-Z]*c[a-zA-Z]*")
_QUOTED_PARTS = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|\{\}""", re.DOTALL)


def for_item(template: TaskSpec, item: str) -> TaskSpec:
    words, env = template.command, template.env
    if not any("{}" in word for word in words):
        command = [*words, item]
    else:
        command = [word.replace("{}", item) for word in words]
        script = _script_position(words)
        if script and "{}" in words[script] and shlex.quote(item) != item:
            # Pasted into a script, the item would be read as code.
            command[script] = _QUOTED_PARTS.sub(_with_variable, words[script])
            env = {**env, ITEM_VARIABLE: item}
    return dataclasses.replace(
        template,
        command=command,
        env=env,
        name=template.name.replace("{}", item),
        output=os.fspath(template.output).replace("{}", item),
        error=os.fspath(template.error).replace("{}", item),
    )


def _script_position(words: Sequence[str]) -> int | None:
    """Where SCRIPT is in a command such as `env A=1 bash -ec SCRIPT`."""
    in_shell = False
    for position, word in enumerate(words[:-1]):
        if in_shell and _SCRIPT_FLAG.fullmatch(word):
            return position + 1
        in_shell = in_shell or os.path.basename(word) in _SHELLS
    return None


def _with_variable(part: re.Match[str]) -> str:
    value = f"${{{ITEM_VARIABLE}}}"
    spellings = {"'": f"'\"{value}\"'", '"': value}
    return part[0].replace("{}", spellings.get(part[0][0], f'"{value}"'))
