"""Finds the farm to talk to, and the token for it."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from slotwise.common.errors import InputError, quoted

_DEFAULT_PORT = 7470
_ADDRESS = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+)(?::([0-9]{1,5}))?", re.ASCII)


class NoFarmError(InputError):
    """No server is configured, and the local farm is not running."""


@dataclass(frozen=True, slots=True)
class Connection:
    server: str
    token: str = field(repr=False)
    tls_ca: Path | None = None


def find_connection(
    server: str | None = None,
    token: str | None = None,
    tls_ca: str | os.PathLike[str] | None = None,
) -> Connection:
    """Completes what is given from the environment or, with no server there, the local farm."""
    server = (server or os.environ.get("SLOTWISE_SERVER", "")).strip()
    token = (token or os.environ.get("SLOTWISE_TOKEN", "")).strip()
    tls_ca = tls_ca or os.environ.get("SLOTWISE_TLS_CA")
    if not re.fullmatch(r"[!-~]*", token):
        raise InputError("the token has a character that no token has; check SLOTWISE_TOKEN")
    if not server:
        return _local_farm(token)
    address = _ADDRESS.fullmatch(server)
    if not address:
        raise InputError(f"{quoted(server)} is not a server; set SLOTWISE_SERVER to HOST:PORT")
    if not token:
        raise InputError(f"{server} needs a token; set SLOTWISE_TOKEN")
    server = f"{address[1]}:{address[2] or _DEFAULT_PORT}"
    return Connection(server, token, Path(tls_ca) if tls_ca else None)


def _local_farm(token: str) -> Connection:
    from slotwise.common.home import running_farm

    farm = running_farm()
    if farm is None:
        raise NoFarmError(
            "no farm is running here; start one with `slotwise up`, or set SLOTWISE_SERVER"
        )
    return Connection(farm.server, token or farm.token, Path(farm.tls_ca) if farm.tls_ca else None)


def default_pool() -> str:
    """The pool that SLOTWISE_POOL names. Empty means the pool `default`."""
    return os.environ.get("SLOTWISE_POOL", "").strip()
