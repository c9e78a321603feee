"""Tokens: making, revoking and checking them."""

import asyncio
import hashlib
import math
import re
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum

import grpc

from slotwise.common.batching import Batcher
from slotwise.common.command_tokens import command_token, task_key_in
from slotwise.common.errors import did_you_mean, quoted
from slotwise.common.ids import DEFAULT
from slotwise.common.times import to_timestamp
from slotwise.common.units import MAX_DURATION_SECONDS
from slotwise.db.database import OUTAGE_ERRORS, Database
from slotwise.db.notifications import Channel, Listener
from slotwise.farmfile.load import load_farm
from slotwise.server import store
from slotwise.server.errors import RefusedError, invalid, not_found
from slotwise.v1 import admin_pb2
from slotwise.v1.stored_pb2 import Claims

NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@+-]{0,127}")
"""What users, pools, namespaces and queues may be called."""

MIN_SECRET_LENGTH = 24
_MAX_NAMESPACES = 1000
_MAX_WARNINGS = 20

# A revocation arrives by notification. This bounds its delay if the notification is lost.
_TRUST_SECONDS = 10.0


class Role(StrEnum):
    ADMIN = "admin"
    USER = "user"
    VIEWER = "viewer"
    BOT = "bot"
    WORKER = "worker"
    LICENCES = "licences"
    """Sets the counts of shared resources, and reads their use."""


@dataclass(frozen=True, slots=True)
class Caller:
    token_id: int
    """For a command, the token that submitted its task, or 0 if that is not known."""
    name: str
    role: Role
    namespaces: tuple[str, ...]
    """The namespaces that the token is confined to. Empty means all."""
    secret: str = field(repr=False)
    """The token itself, for calls to the backend on the caller's behalf."""

    def sees(self, namespace: str) -> bool:
        return not self.namespaces or namespace in self.namespaces

    def owns(self, user: str) -> bool:
        return self.role is Role.ADMIN or (self.role is Role.USER and self.name == user)


def check_name(field_name: str, name: str) -> None:
    if not NAME.fullmatch(name):
        raise invalid(field_name, f"{name[:40]!r} must be 1 to 128 letters, digits or _.@+-")


def _digest(secret: str) -> bytes:
    # Secrets are long and random, so a fast hash is as safe as a slow one.
    return hashlib.sha256(secret.encode()).digest()


def _token(row: store.TokenRow) -> admin_pb2.Token:
    return admin_pb2.Token(
        id=row.id,
        name=row.name,
        role=row.role,
        namespaces=row.namespaces,
        create_time=to_timestamp(row.created_at),
        revoke_time=to_timestamp(row.revoked_at) if row.revoked_at else None,
        expire_time=to_timestamp(row.expires_at) if row.expires_at else None,
    )


async def create_token(
    database: Database, wanted: admin_pb2.Token, secret: str | None = None
) -> admin_pb2.Token:
    """Makes a token. Giving the same `secret` again returns the same one, even if revoked."""
    check_name("token.name", wanted.name)
    if wanted.role not in list(Role):
        raise invalid("token.role", f"must be one of {', '.join(Role)}")
    if len(wanted.namespaces) > _MAX_NAMESPACES:
        raise invalid("token.namespaces", f"at most {_MAX_NAMESPACES} are allowed")
    if wanted.namespaces and wanted.role not in (Role.USER, Role.VIEWER):
        raise invalid("token.namespaces", "only a user or viewer token can be confined")
    for namespace in wanted.namespaces:
        check_name("token.namespaces", namespace)
    if secret is not None and len(secret) < MIN_SECRET_LENGTH:
        raise invalid("token.secret", f"must be at least {MIN_SECRET_LENGTH} random characters")
    warnings = await _unknown_namespaces(database, wanted.namespaces)
    secret = secret or f"sw_{secrets.token_urlsafe(32)}"
    (row,) = await database.fetch(
        store.ADD_TOKEN,
        sha256=_digest(secret),
        name=wanted.name,
        role=wanted.role,
        namespaces=list(wanted.namespaces),
        expires_at=_expiry(wanted),
    )
    token = _token(row)
    if (token.name, token.role) != (wanted.name, wanted.role):
        raise invalid("token.secret", f"it is already the secret of token {token.id}")
    token.secret = secret
    token.warnings.extend(warnings)
    return token


