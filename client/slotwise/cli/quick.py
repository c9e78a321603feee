"""Reads the ordinary command lines of `run` and `submit`, which scripts call in loops.

Typer loads pydantic to build any command, which takes longer than all the rest of a submit. Help,
completion and every mistake are still left to it. Both readers work from the same declarations.
"""

import re
from collections.abc import Callable, Sequence
from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from slotwise.client.options import Option


class TaskCommand:
    """A command whose options are followed by a program. `act` takes what was given, by name."""

    def __init__(self, act: Callable[[dict[str, Any]], None], options: Sequence["Option"]) -> None:
        self.act, self.options = act, options

    def for_typer(self) -> Callable[..., None]:
        """The same command, as a function with typer's annotations."""

        def command(**values: Any) -> None:
            self.act({name: one for name, one in values.items() if one not in (None, [])})

        program = typer.Argument(
            metavar="-- CMD", help="The program and its arguments. No shell reads them."
        )
        annotations = {"command": Annotated[list[str] | None, program]}
        annotations |= {option.name: _annotation(option) for option in self.options}
        command.__doc__, command.__annotations__ = self.act.__doc__, annotations
        command.__dict__["__signature__"] = Signature(
            [
                Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=one)
                for name, one in annotations.items()
            ]
        )
        return command


def _annotation(option: "Option") -> Any:
    typed_as = list[str] if option.typed_as in (list, dict) else option.typed_as
    info = typer.Option(
        *option.flags,
        metavar=option.metavar,
        help=option.help,
        rich_help_panel=option.panel,
        show_default=False,
    )
    return Annotated[typed_as | None, info]


def read_arguments(command: TaskCommand, words: Sequence[str]) -> dict[str, Any] | None:
    """What was given, by name. Returns None if typer must have a look."""
    options = {flag: option for option in command.options for flag in option.flags}
    values: dict[str, Any] = {}
    rest = list(reversed(words))
    while rest and rest[-1].startswith("-"):
        word = rest.pop()
        if word == "--":
            break
        flag, equals, value = word.partition("=") if word.startswith("--") else (word, "", "")
        if flag not in options:
            return None
        name, typed_as = options[flag].name, options[flag].typed_as
        if typed_as is bool:
            if equals:
                return None
            values[name] = True
            continue
        if not equals and not rest:
            return None
        value = value if equals else rest.pop()
        if typed_as in (list, dict):
            values.setdefault(name, []).append(value)
        elif typed_as is str:
            values[name] = value
        elif re.fullmatch(r"[0-9]{1,18}", value):
            values[name] = int(value)
        else:
            return None
    return values | {"command": rest[::-1]}
