"""Managing tokens through the API, or on the database when there is no token yet to call it."""

import os
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from google.protobuf.empty_pb2 import Empty

from slotwise.common.errors import InputError
from slotwise.terminal.connect import connect
from slotwise.v1.admin_pb2 import CreateTokenRequest, RevokeTokenRequest, Token

if TYPE_CHECKING:
    from slotwise.db.database import Database

Result = TypeVar("Result")


def is_api_configured() -> bool:
    return bool(os.environ.get("SLOTWISE_SERVER") and os.environ.get("SLOTWISE_TOKEN"))


def uses_database() -> bool:
    return bool(os.environ.get("SLOTWISE_DATABASE_URL")) and not is_api_configured()


def create_token(wanted: Token, secret: str | None = None) -> Token:
    """Creates a token. One with a chosen `secret` is written straight to the database."""
    if secret or uses_database():
        from slotwise.server import tokens

        return _on_database(lambda database: tokens.create_token(database, wanted, secret))
    with connect() as client:
        return client.admin.CreateToken(CreateTokenRequest(token=wanted))


def list_tokens() -> Sequence[Token]:
    if uses_database():
        from slotwise.server import tokens

        return _on_database(tokens.list_tokens)
    with connect() as client:
        return client.admin.ListTokens(Empty()).tokens


def revoke_token(token_id: int) -> Token:
    if uses_database():
        from slotwise.server import tokens

        return _on_database(lambda database: tokens.revoke_token(database, token_id))
    with connect() as client:
        return client.admin.RevokeToken(RevokeTokenRequest(id=token_id))


def _on_database(work: Callable[["Database"], Awaitable[Result]]) -> Result:
    from slotwise.local.database import configured_url, on_database
    from slotwise.server.errors import RefusedError

    try:
        return on_database(configured_url(), work)
    except RefusedError as error:
        raise InputError(str(error)) from None
