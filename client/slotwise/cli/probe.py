"""Asking a server's health service, which needs no token and waits behind no other call."""

from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from slotwise.client.errors import from_rpc_error
from slotwise.common.channels import HEALTH_CAUSE_KEY, STORAGE_HEALTH, open_channel

_TIMEOUT_SECONDS = 5


def find_trouble(address: str, tls_ca: Path | None, *, storage: bool = True) -> str | None:
    """Why the server can't store work, or None. Raises `SlotwiseError` if it does not answer."""
    request = HealthCheckRequest(service=STORAGE_HEALTH if storage else "")
    with open_channel(address, tls_ca) as channel:
        stub: Any = HealthStub(channel)
        try:
            reply, call = stub.Check.with_call(request, timeout=_TIMEOUT_SECONDS)
        except grpc.RpcError as error:
            raise from_rpc_error(error, address) from None
        if reply.status == HealthCheckResponse.SERVING:
            return None
        return str(dict(call.trailing_metadata()).get(HEALTH_CAUSE_KEY, "it is shutting down"))
