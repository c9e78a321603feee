"""Where the other members of a gang reach this host."""

import ipaddress
import socket
from contextlib import suppress

import psutil

LOOPBACK = "127.0.0.1"


def own_address(server: str) -> str:
    """This host's address on the way to the API, or its name if the API is on this host."""
    host, _, port = server.rpartition(":")
    with suppress(OSError):
        ways = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)
        # Launchers read `host:count`, so IPv4 comes first.
        family, kind, _, _, target = min(ways, key=lambda way: way[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            # This only picks a route, and sends nothing.
            probe.connect(target)
            address: str = probe.getsockname()[0]
        if not ipaddress.ip_address(address).is_loopback:
            return address
    with suppress(OSError):
        socket.gethostbyname(name := socket.gethostname())
        return name
    return LOOPBACK


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def interface_of(address: str) -> str | None:
    for name, addresses in psutil.net_if_addrs().items():
        if any(one.address == address for one in addresses):
            return name
    return None
