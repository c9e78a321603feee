"""`slotwise bot`."""

import os
import re
import socket
from pathlib import Path
from typing import Annotated

import typer

from slotwise.client.connection import default_pool, find_connection
from slotwise.common.dimensions import BOT_KEY, parse_dimension
from slotwise.common.errors import InputError, naming, quoted
from slotwise.common.ids import DEFAULT
from slotwise.common.launchers import ADDRESS
from slotwise.common.units import canonical_resource, parse_amount, parse_duration

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_MAX_SLOTS = 1_000_000
_MIN_ACCOUNT_ID, _MAX_ACCOUNT_ID = 1000, 2**31 - 1


def bot(
    name: Annotated[
        str | None, typer.Option(help="Its name in the farm. The default is the host's.")
    ] = None,
    slots: Annotated[
        int | None, typer.Option(min=1, max=_MAX_SLOTS, help="The default is one for each core.")
    ] = None,
    resource: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=AMOUNT", help="What it offers, such as `mem=64G` or `gpu=4`."),
    ] = None,
    dimension: Annotated[
        list[str] | None,
        typer.Option("--dimension", "-d", metavar="KEY=VALUE", help="A label, such as `rack=r1`."),
    ] = None,
    user: Annotated[
        str | None,
        typer.Option(
            help="Whom to run tasks as: a user's name, or `submitter`. "
            "By default, root gives each submitter an account of their own."
        ),
    ] = None,
    accounts: Annotated[
        str | None,
        typer.Option(metavar="FIRST-LAST", help="The user ids that root may give to submitters."),
    ] = None,
    trust: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SUBMITTER",
            help="Whose tasks get the shared account with no sandbox. `*` is everyone.",
        ),
    ] = None,
    hide: Annotated[
        list[Path] | None, typer.Option(help="One more file or folder for sandboxes to hide.")
    ] = None,
    pool: Annotated[
        str | None, typer.Option(help="The pool to join. The default is `SLOTWISE_POOL`.")
    ] = None,
    address: Annotated[
        str, typer.Option(metavar="HOST", help="Where the other hosts of a task reach this one.")
    ] = "",
    work_dir: Annotated[
        Path | None, typer.Option(help="Where scratch directories and unsent output go.")
    ] = None,
    exit_when_idle: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Leave after this long with no work, like 10m."),
    ] = None,
) -> None:
    """Join a farm and run its tasks.

    SIGTERM lets the running tasks finish first. Ctrl-C puts them back in the queue.
    """
    from slotwise.bot.main import serve
    from slotwise.bot.settings import BotSettings
    from slotwise.common.process import run_role

    name = _checked_name(socket.gethostname() if name is None else name, "a bot")
    resources = _resources([*(resource or []), *([f"slots={slots}"] if slots else [])])
    labels = _labels(dimension or [])
    account_ids = None if accounts is None else _account_ids(accounts)
    hidden = tuple(map(_existing, hide or ()))
    if (address := address.strip()) and not ADDRESS.fullmatch(address):
        raise InputError(f"--address: {quoted(address)} is not a host's name or an IP address")
    idle_seconds = None if exit_when_idle is None else _idle_seconds(exit_when_idle)
    connection = find_connection()
    settings = BotSettings(
        server=connection.server,
        token=connection.token,
        tls_ca=connection.tls_ca,
        name=name,
        pool=_checked_name(pool or default_pool() or DEFAULT, "a pool"),
        backend=os.environ.get("SLOTWISE_BACKEND", "").strip() or None,
        resources=resources,
        labels=labels,
        address=address,
        user=user,
        trusted=tuple(name.strip() for name in trust or ()),
        hidden=hidden,
        account_ids=account_ids,
        work_dir=work_dir,
        exit_when_idle=idle_seconds,
        pass_env=tuple(os.environ.get("SLOTWISE_PASS_ENV", "").replace(",", " ").split()),
    )
    run_role("bot", lambda stop: serve(settings, stop))


def _checked_name(text: str, what: str) -> str:
    if not _NAME.fullmatch(text.strip()):
        raise InputError(
            f"{quoted(text)} cannot name {what}; use up to 128 letters, digits, '_', '.' and '-'"
        )
    return text.strip()


def _idle_seconds(text: str) -> float:
    with naming("--exit-when-idle"):
        if (seconds := parse_duration(text)) < 1:
            raise InputError("it must be at least 1s")
    return seconds


def _account_ids(text: str) -> range:
    found = re.fullmatch(r"\s*([0-9]{1,10})\s*-\s*([0-9]{1,10})\s*", text)
    if not (found and _MIN_ACCOUNT_ID <= int(found[1]) <= int(found[2]) <= _MAX_ACCOUNT_ID):
        raise InputError(
            f"{quoted(text)} is not a range of user ids from {_MIN_ACCOUNT_ID} to "
            f"{_MAX_ACCOUNT_ID}; write it like 70000-79999"
        )
    return range(int(found[1]), int(found[2]) + 1)


def _existing(path: Path) -> Path:
    if not path.exists():
        raise InputError(f"--hide: there is no {quoted(str(path))}")
    return path


def _resources(texts: list[str]) -> dict[str, int]:
    resources: dict[str, int] = {}
    for text in texts:
        key, equals, amount = text.partition("=")
        if not equals:
            raise InputError(f"{quoted(text)} is not a resource; write it like mem=64G")
        name = canonical_resource(_checked_name(key, "a resource"))
        if name in resources:
            raise InputError(f"the resource {quoted(name)} is given twice")
        resources[name] = parse_amount(name, amount)
    if not 1 <= resources.get("slots", 1) <= _MAX_SLOTS:
        raise InputError(f"a bot has from 1 to {_MAX_SLOTS:,} slots")
    return resources


def _labels(texts: list[str]) -> dict[str, list[str]]:
    labels: dict[str, list[str]] = {}
    for key, values in map(parse_dimension, texts):
        if key == BOT_KEY:
            raise InputError(f"the dimension {BOT_KEY} is the bot's name; set it with --name")
        labels.setdefault(key, []).extend(values)
    return labels
