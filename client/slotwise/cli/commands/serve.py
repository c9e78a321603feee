from functools import partial
from typing import Annotated

import typer

from slotwise.common.process import SERVER_STOP_SECONDS, collect_garbage_rarely, run_role

app = typer.Typer(
    help="Run the API or a backend in the foreground, on the database at SLOTWISE_DATABASE_URL.",
    no_args_is_help=True,
)

ListenOption = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Where to serve gRPC. Beyond loopback it needs TLS."),
]


@app.command()
def api(
    listen: ListenOption = None,
    web_listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where to serve the dashboard.")
    ] = None,
) -> None:
    """Serve the API and the dashboard. Run as many as you like."""
    collect_garbage_rarely()
    from slotwise.api.main import serve
    from slotwise.api.settings import ApiSettings
    from slotwise.web.server import serve_dashboard

    settings = ApiSettings.load(listen=listen, web_listen=web_listen)
    run_role("api", partial(serve, settings, serve_dashboard), stop_seconds=SERVER_STOP_SECONDS)


@app.command()
def backend(
    listen: ListenOption = None,
    advertise: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where bots and workers can reach it.")
    ] = None,
    pool: Annotated[str | None, typer.Option(help="The pool to schedule.")] = None,
) -> None:
    """Schedule one pool. Of several backends for a pool, one leads and the rest stand by."""
    collect_garbage_rarely()
    from slotwise.backend.main import serve
    from slotwise.backend.settings import BackendSettings

    settings = BackendSettings.load(listen=listen, advertise=advertise, pool=pool)
    run_role("backend", partial(serve, settings), stop_seconds=SERVER_STOP_SECONDS)
