"""How commands reach the farm."""

from slotwise.client.blocking import Client
from slotwise.client.connection import Connection, NoFarmError, find_connection
from slotwise.terminal.output import say

# Long enough for a server to restart, and short enough to wait for at a prompt.
_RETRY_SECONDS = 15


def connect(*, start_local_farm: bool = False, retry_seconds: float = _RETRY_SECONDS) -> Client:
    """A client of the configured farm, or else of the local one. Use it in a `with` block."""
    connection = _find_or_start() if start_local_farm else find_connection()
    return Client(
        connection.server,
        connection.token,
        tls_ca=connection.tls_ca,
        retry_seconds=retry_seconds,
        on_outage=lambda error: say(f"{error}; still trying"),
        on_notice=say,
    )


def _find_or_start() -> Connection:
    try:
        return find_connection()
    except NoFarmError:
        from slotwise.local.control import start_farm

        say("No server is configured, so starting the local farm. `slotwise down` stops it.")
        start_farm()
        return find_connection()
