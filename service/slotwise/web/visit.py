"""One request of a signed-in person, and the only way that a page reaches the services."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlencode

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse

from slotwise.api.services import Services
from slotwise.common.ids import DEFAULT
from slotwise.server.errors import RefusedError, invalid
from slotwise.server.rpc import Call, check_role
from slotwise.server.tokens import Caller
from slotwise.web.store import POOL_NAMES
from slotwise.web.wording import FILTERS

Message = TypeVar("Message")
Reply = TypeVar("Reply")

CALL_SECONDS = 30
MAX_FORM_BYTES = 8192

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("slotwise.web"),
    autoescape=True,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(FILTERS)


def render(template: str, status: int = 200, **values: object) -> HTMLResponse:
    return HTMLResponse(_templates.get_template(template).render(values), status)


async def read_form(request: Request) -> dict[str, str]:
    body = b""
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_FORM_BYTES:
            raise invalid("form", f"it is over the limit of {MAX_FORM_BYTES} bytes")
    return {name: value.strip() for name, value in parse_qsl(body.decode(errors="replace"))}


class Visit:
    def __init__(self, services: Services, request: Request, caller: Caller) -> None:
        self.request = request
        self.caller = caller
        self.database = services.database
        self.blobs = services.store.blobs
        self.tasks = services.tasks
        self.pools = services.pools
        self.admin = services.admin

    async def call(
        self, method: Callable[[Message, Call], Awaitable[Reply]], request: Message
    ) -> Reply:
        """Calls the method that serves the RPC, after the same check of the role."""
        check_role(method, self.caller)
        return await method(request, Call(self.caller, CALL_SECONDS))

    def stream(
        self, method: Callable[[Message, Call], AsyncIterator[Reply]], request: Message
    ) -> AsyncIterator[Reply]:
        check_role(method, self.caller)
        return method(request, Call(self.caller, CALL_SECONDS))

    def may(self, method: Callable[..., Any]) -> bool:
        try:
            check_role(method, self.caller)
        except RefusedError:
            return False
        return True

    def text(self, name: str) -> str:
        """A parameter of the query string."""
        return self.request.query_params.get(name, "").strip()

    def number(self, name: str, bits: int) -> int:
        text = self.request.path_params.get(name) or self.text(name) or "0"
        if not (text.isdecimal() and len(text) < 20 and int(text) < 2 ** (bits - 1)):
            raise invalid(name, "it must be a whole number, and in range")
        return int(text)

    @property
    def pool(self) -> str:
        return self.text("pool") or DEFAULT

    @property
    def section(self) -> str:
        return "/" + self.request.url.path.split("/")[1]

    def link(self, path: str, **parameters: object) -> str:
        """A link to another page of the same pool."""
        return _with_query(path, {"pool": self.text("pool"), **parameters})

    def here(self, **parameters: object) -> str:
        """A link to this page, with these parameters changed."""
        return _with_query(self.request.url.path, {**self.request.query_params, **parameters})

    async def page(self, template: str, **values: Any) -> HTMLResponse:
        names = sorted({self.pool, *await self.database.fetch(POOL_NAMES)})
        return render(template, visit=self, pools=names, **values)


def _with_query(path: str, parameters: dict[str, object]) -> str:
    query = urlencode({name: value for name, value in parameters.items() if value})
    return f"{path}?{query}" if query else path
