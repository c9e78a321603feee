"""`slotwise ui`."""

import html
import os
import tempfile
import webbrowser
from pathlib import Path
from typing import Annotated

import platformdirs
import typer
from google.protobuf.empty_pb2 import Empty

from slotwise.common.errors import printable
from slotwise.terminal.connect import connect
from slotwise.terminal.output import JsonOption, print_json, say


def ui(
    browser: Annotated[bool, typer.Option(help="Open a browser, if there is one.")] = True,
    json: JsonOption = False,
) -> None:
    """Open the dashboard, signed in. The address that this prints signs one browser in."""
    with connect() as client:
        ticket = client.dashboard.CreateSignInTicket(Empty())
        host = client.connection.server.rpartition(":")[0]
    address = ticket.url or f"{'https' if ticket.tls else 'http'}://{host}:{ticket.port}"
    # Browsers send no fragment to any server, so no proxy logs the ticket.
    link = f"{address.rstrip('/')}/#ticket={ticket.ticket}"
    if json:
        print_json({"url": link, "address": address, "expires_in": ticket.lifetime.seconds})
        return
    print(printable(link), flush=True)
    say(f"This address signs you in once, within {ticket.lifetime.seconds // 60} minutes.")
    if browser and _has_browser():
        webbrowser.open(_private_redirect(link).as_uri())


def _has_browser() -> bool:
    """Whether a graphical browser can open. A text browser cannot run the dashboard."""
    on_desktop = any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")))
    return on_desktop or os.uname().sysname == "Darwin"


def _private_redirect(link: str) -> Path:
    """Passes the address in a private file, as others can read a browser's command line."""
    folder = platformdirs.user_cache_path("slotwise", ensure_exists=True)
    with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
        file.write(f'<meta http-equiv="refresh" content="0;url={html.escape(link)}">\n')
    return Path(file.name).replace(folder / "sign-in.html")
