"""gRPC channels to Slotwise's servers."""

import ipaddress
from pathlib import Path

import grpc

MAX_MESSAGE_BYTES = 64 * 1024 * 1024

KEEPALIVE_MS = 5000

MAX_CARRIED_CALLS = 1000
"""The limit on the calls that are open on one call stream, and on those in one of its messages."""
MAX_CARRIED_REQUEST_BYTES = 2**16
CALL_STREAM_SECONDS = 30.0
"""How long a call stream takes calls. Proxies cut a stream that is silent for a minute, and can
choose another server only for a new one."""

STATUS_DETAILS_KEY = "grpc-status-details-bin"
"""The key of the trailer that holds a refusal as a `google.rpc.Status`."""

STORAGE_HEALTH = "slotwise.Storage"
"""The name under which a server's health service says whether it can store work."""
HEALTH_CAUSE_KEY = "slotwise-cause"
"""The key of the trailer that says why a server cannot store work."""

TRANSIENT_CODES = frozenset(
    {
        grpc.StatusCode.INTERNAL,
        grpc.StatusCode.UNKNOWN,
        grpc.StatusCode.UNAVAILABLE,
        grpc.StatusCode.DEADLINE_EXCEEDED,
    }
)

SHARED_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # A fixed window, since probing for the best one costs a ping with nearly every call.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 2**22),
    ("grpc.enable_channelz", 0),
]
"""The gRPC options that both ends of a connection use."""

_OPTIONS = [
    *SHARED_OPTIONS,
    # Pings are how a caller in a long poll finds out that its server froze or was cut off.
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", KEEPALIVE_MS),
    ("grpc.http2.ping_timeout_ms", KEEPALIVE_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2000),
    # Callers retry by themselves, and a web proxy in the environment is not meant for a farm.
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
]


def is_loopback(address: str) -> bool:
    """Whether `HOST:PORT` stays on this machine."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _credentials(address: str, tls_ca: Path | None) -> grpc.ChannelCredentials | None:
    """A token leaves the machine only over TLS, checked against `tls_ca` or the public roots."""
    if tls_ca:
        return grpc.ssl_channel_credentials(tls_ca.read_bytes())
    return None if is_loopback(address) else grpc.ssl_channel_credentials()


def open_channel(address: str, tls_ca: Path | None = None) -> grpc.Channel:
    if credentials := _credentials(address, tls_ca):
        return grpc.secure_channel(address, credentials, _OPTIONS)
    return grpc.insecure_channel(address, _OPTIONS)


def open_async_channel(
    address: str, tls_ca: Path | None = None, certified_name: str = ""
) -> grpc.aio.Channel:
    """The server's certificate must be good for `certified_name`, or else for its address."""
    if credentials := _credentials(address, tls_ca):
        named = [("grpc.ssl_target_name_override", certified_name)] if certified_name else []
        return grpc.aio.secure_channel(address, credentials, [*_OPTIONS, *named])
    return grpc.aio.insecure_channel(address, _OPTIONS)


def bearer(token: str) -> tuple[tuple[str, str], ...]:
    """The metadata that every call carries."""
    return (("authorization", f"Bearer {token}"),)
