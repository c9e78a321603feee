"""LSF's configuration files, from which both tools and `bsub` learn the unit of memory."""

import os
import re
import shlex
from pathlib import Path

from slotwise.common.errors import InputError, quoted
from slotwise.common.home import Home
from slotwise.common.outfiles import write_whole
from slotwise.terminal.output import say

CLUSTER = "slotwise"
UNIT_SETTING = "LSF_UNIT_FOR_LIMITS"

_PARAMETERS_FILE = f"lsbatch/{CLUSTER}/configdir/lsb.params"
_DEFAULT_UNIT = "MB"


def site_unit() -> str | None:
    """Returns the unit of a bare amount of memory, or None for an lsf.conf that names none.

    With None, LSF counts `-M` in KB and a resource request in MB.
    """
    unit = os.environ.get(UNIT_SETTING, "").strip()
    if not unit:
        if not (path := conf_file()):
            return _DEFAULT_UNIT
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        if not (units := re.findall(rf"""(?m)^\s*{UNIT_SETTING}\s*=\s*["']?(\w+)""", text)):
            return None
        unit = units[-1]
    if not re.fullmatch(r"[KMGT]B?", unit, re.IGNORECASE):
        raise InputError(f"{UNIT_SETTING} must be KB, MB, GB or TB, not {quoted(unit)}")
    return f"{unit[0].upper()}B"


def conf_file() -> Path | None:
    """Returns the lsf.conf that tools would read, if there is one."""
    folder = os.environ.get("LSF_ENVDIR") or os.environ.get("LSF_CONFDIR") or "/etc"
    path = Path(folder, "lsf.conf")
    return path if path.is_file() else None


def conf_folder() -> Path:
    """Returns a folder with all the files that tools open. Failing the site's, it makes one."""
    if (path := conf_file()) and (path.parent / _PARAMETERS_FILE).is_file():
        return path.parent
    home = Home.find()
    home.create()
    _write_missing(home.path / "lsf")
    return home.path / "lsf"


def install(links: Path) -> None:
    """Writes the files into a folder beside the links, with a profile that points tools at it."""
    folder = links.absolute() / "lsf-conf"
    _write_missing(folder)
    profile = folder / "profile.lsf"
    profile.write_text(
        f"export LSF_ENVDIR={shlex.quote(str(folder))}\n"
        f'export PATH={shlex.quote(str(folder.parent))}:"$PATH"\n'
    )
    say(f"Put `. {profile}` in your shell's profile, so that tools find the unit of memory.")


def _write_missing(folder: Path) -> None:
    files = {
        "lsf.conf": f"{UNIT_SETTING}={_DEFAULT_UNIT}\n",
        _PARAMETERS_FILE: "Begin Parameters\nEnd Parameters\n",
    }
    for name, text in files.items():
        if not (path := folder / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with write_whole(path) as file:
                file.write(text.encode())
