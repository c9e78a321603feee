"""Serving gRPC: who may call what, overload, and errors, the same way for every method.

A service is a class with one method for each RPC, named in snake case and marked with `@allow`.
It takes the request and a `Call`. A server refuses to start if one is missing or unmarked.
"""

import asyncio
import collections
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, aclosing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, TypeVar

import grpc
import structlog
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import Counter

from slotwise.common.channels import KEEPALIVE_MS, SHARED_OPTIONS, STATUS_DETAILS_KEY, is_loopback
from slotwise.common.errors import InputError
from slotwise.common.process import raise_open_file_limit
from slotwise.db.database import OUTAGE_ERRORS
from slotwise.db.storage import StorageProbe, outage_cause
from slotwise.server.call_streams import ServedStream
from slotwise.server.errors import (
    RefusedError,
    denied,
    if_cut_off,
    invalid,
    overloaded,
    unavailable,
)
from slotwise.server.health import HealthService
from slotwise.server.settings import ListenSettings
from slotwise.server.token_watch import TokenWatch
from slotwise.server.tokens import Authenticator, Caller, Role
from slotwise.server.turns import turn
from slotwise.v1 import call_streams_pb2

log = structlog.get_logger()

Context = grpc.aio.ServicerContext[Any, Any]
Request = TypeVar("Request", bound=Message)
Handler = TypeVar("Handler", bound=Callable[..., Any])

READERS = (Role.USER, Role.VIEWER)

MAX_OPEN_CALLS = 10_000
"""The limit on people's calls. Bots and workers don't count, so no crowd can shut them out."""

MAX_CALL_STREAMS = 10_000
"""Past this many, people get no call stream, and so make plain calls."""

_CALLS_ALWAYS_ALLOWED = 20
"""Each user may open this many past the limit, so that no user can shut another out."""
_LIGHT_BYTES = 2**16
_MACHINES = (Role.BOT, Role.WORKER)
_SHUTDOWN_GRACE_SECONDS = 2
_IF_CUT_OFF = if_cut_off("the call was cut off; try again")

_REFUSALS = Counter("slotwise_rpc_refusals", "Calls that ended in an error.", ["code"])

