"""What a front end tells the command line about itself."""

from collections.abc import Mapping
from typing import NamedTuple


class FrontEnd(NamedTuple):
    """Another scheduler's commands. This is loaded at every start, so it imports none of them."""

    scheduler: str
    """Its name, such as `LSF`. In lower case, that is also its folder in `slotwise.compat`."""
    programs: dict[str, str]
    """A summary of each program, by name.

    `bsub` is the function `bsub` in the module `bsub`. It takes the command line's words and
    returns the exit code, and its docstring is its help.
    """
    failure_code: int
    """The exit code of a program that raises `InputError` or `SlotwiseError`."""
    modules: Mapping[str, str] = {}
    """The module of each program that shares one, and so is not in a module of its own name."""
    installer: str = ""
    """A module whose `install(folder)` adds what else belongs beside the links."""
    version: str = ""
    """What its programs print for `--version`: the release whose behaviour they follow."""
