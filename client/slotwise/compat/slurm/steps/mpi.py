"""Keeping an MPI program from running as separate copies, each of which takes itself for rank 0."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping

from slotwise.common.errors import InputError

_MPI_LIBRARY = re.compile(rb"^\s*libmpi(ch|fort|_\w+)?\.so", re.MULTILINE)


def refuse_mpi_program(name: str, folder: str, env: Mapping[str, str]) -> None:
    """Raises if the program is linked with MPI. One that this host can't examine passes."""
    path = os.path.join(folder, name) if "/" in name else name
    program, ldd = shutil.which(path, path=env.get("PATH")), shutil.which("ldd")
    if not (program and ldd):
        return
    listing = subprocess.run([ldd, os.path.abspath(program)], capture_output=True, check=False)
    if _MPI_LIBRARY.search(listing.stdout):
        raise InputError(
            f"{name} is linked with MPI, and srun would run separate one-rank copies of it; "
            "start it with mpiexec, or pass --mpi=none if you want the copies"
        )
