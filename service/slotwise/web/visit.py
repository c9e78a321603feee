"""One request of a signed-in person, and the only way that a page reaches the services."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from datetime import UTC, tzinfo
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlencode
from zoneinfo import ZoneInfo

import jinja2
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse

from slotwise.api.services import Services
from slotwise.common.errors import InputError
from slotwise.common.ids import DEFAULT, parse_task_id
from slotwise.db.database import OUTAGE_ERRORS
from slotwise.server.errors import RefusedError, invalid
from slotwise.server.rpc import Call, check_role
from slotwise.server.tokens import Caller
from slotwise.tasks.queries.finder import hide_details
from slotwise.v1.pools_pb2 import GetPoolUsageRequest, PoolUsage
from slotwise.v1.task_pb2 import Task
from slotwise.v1.tasks_pb2 import GetTaskRequest
from slotwise.web.store import POOL_NAMES
from slotwise.web.terminal import plain
from slotwise.web.wording import FILTERS

Message = TypeVar("Message")
Reply = TypeVar("Reply")

CALL_SECONDS = 30
MAX_FORM_BYTES = 8192
_PAGES_REMEMBERED = 20


def _without_codes(value: object) -> object:
    """Every value that a template prints goes through this, since any name may hold such codes."""
    return plain(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("slotwise.web"),
    autoescape=True,
    finalize=_without_codes,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(FILTERS)
_templates.globals["now"] = time.time


def render(template: str, status: int = 200, **values: object) -> HTMLResponse:
    return HTMLResponse(_templates.get_template(template).render(values), status)


def done(message: str, **more: str) -> JSONResponse:
    """The answer to an action. A `location` is the page to go to next."""
    return JSONResponse({"message": plain(message), **more})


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
        self.finder = services.finder
        self.tasks = services.tasks
        self.pools = services.pools
        self.admin = services.admin
        self.pool = self.text("pool") or DEFAULT
        self.pool_names: list[str] = []

    async def read_pool_names(self) -> None:
        """Also chooses the first pool, if the address names none and there is no `default`."""
        # The page's own calls say more about an outage.
        with suppress(*OUTAGE_ERRORS):
            self.pool_names = sorted(await self.database.fetch(POOL_NAMES))
        if self.pool_names and not self.text("pool") and DEFAULT not in self.pool_names:
            self.pool = self.pool_names[0]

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

    async def task(self) -> Task:
        """The task that the address names."""
        return await self.call(self.tasks.get_task, GetTaskRequest(id=self.task_id))

    async def visible_tasks(self, ids: Iterable[str]) -> dict[str, Task]:
        """Those that exist and that the caller may see, as a listing gives them."""
        self.require(self.tasks.list_tasks)
        keys = []
        for task_id in ids:
            with suppress(InputError):
                keys.append(parse_task_id(task_id))
        tasks = [
            hide_details(view.to_task(), self.caller)
            for view in (await self.finder.existing(keys) if keys else [])
            if self.caller.sees(view.spec.task.namespace)
        ]
        return {task.id: task for task in tasks}

    async def pool_usage(self) -> PoolUsage:
        request = GetPoolUsageRequest(pool=self.pool)
        usage: PoolUsage = await self.call(self.pools.get_pool_usage, request)
        return usage

    def require(self, method: Callable[..., Any]) -> None:
        check_role(method, self.caller)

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

    def choice(self, name: str, choices: Collection[str]) -> str:
        """A parameter that must be one of these. The first is its default."""
        chosen = self.text(name) or next(iter(choices))
        if chosen not in choices:
            raise invalid(name, f"the {name} must be one of {', '.join(filter(None, choices))}")
        return chosen

    @property
    def task_id(self) -> str:
        return str(self.request.path_params["id"])

    @property
    def zone(self) -> tzinfo:
        """The browser's time zone, or UTC if this host does not know it."""
        try:
            return ZoneInfo(self.request.headers["time-zone"])
        except (KeyError, ValueError, OSError):
            return UTC

    @property
    def section(self) -> str:
        """The path of the menu's entry that this page belongs to."""
        first = "/" + self.request.url.path.split("/")[1]
        return {"/bot": "/bots", "/work": "/tasks"}.get(first, first)

    def link(self, path: str, **parameters: object) -> str:
        """A link to another page, of the same pool unless a `pool` is given."""
        pool = parameters.pop("pool", self.pool)
        is_only_pool = pool == DEFAULT and len(self.pool_names) < 2
        return _with_query(path, {"pool": "" if is_only_pool else pool, **parameters})

    def here(self, **parameters: object) -> str:
        """A link to this page, with these parameters changed."""
        return _with_query(self.request.url.path, {**self.request.query_params, **parameters})

    def next_page(self, token: str) -> str:
        """Page tokens only lead forwards, so the address carries the way back."""
        trail = [*self._trail(), self.text("page")][-_PAGES_REMEMBERED:]
        return self.here(page=token, back="\n".join(filter(None, trail)))

    def previous_page(self) -> str:
        *earlier, last = self._trail() or [""]
        return self.here(page=last, back="\n".join(earlier))

    def _trail(self) -> list[str]:
        return self.text("back").splitlines()

    def page(self, template: str, **values: Any) -> HTMLResponse:
        return render(template, visit=self, **values)


def _with_query(path: str, parameters: dict[str, object]) -> str:
    query = urlencode({name: value for name, value in parameters.items() if value})
    return f"{path}?{query}" if query else path