def _expiry(wanted: admin_pb2.Token) -> datetime | None:
    if not wanted.HasField("expire_time"):
        return None
    seconds = wanted.expire_time.seconds + wanted.expire_time.nanos / 1e9
    if not 0 < seconds - time.time() <= MAX_DURATION_SECONDS:
        raise invalid("token.expire_time", "it must be in the next 100 years")
    return datetime.fromtimestamp(seconds, UTC)


async def _unknown_namespaces(database: Database, namespaces: Sequence[str]) -> list[str]:
    """A warning for each that no pool has. It is no error, as a farm file may add it later."""
    if not namespaces:
        return []
    known = {DEFAULT}
    for text in await database.fetch(store.FARM_TEXTS):
        known.update((await asyncio.to_thread(load_farm, text)).namespaces)
    unknown = [name for name in namespaces if name not in known]
    return [
        f"no farm file has the namespace {quoted(name)}{did_you_mean(name, known)}"
        for name in unknown[:_MAX_WARNINGS]
    ]


async def list_tokens(database: Database) -> list[admin_pb2.Token]:
    return [_token(row) for row in await database.fetch(store.ALL_TOKENS)]


async def revoke_token(database: Database, token_id: int) -> admin_pb2.Token:
    rows = await database.fetch(store.REVOKE_TOKEN, id=token_id)
    if not rows:
        raise not_found("id", f"there is no token {token_id}")
    return _token(rows[0])


class Authenticator:
    """The authenticator says whose token a secret is, from memory where it can."""

    def __init__(self, database: Database, listener: Listener) -> None:
        self._database = database
        self._known: dict[str, tuple[Caller, float]] = {}
        """With when each expires on the monotonic clock, which needs no database."""
        self._trusted_until: dict[str, float] = {}
        self._lookups = Batcher(self._look_up, max_weight=1000)
        self._running_tasks = Batcher(self._read_running, max_weight=1000)
        self.distrusted = asyncio.Event()
        listener.subscribe(Channel.TOKENS, self.distrust)

    def distrust(self) -> None:
        """Has every token checked again at its next use."""
        self._trusted_until = {}
        self.distrusted.set()

    async def caller(self, secret: str) -> Caller:
        if (key := task_key_in(secret)) is not None:
            return await self._command(key, secret)
        if self._trusted_until.get(secret, 0) < time.monotonic():
            try:
                await self._database.connections.unless_silent(self._lookups.submit(secret))
            except OUTAGE_ERRORS:
                # Nothing can be revoked while the database is down, and bots must be heard.
                if secret not in self._known:
                    raise
        caller, expires_at = self._known.get(secret, (None, 0))
        if caller and time.monotonic() < expires_at:
            return caller
        problem = "has expired" if caller else "is unknown or revoked"
        raise RefusedError(
            grpc.StatusCode.UNAUTHENTICATED, f"the token {problem}; check SLOTWISE_TOKEN"
        )

    async def _command(self, key: int, secret: str) -> Caller:
        """Checks a command's token. Nothing announces an attempt's end, so none is remembered."""
        task = await self._database.connections.unless_silent(self._running_tasks.submit(key))
        if task and any(
            secrets.compare_digest(secret, command_token(key, member.attempt_token))
            for member in Claims.FromString(task.claims).members
        ):
            return Caller(task.token_id, task.user_name, Role.USER, tuple(task.namespaces), secret)
        raise RefusedError(
            grpc.StatusCode.UNAUTHENTICATED,
            "this is a task's token, and its attempt has ended "
            "or its submitter's token is revoked or has expired",
        )

    async def _read_running(self, keys: list[int]) -> list[store.RunningTask | None]:
        found = {row.key: row for row in await self._database.fetch(store.RUNNING_TASKS, keys=keys)}
        return [found.get(key) for key in keys]

    async def _look_up(self, secrets_shown: list[str]) -> list[None]:
        by_digest = {_digest(secret): secret for secret in secrets_shown}
        # Taken before the query, so that a revocation during it voids what the query found.
        trusted_until = self._trusted_until
        rows = await self._database.fetch(store.LIVE_TOKENS, digests=list(by_digest))
        for secret in secrets_shown:
            self._known.pop(secret, None)
        for row in rows:
            secret = by_digest[row.sha256]
            caller = Caller(row.id, row.name, Role(row.role), tuple(row.namespaces), secret)
            seconds_left = math.inf if row.seconds_left is None else row.seconds_left
            self._known[secret] = caller, time.monotonic() + seconds_left
            trusted_until[secret] = time.monotonic() + _TRUST_SECONDS
        return [None] * len(secrets_shown)
