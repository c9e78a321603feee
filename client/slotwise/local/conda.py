"""Installs programs from conda-forge: `python -m slotwise.local.conda PREFIX SPEC...`."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from slotwise.common.errors import InputError
from slotwise.common.home import locked

_COMPLETE = ".complete"


def is_installed(prefix: Path) -> bool:
    return (prefix / _COMPLETE).exists()


def install(prefix: Path, *specs: str) -> None:
    """Installs in a child process, whose umask lets PostgreSQL's user run what root installed."""
    command = [sys.executable, "-Pm", __name__, str(prefix), *specs]
    done = subprocess.run(command, umask=0o022, stderr=subprocess.PIPE, text=True)
    if not is_installed(prefix):
        cause = done.stderr.strip().rpartition("\n")[2]
        raise InputError(f"cannot fetch {' '.join(specs)} from conda-forge: {cause}")


async def _fetch(prefix: Path, specs: list[str], cache: Path) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=cache),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records, prefix, cache_dir=cache, execute_link_scripts=False, show_progress=False
    )


def _main(prefix: Path, specs: list[str]) -> None:
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with locked(prefix.with_name(f"{prefix.name}.lock")):
        if not is_installed(prefix):
            if (prefix / "conda-meta").exists():
                shutil.rmtree(prefix)
            with tempfile.TemporaryDirectory(dir=prefix.parent) as cache:
                asyncio.run(_fetch(prefix, specs, Path(cache)))
            os.sync()
            (prefix / _COMPLETE).touch()


if __name__ == "__main__":
    _main(Path(sys.argv[1]).absolute(), sys.argv[2:])
