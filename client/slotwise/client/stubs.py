"""A channel whose blocking stubs carry the token, retry, and raise `SlotwiseError`."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from slotwise.client.connection import Connection
from slotwise.client.errors import from_rpc_error
from slotwise.client.retries import CALL_TIMEOUT_SECONDS, CallBackoff, RetryPolicy
from slotwise.common.channels import bearer, open_channel

# If only the reply was lost, a second call would make a second token or task.
_NEVER_REPEATED = ("/CreateToken", "/RetryDeadLetter")
_PAGE_SIZE = 1000


def pages(call: Callable[[Any], Any], request: Any) -> Iterator[Any]:
    """Every reply of a listing, such as `client.pools.ListBots`."""
    request.page_size = _PAGE_SIZE
    while True:
        reply = call(request)
        yield reply
        if not reply.next_page_token:
            return
        request.page_token = reply.next_page_token


class RetryingChannel:
    """Has as much of `grpc.Channel` as the generated stubs use."""

    def __init__(self, connection: Connection, policy: RetryPolicy) -> None:
        self._channel = open_channel(connection.server, connection.tls_ca)
        self._metadata = bearer(connection.token)
        self._policy = policy

    def close(self) -> None:
        self._channel.close()

    def unary_unary(self, method: str, **codecs: Any) -> Callable[..., Any]:
        send: Any = self._channel.unary_unary(method, **codecs)

        def call(request: Any, timeout: float = CALL_TIMEOUT_SECONDS) -> Any:
            backoff = CallBackoff(self._policy)
            while True:
                try:
                    return send(request, metadata=self._metadata, timeout=timeout)
                except grpc.RpcError as error:
                    if method.endswith(_NEVER_REPEATED):
                        raise from_rpc_error(error, self._policy.server) from None
                    time.sleep(backoff.delay_after(error))

        return call

    def unary_stream(self, method: str, **codecs: Any) -> Callable[..., Iterator[Any]]:
        send: Any = self._channel.unary_stream(method, **codecs)

        def call(request: Any, timeout: float | None = None) -> Iterator[Any]:
            backoff = CallBackoff(self._policy)
            started = False
            while True:
                try:
                    for reply in send(request, metadata=self._metadata, timeout=timeout):
                        started = True
                        yield reply
                    return
                except grpc.RpcError as error:
                    if started:
                        raise from_rpc_error(error, self._policy.server) from None
                    time.sleep(backoff.delay_after(error))

        return call
