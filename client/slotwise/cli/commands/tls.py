import shlex
import shutil
import socket
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from slotwise.cli import tokens
from slotwise.client.blocking import Client
from slotwise.common.errors import InputError
from slotwise.common.home import Home, write_private
from slotwise.common.outfiles import write_whole
from slotwise.local import certificates
from slotwise.local.config import Config, host_and_port
from slotwise.local.control import restart_farm
from slotwise.terminal.output import say
from slotwise.v1.admin_pb2 import CreateTokenRequest, Token

_BOT_TOKEN = Token(name="joined-bots", role="bot")


def tls(
    hosts: Annotated[
        list[str] | None,
        typer.Argument(help="The servers' names or addresses. Bots will use the first."),
    ] = None,
    local: Annotated[
        bool, typer.Option("--local", help="Restart the local farm, open to the network.")
    ] = False,
    off: Annotated[
        bool, typer.Option("--off", help="Restart the local farm, closed to the network.")
    ] = False,
    out: Annotated[
        Path, typer.Option(help="Where a deployment's keys go. The local farm keeps its own.")
    ] = Path("slotwise-tls"),
    join: Annotated[Path, typer.Option(help="Where the settings for bots go.")] = Path(
        "slotwise-join"
    ),
    port: Annotated[int, typer.Option(min=1, max=65535, help="A deployment's API port.")] = 7470,
) -> None:
    """Make a certificate, and a folder with what a bot on another machine needs to join.

    Run it again to renew the certificate or change its hosts. Bots that have joined still trust it.
    """
    names = [certificates.clean_host(host) for host in hosts or []]
    if off == bool(names):
        raise InputError("give either the name that other machines know this one by, or --off")
    if off:
        _close_local_farm()
    elif names[0].startswith("*"):
        raise InputError("bots use the first host, so it cannot be a wildcard")
    elif local:
        _open_local_farm(names, join)
    else:
        _prepare_deployment(names, out.absolute(), join, port)


def _close_local_farm() -> None:
    if Config.load(Home.find()).public_host:
        restart_farm(public_host=None)
    say('The local farm is closed to other machines. If you use `eval "$(slotwise env)"`, redo it.')


def _open_local_farm(hosts: list[str], join: Path) -> None:
    _check_is_this_machine(hosts[0])
    home = Home.find()
    home.create()
    join.mkdir(mode=0o700, parents=True, exist_ok=True)
    expiry = certificates.issue(home.tls, hosts)
    farm = restart_farm(public_host=hosts[0])
    ports = Config.load(home).ports
    say(
        f"The local farm is open on ports {ports['api']} and {ports['backend']}, "
        f"with a certificate that lasts until {expiry:%Y-%m-%d}."
    )
    say('If you use `eval "$(slotwise env)"`, redo it.')
    with Client(farm.server, farm.token, tls_ca=farm.tls_ca) as client:
        token = client.admin.CreateToken(CreateTokenRequest(token=_BOT_TOKEN))
    _write_join_folder(join, home.tls, host_and_port(hosts[0], ports["api"]), token)


def _check_is_this_machine(host: str) -> None:
    """Checks the name, by which the farm's own processes will also reach its backend."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, 0)[0]
        with socket.socket(family) as probe:
            probe.bind(address)
    except OSError as error:
        raise InputError(f"{host} is not an address of this machine: {error.strerror}") from None


def _prepare_deployment(hosts: list[str], out: Path, join: Path, port: int) -> None:
    expiry = certificates.issue(out, hosts)
    files = {"CA": "ca.pem", "CERT": "server.pem", "KEY": "server-key.pem"}
    lines = (f"SLOTWISE_TLS_{key}={shlex.quote(str(out / name))}\n" for key, name in files.items())
    with write_whole(out / "server.env") as file:
        file.write("".join(lines).encode())
    say(f"The certificate lasts until {expiry:%Y-%m-%d}. Give the servers {out / 'server.env'}.")
    if tokens.uses_database() or tokens.is_api_configured():
        token = tokens.create_token(_BOT_TOKEN)
        _write_join_folder(join, out, host_and_port(hosts[0], port), token)
    else:
        say("With SLOTWISE_DATABASE_URL set, this also makes a token and settings for bots.")


def _write_join_folder(join: Path, keys: Path, server: str, token: Token) -> None:
    join.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(shutil.SameFileError):
        shutil.copyfile(keys / "ca.pem", join / "ca.pem")
    settings = (
        f"SLOTWISE_SERVER={shlex.quote(server)}\n"
        f"SLOTWISE_TOKEN={token.secret}\n"
        'SLOTWISE_TLS_CA="$PWD/ca.pem"\n'
    )
    write_private(join / "bot.env", settings.encode())
    say(f"Copy {join} to another machine. It holds token {token.id}, so keep it private. There:")
    say(f"  cd {shlex.quote(join.absolute().name)} && set -a && . ./bot.env && slotwise bot")
