"""`slotwise bsub`, `bjobs`, `bkill` and `lsf-links`."""

import os
import sys
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from slotwise.cli.main import LSF_PROGRAMS
from slotwise.client import SlotwiseError
from slotwise.common.errors import InputError
from slotwise.compat.lsf.jobs import LSF_FAILURE
from slotwise.terminal.failures import report_failure
from slotwise.terminal.output import say

Words = Annotated[list[str] | None, typer.Argument(metavar="ARGUMENTS", help="As in LSF.")]


def bsub(words: Words = None) -> None:
    """Submit a command, or a script with #BSUB lines on standard input, as LSF does.

    The options are -J -q -n -R -W -M -P -m -w -o -e -oo -eo -cwd -env -gpu -K -x and -H.
    """
    from slotwise.compat.lsf.bsub import bsub

    _run(bsub, words)


def bjobs(words: Words = None) -> None:
    """List jobs as LSF does. The options are -a -d -p -r -s -w -u -q -J -P -o -noheader -json."""
    from slotwise.compat.lsf.bjobs import bjobs

    _run(bjobs, words)


def bkill(words: Words = None) -> None:
    """Cancel jobs as LSF does: by id, 0 for all of yours, or with -J, -q or -u."""
    from slotwise.compat.lsf.bkill import bkill

    _run(bkill, words)


def _run(program: Callable[[Sequence[str]], int], words: list[str] | None) -> None:
    try:
        code = program(words or [])
    except (InputError, SlotwiseError) as error:
        report_failure(error)
        code = LSF_FAILURE
    raise typer.Exit(code)


def lsf_links(
    folder: Annotated[
        Path | None,
        typer.Argument(metavar="DIR", help="The default is the folder that slotwise is in."),
    ] = None,
) -> None:
    """Make links named bsub, bjobs and bkill, so that LSF scripts run unchanged."""
    program = Path(sys.argv[0]).absolute()
    if program.name != "slotwise":
        program = Path(sysconfig.get_path("scripts"), "slotwise")
    if not program.exists():
        raise InputError("cannot find the `slotwise` program; run this command through it")
    folder = folder or program.parent
    links = [folder / name for name in LSF_PROGRAMS]
    missing = [link for link in links if link.resolve() != program.resolve()]
    for link in missing:
        if os.path.lexists(link):
            raise InputError(f"{link} exists and is not Slotwise's; name another folder")
    folder.mkdir(parents=True, exist_ok=True)
    for link in missing:
        link.symlink_to(program)
    say(f"{', '.join(LSF_PROGRAMS)} are in {folder}. Keep it ahead of LSF's own in PATH.")