_OPTIONS = [
    *SHARED_OPTIONS,
    ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_MS // 2),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_time_ms", 60_000),
    # Two servers on one port would each get some of its calls.
    ("grpc.so_reuseport", 0),
    # gRPC cancels calls that queue beyond these; thousands of bots can arrive in one instant.
    ("grpc.server.max_pending_requests", 50_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
]


@dataclass(slots=True)
class Call:
    caller: Caller
    seconds_left: float | None = None
    """The time until the caller's deadline, measured at the start of the call."""
    outlives_token: bool = False
    """A handler sets this to keep its stream open after the token is revoked or has expired."""


def allow(*roles: Role) -> Callable[[Handler], Handler]:
    """Opens a method to these roles, and to admins."""

    def mark(handler: Handler) -> Handler:
        handler.__dict__["roles"] = frozenset({Role.ADMIN, *roles})
        return handler

    return mark


def check_role(handler: Callable[..., Any], caller: Caller) -> None:
    roles: frozenset[Role] = handler.__dict__["roles"]
    if caller.role not in roles:
        needed = " or ".join(sorted(roles))
        raise denied(f"this needs a token with the role {needed}, not {caller.role}")


def as_refusal(error: Exception) -> RefusedError:
    """What a caller is told of any failure. The unforeseen is logged and not shown."""
    if isinstance(error, RefusedError):
        return error
    if isinstance(error, InputError):
        return RefusedError(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    if isinstance(error, OUTAGE_ERRORS):
        return unavailable(f"{outage_cause(error)}; try again")
    log.error("a call failed", exc_info=error)
    return RefusedError(grpc.StatusCode.INTERNAL, "internal error; see the server's log")


def _counted_refusal(error: Exception) -> RefusedError:
    refusal = as_refusal(error)
    _REFUSALS.labels(refusal.code.name).inc()
    return refusal


async def _abort(context: Context, error: Exception) -> NoReturn:
    refusal = _counted_refusal(error)
    details = ((STATUS_DETAILS_KEY, refusal.status().SerializeToString()),)
    await context.abort(refusal.code, str(refusal), details)


async def _abort_stream(context: Context, error: Exception) -> None:
    """Tells the caller of the error, unless the error is that the caller has gone."""
    if not (context.done() or isinstance(error, grpc.aio.InternalError)):
        await _abort(context, error)


def _secret(context: Context) -> str:
    header = dict(context.invocation_metadata() or ()).get("authorization", "")
    scheme, _, secret = str(header).partition(" ")
    if scheme.lower() != "bearer" or not secret:
        raise RefusedError(
            grpc.StatusCode.UNAUTHENTICATED,
            "this call needs the header `authorization: Bearer TOKEN`",
        )
    return secret.strip()


def _decoded(kind: type[Request], data: bytes) -> Request:
    """Decodes a request. gRPC would report a failure as UNKNOWN, which callers try again."""
    try:
        return kind.FromString(data)
    except DecodeError:
        problem = f"it is not a {kind.DESCRIPTOR.name}, or has a string that is not UTF-8"
        raise invalid("request", problem) from None


def _turn_to_serve(data: bytes, call: Call) -> AbstractAsyncContextManager[None]:
    """A turn for a large call. Bots and workers need none, as their calls serve many users."""
    is_heavy = len(data) > _LIGHT_BYTES and call.caller.role not in _MACHINES
    return turn(call.caller.name, heavy=is_heavy, size_bytes=len(data))


async def _each_in_turn(
    kind: type[Message], messages: AsyncIterator[bytes], call: Call
) -> AsyncGenerator[Message]:
    """Decodes a stream. A large message has a turn only while it is handled."""
    async for data in messages:
        async with turn(call.caller.name, heavy=len(data) > _LIGHT_BYTES):
            yield _decoded(kind, data)


class RpcServer:
    def __init__(
        self, settings: ListenSettings, authenticator: Authenticator, storage: StorageProbe
    ) -> None:
        self._settings = settings
        self._authenticator = authenticator
        self._token_watch = TokenWatch(authenticator)
        self._watching: asyncio.Task[None] | None = None
        self._server = grpc.aio.server(options=_OPTIONS)
        self._health = HealthService(storage)
        self._service_names: list[str] = []
        self._open_calls = 0
        self._open_calls_by_user: collections.Counter[str] = collections.Counter()
        self._unary_methods: dict[str, tuple[Callable[..., Any], type[Message]]] = {}
        """The handler and the kind of request, by the method's path."""
        self._call_streams: set[ServedStream] = set()
        self._is_stopping = False
        encode = call_streams_pb2.CarriedReplies.SerializeToString
        carry: Any = grpc.stream_stream_rpc_method_handler(self._carry_calls, None, encode)
        self._serve(call_streams_pb2.DESCRIPTOR.services_by_name["CallStreams"], CarryCalls=carry)

    def add(self, descriptor: ServiceDescriptor, service: object) -> None:
        handlers = {method.name: self._handler(method, service) for method in descriptor.methods}
        self._serve(descriptor, **handlers)

    def _serve(
        self, descriptor: ServiceDescriptor, **handlers: "grpc.RpcMethodHandler[Any, Any]"
    ) -> None:
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(descriptor.full_name, handlers)]
        )
        self._service_names.append(descriptor.full_name)

    async def start(self) -> int:
        """Returns the port."""
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [*self._service_names, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )
        raise_open_file_limit()
        port = self._bind()
        await self._server.start()
        self._watching = asyncio.create_task(self._token_watch.run())
        await self.set_serving(True)
        log.info("listening", address=self._settings.listen, port=port)
        return port

    async def set_serving(self, serving: bool) -> None:
        """Sets the health of the named services. That of the server, "", only says it is up."""
        replies = health_pb2.HealthCheckResponse
        for name in self._service_names:
            await self._health.set(name, replies.SERVING if serving else replies.NOT_SERVING)

    async def stop(self) -> None:
        await self._health.enter_graceful_shutdown()
        self._is_stopping = True
        for stream in self._call_streams:
            stream.close()
        await self._server.stop(_SHUTDOWN_GRACE_SECONDS)
        if self._watching:
            self._watching.cancel()

    def _bind(self) -> int:
        address, cert, key = self._settings.listen, self._settings.tls_cert, self._settings.tls_key
        try:
            if cert and key:
                credentials = grpc.ssl_server_credentials([(key.read_bytes(), cert.read_bytes())])
                return self._server.add_secure_port(address, credentials)
            if cert or key or not is_loopback(address):
                raise InputError(
                    f"listening on {address} needs both SLOTWISE_TLS_CERT and SLOTWISE_TLS_KEY; "
                    "`slotwise tls` makes them"
                )
            return self._server.add_insecure_port(address)
        except RuntimeError:
            raise InputError(f"cannot listen on {address}; is it in use?") from None

    def _handler(
        self, method: MethodDescriptor, service: object
    ) -> "grpc.RpcMethodHandler[Any, Any]":
        handle = getattr(service, re.sub(r"(?<!^)(?=[A-Z])", "_", method.name).lower())
        if "roles" not in handle.__dict__:
            raise TypeError(f"{method.full_name} does not say who may call it")

        kind = GetMessageClass(method.input_type)
        is_stream = method.client_streaming
        path = f"/{method.containing_service.full_name}/{method.name}"

        async def reply(request: Any, context: Context) -> Any:
            try:
                secret, seconds_left = _secret(context), context.time_remaining()
                if not is_stream:
                    return await self._answer(secret, path, request, seconds_left)
                call = await self._admit(handle, secret, seconds_left)
                with self._counted(call):
                    async with aclosing(_each_in_turn(kind, request, call)) as requests:
                        return await handle(requests, call)
            except Exception as error:
                await _abort(context, error)

        async def replies(request: Any, context: Context) -> None:
            try:
                call = await self._admit(handle, _secret(context), context.time_remaining())
                # No turn is taken for a large message, since it may wait long for its reader.
                decoded = (
                    (_decoded(kind, data) async for data in request)
                    if is_stream
                    else _decoded(kind, request)
                )
                with self._counted(call):
                    async with (
                        self._token_watch.while_valid(
                            call.caller.secret, unless=lambda: call.outlives_token
                        ),
                        aclosing(handle(decoded, call)) as messages,
                    ):
                        async for message in messages:
                            await context.write(message)
            except Exception as error:
                await _abort_stream(context, error)

        encode = GetMessageClass(method.output_type).SerializeToString
        if method.server_streaming and method.client_streaming:
            return grpc.stream_stream_rpc_method_handler(replies, None, encode)
        if method.server_streaming:
            return grpc.unary_stream_rpc_method_handler(replies, None, encode)
        if method.client_streaming:
            return grpc.stream_unary_rpc_method_handler(reply, None, encode)
        self._unary_methods[path] = handle, kind
        return grpc.unary_unary_rpc_method_handler(reply, None, encode)

    async def _answer(
        self, secret: str, path: str, request: bytes, seconds_left: float | None
    ) -> Message:
        """Serves a unary call, whether it came by itself or on a call stream."""
        if path not in self._unary_methods:
            raise RefusedError(grpc.StatusCode.UNIMPLEMENTED, f"no unary method is named {path}")
        handle, kind = self._unary_methods[path]
        call = await self._admit(handle, secret, seconds_left)
        with self._counted(call):
            async with _turn_to_serve(request, call):
                response: Message = await handle(_decoded(kind, request), call)
                return response

    async def _carry_calls(self, requests: AsyncIterator[bytes], context: Context) -> None:
        try:
            secret = _secret(context)
            caller = await self._authenticator.caller(secret)
            if self._is_stopping:
                raise unavailable("the server is stopping")
            if len(self._call_streams) >= MAX_CALL_STREAMS and caller.role not in _MACHINES:
                raise overloaded(f"the server has {MAX_CALL_STREAMS} call streams open")
            stream = ServedStream(partial(self._answer, secret), _counted_refusal)
            self._call_streams.add(stream)
            try:
                kind = call_streams_pb2.CarriedCalls
                await stream.serve((_decoded(kind, data) async for data in requests), context.write)
            finally:
                self._call_streams.remove(stream)
        except Exception as error:
            await _abort_stream(context, error)

    async def _admit(
        self, handle: Callable[..., Any], secret: str, seconds_left: float | None
    ) -> Call:
        with _IF_CUT_OFF:
            caller = await self._authenticator.caller(secret)
        check_role(handle, caller)
        return Call(caller, seconds_left)

    @contextmanager
    def _counted(self, call: Call) -> Iterator[None]:
        user, weight = call.caller.name, call.caller.role not in _MACHINES
        has_many = self._open_calls_by_user[user] >= _CALLS_ALWAYS_ALLOWED
        if weight and has_many and self._open_calls >= MAX_OPEN_CALLS:
            raise overloaded(f"the server has {MAX_OPEN_CALLS} calls open; try again shortly")
        self._open_calls += weight
        self._open_calls_by_user[user] += weight
        try:
            with _IF_CUT_OFF:
                yield
        finally:
            self._open_calls -= weight
            self._open_calls_by_user[user] -= weight
