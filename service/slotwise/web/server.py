"""Serving the dashboard from the API's process, and the RPC that lets a browser in."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager

import structlog
import uvicorn
from google.protobuf.empty_pb2 import Empty

from slotwise.api.services import Services
from slotwise.api.settings import ApiSettings
from slotwise.common.channels import is_loopback
from slotwise.common.errors import InputError
from slotwise.common.times import to_duration
from slotwise.server.errors import failed_precondition
from slotwise.server.rpc import READERS, Call, allow
from slotwise.v1 import dashboard_pb2
from slotwise.v1.dashboard_pb2 import SignInTicket
from slotwise.web.app import create_app
from slotwise.web.sign_ins import TICKET_LIFETIME, SignIns

log = structlog.get_logger()

DEFAULT_PORT = 7472
MAX_CONNECTIONS = 1000
_SHUTDOWN_GRACE_SECONDS = 1


class _EmbeddedServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to the API, which then stops this server."""
        yield


class Dashboard:
    def __init__(self, settings: ApiSettings, services: Services) -> None:
        self._settings = settings
        self._services = services
        self._port = 0

    @allow(*READERS)
    async def create_sign_in_ticket(self, _: Empty, call: Call) -> SignInTicket:
        if not self._port:
            raise failed_precondition("this server's dashboard is off; see SLOTWISE_WEB_LISTEN")
        return SignInTicket(
            ticket=await SignIns(self._services.database).create_ticket(call.caller),
            lifetime=to_duration(TICKET_LIFETIME.total_seconds()),
            url=self._settings.web_url,
            port=self._port,
            tls=self._settings.tls_cert is not None,
        )

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        if self._settings.web_listen == "off":
            yield
            return
        with _bind(self._settings) as listener:
            server = _EmbeddedServer(self._config())
            running = asyncio.create_task(server.serve([listener]))
            self._port = listener.getsockname()[1]
            log.info("serving the dashboard", port=self._port)
            try:
                yield
            finally:
                server.should_exit = True
                await running

    def _config(self) -> uvicorn.Config:
        config = uvicorn.Config(
            create_app(self._services),
            ssl_certfile=self._settings.tls_cert,
            ssl_keyfile=self._settings.tls_key,
            limit_concurrency=MAX_CONNECTIONS,
            timeout_graceful_shutdown=_SHUTDOWN_GRACE_SECONDS,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            # Its lines are not JSON, and the app logs its own failures.
            log_config=None,
            log_level="critical",
            access_log=False,
        )
        # Here, so that a bad certificate stops the API from starting.
        config.load()
        return config


def serve_dashboard(settings: ApiSettings, services: Services) -> AbstractAsyncContextManager[None]:
    """The dashboard as a `FrontEnd` of the API."""
    dashboard = Dashboard(settings, services)
    services.add(dashboard_pb2.DESCRIPTOR, "Dashboard", dashboard)
    return dashboard.serving()


def _bind(settings: ApiSettings) -> socket.socket:
    api_host = settings.listen.rpartition(":")[0]
    address = settings.web_listen or f"{api_host}:{DEFAULT_PORT}"
    if not is_loopback(address) and not (settings.tls_cert and settings.tls_key):
        raise InputError(
            f"serving the dashboard on {address} needs both SLOTWISE_TLS_CERT and "
            "SLOTWISE_TLS_KEY; `slotwise tls` makes them"
        )
    try:
        try:
            return _listen(address)
        except OSError:
            if settings.web_listen:
                raise
            # Another replica on this host has the default port. `slotwise ui` finds any port.
            return _listen(f"{api_host}:0")
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(f"cannot serve the dashboard on {address}: {error}") from None


def _listen(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server(
        (host.strip("[]"), int(port)), family=family, dualstack_ipv6=host == "[::]"
    )
