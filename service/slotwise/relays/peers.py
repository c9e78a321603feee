"""Other APIs. A bot's call that lands here is passed to the one that has the client's."""

import asyncio
import ipaddress
import socket
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from pathlib import Path

import grpc

from slotwise.common.channels import bearer, open_async_channel
from slotwise.server.errors import unavailable
from slotwise.server.settings import ListenSettings
from slotwise.v1.instructions_pb2 import ApiLocation
from slotwise.v1.relays_pb2 import BotFrame, ClientFrame
from slotwise.v1.relays_pb2_grpc import RelaysStub


def own_location(settings: ListenSettings, address: str | None, port: int) -> ApiLocation:
    return ApiLocation(
        address=address or _likely_address(settings.listen, port),
        uses_tls=bool(settings.tls_cert),
        certified_name=_name_on(settings.tls_cert) if settings.tls_cert else "",
    )


def _likely_address(listen: str, port: int) -> str:
    """Where other APIs most likely reach one that listens there."""
    host = listen.rpartition(":")[0]
    if host in ("", "0.0.0.0", "[::]"):
        host = socket.gethostname()
        # A container's name is often known only to itself.
        with suppress(OSError):
            address = socket.gethostbyname(host)
            host = host if ipaddress.ip_address(address).is_loopback else address
    return f"{host}:{port}"


def _name_on(certificate: Path) -> str:
    """A name that the certificate is good for. It seldom has each replica's own address."""
    from cryptography import x509

    extensions = x509.load_pem_x509_certificates(certificate.read_bytes())[0].extensions
    with suppress(x509.ExtensionNotFound):
        names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        for name in names.get_values_for_type(x509.DNSName):
            return name.replace("*", "api")
    return ""


async def pass_to_peer(
    peer: ApiLocation,
    tls_ca: Path | None,
    token: str,
    first: BotFrame,
    rest: AsyncIterator[BotFrame],
) -> AsyncGenerator[ClientFrame]:
    """Makes the bot's call again at `peer`, with the bot's own token."""
    tls_ca = tls_ca if peer.uses_tls else None
    async with open_async_channel(peer.address, tls_ca, peer.certified_name) as channel:
        call = RelaysStub(channel).JoinRelay(metadata=bearer(token))

        async def pass_on() -> None:
            with suppress(grpc.RpcError, asyncio.InvalidStateError):
                await call.write(first)
                async for frame in rest:
                    await call.write(frame)

        passing = asyncio.create_task(pass_on())
        try:
            async for reply in call:
                yield reply
        except grpc.aio.AioRpcError as error:
            raise unavailable(
                f"the bot's API cannot reach the client's at {peer.address} "
                f"(see SLOTWISE_PEER_ADDRESS): {error.details()}"
            ) from None
        finally:
            passing.cancel()
