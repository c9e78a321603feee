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
_FLAG_WITH_VALUE = re.compile(r"[-+][a-zA-Z]*[oO][a-zA-Z]*|--rcfile|--init-file")
_PART_OF_CODE = re.compile(r"""\\.|'[^']*'|(?<!\S)#[^\n]*|\{\}|["()]""", re.DOTALL)
_PART_OF_STRING = re.compile(r'\\.|\{\}|\$\(|"', re.DOTALL)
_CLOSERS = {'"': '"', "(": ")", "$(": ")"}
# This is one word both in double quotes and out of them, and has no quotes in a here-document.
_ITEM_VALUE = f'${{{ITEM_VARIABLE}+"${ITEM_VARIABLE}"}}'
_PLACEHOLDER_START = re.compile(r"%(?=[JI{])")


def for_item(template: TaskSpec, item: str) -> TaskSpec:
    words, env = template.command, template.env
    if not any("{}" in word for word in words):
        command = [*words, item]
    else:
        command = [word.replace("{}", item) for word in words]
        script = _script_position(words)
        if script and "{}" in words[script] and shlex.quote(item) != item:
            # Pasted into a script, the item would be read as code.
            command[script] = _with_variable(words[script])
            env = {**env, ITEM_VARIABLE: item}
    in_path = _PLACEHOLDER_START.sub("%{percent}", item)
    return dataclasses.replace(
        template,
        command=command,
        env=env,
        name=template.name.replace("{}", item),
        output=os.fspath(template.output).replace("{}", in_path),
        error=os.fspath(template.error).replace("{}", in_path),
    )


def _script_position(words: Sequence[str]) -> int | None:
    """Where SCRIPT is in a command such as `env A=1 bash -ec SCRIPT`."""
    in_shell = has_flag = has_operand = False
    for position, word in enumerate(words):
        if in_shell and word.startswith(("-", "+")):
            has_flag = has_flag or bool(_SCRIPT_FLAG.fullmatch(word))
        elif in_shell and not has_operand and _FLAG_WITH_VALUE.fullmatch(words[position - 1]):
            continue
        # After an operand, -c gives a script in `su -s /bin/sh ann -c 'wc {}'`, but a plain value
        # in `bash run.sh -c {}`.
        elif has_flag and (not has_operand or len(word.split()) > 1):
            return position
        else:
            is_shell = os.path.basename(word) in _SHELLS
            in_shell, has_flag, has_operand = in_shell or is_shell, False, not is_shell
    return None


def _with_variable(script: str) -> str:
    """The script, with the item's variable in place of each `{}`."""
    pieces, end, awaited = [], 0, [""]
    while part := (_PART_OF_STRING if awaited[-1] == '"' else _PART_OF_CODE).search(script, end):
        text = part[0]
        if text == awaited[-1]:
            awaited.pop()
        elif text in _CLOSERS:
            awaited.append(_CLOSERS[text])
        value = f"'{_ITEM_VALUE}'" if text.startswith("'") else _ITEM_VALUE
        pieces += [script[end : part.start()], text.replace("{}", value)]
        end = part.end()
    return "".join(pieces) + script[end:]
