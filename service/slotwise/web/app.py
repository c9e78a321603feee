"""The dashboard's routes, and what is done for each: signing in, headers and errors.

No request is trusted for anything that a browser adds by itself, only for its `Authorization`
header. Another site cannot set that, so it cannot make a browser act here.
"""

import asyncio
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from importlib import resources

import grpc
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from slotwise.api.services import Services
from slotwise.server.errors import RefusedError, denied, invalid, not_found, unavailable
from slotwise.server.rpc import READERS, as_refusal
from slotwise.server.tokens import Caller, Role
from slotwise.web import bot_pages, output_pages, pool_pages, task_actions, task_pages, usage_page
from slotwise.web.sign_ins import SignIns
from slotwise.web.visit import CALL_SECONDS, Visit, read_form, render

Handler = Callable[[Visit], Awaitable[Response]]
OpenHandler = Callable[[Services, Request], Awaitable[Response]]

_PAGES: dict[str, Handler] = {
    "/": pool_pages.overview,
    "/work": pool_pages.work,
    "/bots": bot_pages.bots,
    "/bots/demand": bot_pages.demand,
    "/bot": bot_pages.bot,
    "/bot/failures": bot_pages.failures,
    "/queues": pool_pages.queues,
    "/licences": pool_pages.licences,
    "/dead-letters": pool_pages.dead_letters,
    "/usage": usage_page.usage,
    "/find": task_pages.find,
    "/tasks": task_pages.tasks,
    "/tasks/{id}": task_pages.task,
    "/tasks/{id}/why": task_pages.why,
    "/tasks/{id}/waits": task_pages.waits,
    "/tasks/{id}/output": output_pages.output,
    "/tasks/{id}/download": output_pages.download,
}
_ACTIONS: dict[str, Handler] = {
    "/bots/drain": bot_pages.drain,
    "/bots/undrain": bot_pages.undrain,
    "/bots/remove": bot_pages.remove,
    "/bots/maintenance": bot_pages.plan_maintenance,
    "/queues/stop": pool_pages.stop_queue,
    "/queues/resume": pool_pages.resume_queue,
    "/dead-letters/{id}/retry": pool_pages.retry_dead_letter,
    "/tasks/{id}/cancel": task_actions.cancel,
    "/tasks/{id}/hold": task_actions.hold,
    "/tasks/{id}/release": task_actions.release,
    "/tasks/{id}/suspend": task_actions.suspend,
    "/tasks/{id}/resume": task_actions.resume,
    "/tasks/{id}/requeue": task_actions.requeue,
    "/tasks/{id}/retry": task_actions.retry,
    "/tasks/{id}/delete": task_actions.delete,
}
_STATIC_TYPES = {
    "app.css": "text/css",
    "app.js": "text/javascript",
    "morph.js": "text/javascript",
    "icon.svg": "image/svg+xml",
}

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_BAD_TOKEN = (
    "That token is unknown, revoked or expired. "
    "Paste all of a current one, or run `slotwise ui` to sign in without it."
)
_HTTP_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    grpc.StatusCode.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    grpc.StatusCode.PERMISSION_DENIED: HTTPStatus.FORBIDDEN,
    grpc.StatusCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    grpc.StatusCode.FAILED_PRECONDITION: HTTPStatus.CONFLICT,
    grpc.StatusCode.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
    grpc.StatusCode.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED: HTTPStatus.SERVICE_UNAVAILABLE,
}


def routes() -> list[tuple[str, str, OpenHandler]]:
    return [
        *(("GET", path, _signed_in(handler)) for path, handler in _PAGES.items()),
        *(("POST", path, _signed_in(handler)) for path, handler in _ACTIONS.items()),
        ("POST", "/sign-in", _sign_in),
        ("POST", "/sign-out", _sign_out),
        ("GET", "/static/{name}", _static),
    ]


