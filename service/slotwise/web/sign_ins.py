"""Signed-in browsers.

A browser never keeps the token. It keeps a random key, and the database keeps the token encrypted
with that key, so any API replica can serve it and neither a browser's storage nor a database dump
gives a token away. The key travels in a header: a cookie would also be sent to every other port of
the host, and with requests that other sites cause.
"""

import hashlib
import secrets
from datetime import timedelta

import grpc
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from slotwise.db.database import Database
from slotwise.db.statements import Query
from slotwise.server.errors import RefusedError
from slotwise.server.tokens import Caller
from slotwise.web import store

TICKET_LIFETIME = timedelta(minutes=5)
SIGN_IN_LIFETIME = timedelta(hours=12)

# Each key encrypts exactly one message, so a fixed nonce is safe.
_NONCE = bytes(12)


def _name(key: str) -> bytes:
    return hashlib.sha256(b"name " + key.encode()).digest()


def _cipher(key: str) -> AESGCM:
    return AESGCM(hashlib.sha256(b"seal " + key.encode()).digest())


class SignIns:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def create_ticket(self, caller: Caller) -> str:
        return await self._create(caller, True, TICKET_LIFETIME)

    async def redeem_ticket(self, ticket: str) -> str:
        """The token that the ticket stands for. A ticket works once."""
        return await self._token(
            store.REDEEM_TICKET,
            ticket,
            "This link was already used, or is too old. Run `slotwise ui` for a new one.",
        )

    async def open(self, caller: Caller) -> str:
        """Signs a browser in, and returns its key."""
        return await self._create(caller, False, SIGN_IN_LIFETIME)

    async def token(self, key: str) -> str:
        return await self._token(store.READ_SIGN_IN, key, "Your sign-in has ended. Sign in again.")

    async def close(self, key: str) -> None:
        await self._database.execute(store.DELETE_SIGN_IN, name=_name(key))

    async def _create(self, caller: Caller, is_ticket: bool, lifetime: timedelta) -> str:
        key = secrets.token_urlsafe(32)
        sealed = _cipher(key).encrypt(_NONCE, caller.secret.encode(), None)
        await self._database.execute(
            store.ADD_SIGN_IN,
            token_id=caller.token_id,
            name=_name(key),
            is_ticket=is_ticket,
            sealed=sealed,
            lifetime=lifetime,
        )
        return key

    async def _token(self, query: Query[bytes], key: str, complaint: str) -> str:
        rows = await self._database.fetch(query, name=_name(key))
        if not rows:
            raise RefusedError(grpc.StatusCode.UNAUTHENTICATED, complaint)
        return _cipher(key).decrypt(_NONCE, rows[0], None).decode()
