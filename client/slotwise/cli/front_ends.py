"""The commands that each front end adds: its programs, and one that makes links to them."""

import importlib
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Annotated

import typer

from slotwise.common.errors import InputError
from slotwise.compat import lsf, slurm
from slotwise.compat.front_end import FrontEnd
from slotwise.terminal.failures import report_failure
from slotwise.terminal.output import say

FRONT_ENDS = [lsf.LSF, slurm.SLURM]

PROGRAMS = {name: front_end for front_end in FRONT_ENDS for name in front_end.programs}
"""Called by one of these names, through a link, `slotwise` is that program."""


def _load_module(front_end: FrontEnd, name: str) -> ModuleType:
    return importlib.import_module(f"slotwise.compat.{front_end.scheduler.lower()}.{name}")


def _load_program(name: str) -> Callable[[Sequence[str]], int]:
    module = _load_module(PROGRAMS[name], PROGRAMS[name].modules.get(name, name))
    program: Callable[[Sequence[str]], int] = getattr(module, name)
    return program


def run_program(name: str, words: Sequence[str]) -> int:
    from slotwise.client import SlotwiseError

    if PROGRAMS[name].version and list(words) in (["-V"], ["--version"]):
        print(PROGRAMS[name].version)
        return 0
    try:
        return _load_program(name)(words)
    except (InputError, SlotwiseError) as error:
        report_failure(error)
        return PROGRAMS[name].failure_code


def program_command(name: str) -> Callable[..., None]:
    arguments = typer.Argument(metavar="ARGUMENTS", help=f"As in {PROGRAMS[name].scheduler}.")

    def command(words: Annotated[list[str] | None, arguments] = None) -> None:
        raise typer.Exit(run_program(name, words or []))

    command.__doc__ = _load_program(name).__doc__
    return command


def links_summary(front_end: FrontEnd) -> str:
    first, second, *_ = front_end.programs
    return f"Make links named {first}, {second} and so on"


def links_command(front_end: FrontEnd) -> Callable[..., None]:
    argument = typer.Argument(metavar="DIR", help="The default is the folder that slotwise is in.")

    def command(folder: Annotated[Path | None, argument] = None) -> None:
        _make_links(front_end, folder)

    purpose = f"so that {front_end.scheduler} scripts run unchanged"
    command.__doc__ = f"{links_summary(front_end)}, {purpose}."
    return command


def _make_links(front_end: FrontEnd, folder: Path | None) -> None:
    import sysconfig

    program = Path(sys.argv[0]).absolute()
    if program.name != "slotwise":
        program = Path(sysconfig.get_path("scripts"), "slotwise")
    if not program.exists():
        raise InputError("cannot find the `slotwise` program; run this command through it")
    folder = folder or program.parent
    links = [folder / name for name in front_end.programs]
    missing = [link for link in links if link.resolve() != program.resolve()]
    for link in missing:
        if os.path.lexists(link):
            raise InputError(f"{link} exists and is not Slotwise's; name another folder")
    folder.mkdir(parents=True, exist_ok=True)
    for link in missing:
        link.symlink_to(program)
    say(f"The links are in {folder}. Keep it ahead of {front_end.scheduler}'s own in PATH.")
    if front_end.installer:
        _load_module(front_end, front_end.installer).install(folder)