def create_app(services: Services) -> Starlette:
    def endpoint(handler: OpenHandler) -> Callable[..., Awaitable[Response]]:
        async def respond(request: Request, _error: Exception | None = None) -> Response:
            response = await _answer(handler, services, request)
            response.headers.update(_HEADERS)
            return response

        return respond

    app = Starlette(
        routes=[Route(path, endpoint(one), methods=[method]) for method, path, one in routes()],
        exception_handlers=dict.fromkeys((404, 405), endpoint(_signed_in(_no_such_page))),
    )
    app.router.redirect_slashes = False
    return app


async def _answer(handler: OpenHandler, services: Services, request: Request) -> Response:
    try:
        if request.method == "POST" and _is_from_another_site(request):
            raise denied("the dashboard takes no requests from other sites")
        if "%00" in f"{request.scope['raw_path']}{request.scope['query_string']}":
            raise invalid("address", "it holds a NUL character")
        async with asyncio.timeout(CALL_SECONDS):
            return await services.database.connections.unless_silent(handler(services, request))
    except (TimeoutError, ClientDisconnect):
        return _failure(request, unavailable("this took too long; try again"))
    except Exception as error:
        return _failure(request, as_refusal(error))


def _is_from_another_site(request: Request) -> bool:
    """Whether another site sent it. Only signing in needs this, as it carries no key."""
    return request.headers.get("sec-fetch-site", "same-origin") != "same-origin"


def _failure(request: Request, refusal: RefusedError) -> Response:
    status = _HTTP_STATUSES.get(refusal.code, HTTPStatus.INTERNAL_SERVER_ERROR)
    visit = getattr(request.state, "visit", None)
    if request.method == "POST":
        response: Response = JSONResponse({"error": refusal.message}, status)
    elif status == HTTPStatus.UNAUTHORIZED:
        # Someone who has not tried to sign in has done nothing wrong.
        has_tried = "authorization" in request.headers
        response = render("sign_in.html", status, message=refusal.message if has_tried else "")
    else:
        response = render(
            "error.html", status, visit=visit, heading=status.phrase, message=refusal.message
        )
    if status == HTTPStatus.UNAUTHORIZED:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _signed_in(handler: Handler) -> OpenHandler:
    async def answer(services: Services, request: Request) -> Response:
        scheme, secret = _authorization(request)
        if scheme == "session":
            secret = await SignIns(services.database).token(secret)
        elif scheme != "bearer":
            secret = ""
        request.state.visit = visit = Visit(services, request, await _person(services, secret))
        await visit.read_pool_names()
        return await handler(visit)

    return answer


def _authorization(request: Request) -> tuple[str, str]:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    return scheme.lower(), secret.strip()


async def _person(services: Services, token: str) -> Caller:
    if not token:
        raise RefusedError(grpc.StatusCode.UNAUTHENTICATED, "Sign in first.")
    try:
        caller = await services.authenticator.caller(token)
    except RefusedError as refusal:
        if refusal.code != grpc.StatusCode.UNAUTHENTICATED:
            raise
        raise RefusedError(refusal.code, _BAD_TOKEN) from None
    if caller.role not in (Role.ADMIN, *READERS):
        raise denied(f"the dashboard takes an admin, user or viewer token, not a {caller.role}'s")
    return caller


async def _sign_in(services: Services, request: Request) -> Response:
    form = await read_form(request)
    ticket = form.get("ticket")
    token = (
        await SignIns(services.database).redeem_ticket(ticket) if ticket else form.get("token", "")
    )
    return JSONResponse(
        {"session": await SignIns(services.database).open(await _person(services, token))}
    )


async def _sign_out(services: Services, request: Request) -> Response:
    await SignIns(services.database).close(_authorization(request)[1])
    return JSONResponse({"session": None})


async def _static(_: Services, request: Request) -> Response:
    name = request.path_params["name"]
    if name not in _STATIC_TYPES:
        raise not_found("path", "there is no such file")
    content = (resources.files("slotwise.web") / "static" / name).read_bytes()
    return Response(content, media_type=_STATIC_TYPES[name])


async def _no_such_page(_: Visit) -> Response:
    raise not_found("path", "there is no such page")
