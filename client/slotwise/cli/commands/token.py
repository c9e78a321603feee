import os
import time
from typing import Annotated, Literal

import typer

from slotwise.cli import tokens
from slotwise.common.errors import InputError, did_you_mean, naming, quoted
from slotwise.common.units import parse_duration
from slotwise.terminal.output import JsonOption, format_time, print_json, print_table, say
from slotwise.v1.admin_pb2 import Token

app = typer.Typer(
    help="Create, list and revoke tokens. With SLOTWISE_DATABASE_URL set and no server and token, "
    "this works straight on the database, which is how a farm gets its first admin.",
    no_args_is_help=True,
)


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="The user whose tasks it submits.")],
    role: Annotated[
        Literal["admin", "user", "viewer", "bot", "worker", "licences"],
        typer.Option(case_sensitive=False),
    ] = "user",
    namespace: Annotated[
        list[str] | None, typer.Option(help="Confine a user or viewer to these namespaces.")
    ] = None,
    expires: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Stop working after this, such as 90d.")
    ] = None,
    secret_from: Annotated[
        str | None,
        typer.Option(
            metavar="VARIABLE",
            help="Take the secret from this environment variable, and print nothing. "
            "It needs SLOTWISE_DATABASE_URL, and is safe to repeat.",
        ),
    ] = None,
    json: JsonOption = False,
) -> None:
    """Create a token and print its secret, which cannot be shown again."""
    secret = None if secret_from is None else _secret_in(secret_from)
    wanted = Token(name=name.strip(), role=role, namespaces=namespace or [])
    if expires is not None:
        with naming("--expires"):
            wanted.expire_time.FromMilliseconds(int((time.time() + parse_duration(expires)) * 1000))
    token = tokens.create_token(wanted, secret)
    if secret and (fate := _fate(token)):
        raise InputError(f"{secret_from} is the secret of token {token.id}, which {fate}")
    if secret:
        token.ClearField("secret")
    say(f"Token {token.id} is for {token.name}, with the role {token.role}.")
    if token.HasField("expire_time"):
        say(f"It expires at {format_time(token.expire_time)}.")
    for warning in token.warnings:
        say(f"Warning: {warning}")
    if json:
        print_json(token)
    elif token.secret:
        print(token.secret)


def _fate(token: Token) -> str | None:
    """Why the token no longer works, if so."""
    if token.HasField("revoke_time"):
        return "is revoked"
    return "has expired" if 0 < token.expire_time.seconds < time.time() else None


def _secret_in(variable: str) -> str:
    secret = os.environ.get(variable, "").strip()
    # The name is not repeated, in case the secret was typed in its place.
    if not secret:
        raise InputError("the environment variable that --secret-from names is not set")
    if not all("!" <= character <= "~" for character in secret):
        raise InputError(f"{variable} must be printable ASCII with no spaces")
    return secret


@app.command("list")
def list_tokens(json: JsonOption = False) -> None:
    """List the tokens, without their secrets."""
    found = tokens.list_tokens()
    if json:
        print_json(list(found))
        return
    rows = (
        (
            token.id,
            token.name,
            token.role,
            ",".join(token.namespaces) or "all",
            format_time(token.create_time),
            format_time(token.revoke_time) or "-",
            format_time(token.expire_time) or "-",
        )
        for token in found
    )
    print_table(("ID", "NAME", "ROLE", "NAMESPACES", "CREATED", "REVOKED", "EXPIRES"), rows)


@app.command()
def revoke(
    token: Annotated[str, typer.Argument(help="Its id, or a name that only one token has.")],
    json: JsonOption = False,
) -> None:
    """Revoke a token. It stops working at once."""
    revoked = tokens.revoke_token(_id_of(token.strip()))
    say(f"Token {revoked.id} of {revoked.name} is revoked.")
    if json:
        print_json(revoked)


def _id_of(text: str) -> int:
    if text.isascii() and text.isdigit() and len(text) <= 18:
        return int(text)
    working = [token for token in tokens.list_tokens() if not _fate(token)]
    ids = [token.id for token in working if token.name == text]
    if not ids:
        hint = did_you_mean(text, (token.name for token in working))
        raise InputError(f"no working token is named {quoted(text)}{hint}")
    if len(ids) > 1:
        raise InputError(f"{text} has the tokens {', '.join(map(str, ids))}; give one of these ids")
    return ids[0]
