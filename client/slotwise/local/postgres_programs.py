"""Finding PostgreSQL's programs: installed ones, or else conda-forge's."""

import glob
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs

from slotwise.common.errors import InputError
from slotwise.local import conda

OLDEST_MAJOR = 15
_FETCHED_MAJOR = 17

# Debian, Red Hat, SUSE and Homebrew keep the server off PATH.
_USUAL_FOLDERS = (
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/usr/lib/postgresql*/bin",
    "/opt/homebrew/opt/postgresql@*/bin",
    "/usr/local/opt/postgresql@*/bin",
)


def find_programs(major: int | None, account: dict[str, Any]) -> Path:
    """The folder of a PostgreSQL that `account` can run: of that major version, or the newest.

    SLOTWISE_POSTGRES names such a folder, or is `conda-forge` to pass over what is installed.
    """
    choice = os.environ.get("SLOTWISE_POSTGRES")
    if choice != "conda-forge":
        folders = [Path(choice).absolute()] if choice else _installed()
        majors = {folder: _major_version(folder, account) for folder in folders}
        for folder in sorted(majors, key=majors.__getitem__, reverse=True):
            if majors[folder] >= OLDEST_MAJOR and major in (None, majors[folder]):
                return folder
        if choice:
            wanted = major or f"{OLDEST_MAJOR} or later"
            raise InputError(f"SLOTWISE_POSTGRES: {choice} has no usable PostgreSQL {wanted}")
    return _fetched(major or _FETCHED_MAJOR)


def _installed() -> Iterator[Path]:
    if on_path := shutil.which("postgres"):
        yield Path(on_path).resolve().parent
    for pattern in _USUAL_FOLDERS:
        yield from map(Path, glob.glob(pattern))


def _major_version(folder: Path, account: dict[str, Any]) -> int:
    """The major version of the PostgreSQL in a folder, or 0 if it cannot be run."""
    try:
        output = subprocess.run(
            [folder / "postgres", "--version"], capture_output=True, text=True, cwd="/", **account
        ).stdout
    except OSError:
        return 0
    number = re.search(r"\d+", output)
    return int(number[0]) if number and (folder / "initdb").exists() else 0


def _fetched(major: int) -> Path:
    # The server's own user could not reach programs in root's home.
    cache = platformdirs.site_cache_path if os.geteuid() == 0 else platformdirs.user_cache_path
    prefix = cache("slotwise") / f"postgresql-{major}"
    if not conda.is_installed(prefix):
        print(f"Fetching PostgreSQL {major} from conda-forge into {prefix}.", file=sys.stderr)
        try:
            conda.install(prefix, f"postgresql={major}")
        except InputError as error:
            raise InputError(
                f"{error}\nInstall PostgreSQL {major}, or set SLOTWISE_DATABASE_URL to a server."
            ) from None
    return prefix / "bin"
