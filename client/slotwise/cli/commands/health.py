import os
from pathlib import Path
from typing import Annotated

import typer

from slotwise.cli.probe import find_trouble
from slotwise.common.errors import InputError


def health(
    address: Annotated[str, typer.Argument(metavar="HOST:PORT", help="An API or a backend.")],
    alive: Annotated[
        bool, typer.Option("--alive", help="Ask only if it is up, as a liveness probe should.")
    ] = False,
) -> None:
    """Exit 0 if that server is up and can store work.

    It needs no token, so containers can use it as a probe.
    """
    tls_ca = os.environ.get("SLOTWISE_TLS_CA")
    if trouble := find_trouble(address, Path(tls_ca) if tls_ca else None, storage=not alive):
        raise InputError(f"{address} can't store work: {trouble}")
