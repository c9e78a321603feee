"""Working straight on a farm's database, for the steps that come before there is an API."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from typing import TypeVar

import psycopg

from slotwise.common.errors import InputError
from slotwise.db.database import Database
from slotwise.db.migrate import wait_for_schema
from slotwise.local.config import owner_name
from slotwise.server import tokens
from slotwise.v1.admin_pb2 import Token

Result = TypeVar("Result")


def configured_url() -> str:
    """SLOTWISE_DATABASE_URL, once it is known to answer."""
    url = os.environ.get("SLOTWISE_DATABASE_URL", "").strip()
    if not url:
        raise InputError("set SLOTWISE_DATABASE_URL, such as postgresql://slotwise@db/slotwise")
    check_connection(url)
    return url


def check_connection(url: str) -> None:
    try:
        psycopg.connect(url, connect_timeout=10).close()
    except psycopg.ProgrammingError:
        # Its message would repeat the password.
        raise InputError(
            "SLOTWISE_DATABASE_URL should look like postgresql://USER:PASSWORD@HOST/DATABASE"
        ) from None
    except psycopg.OperationalError as error:
        cause = str(error).partition("\n")[0].removeprefix("connection failed: ")
        raise InputError(
            f"cannot reach the database: {cause}\nCheck SLOTWISE_DATABASE_URL."
        ) from None


def on_database(url: str, work: Callable[[Database], Awaitable[Result]]) -> Result:
    async def run() -> Result:
        database = Database(url, connections=1)
        try:
            await wait_for_schema(database, asyncio.Event())
            return await work(database)
        finally:
            await database.close()

    return asyncio.run(run())


async def local_tokens(database: Database, secrets: dict[str, str]) -> dict[str, str]:
    """The local farm's secrets by role: those given, with new ones for any missing or revoked."""
    working = {}
    for role, name in (("admin", owner_name()), ("worker", "local-worker"), ("bot", "local-bot")):
        wanted = Token(name=name, role=role)
        token = await tokens.create_token(database, wanted, secrets.get(role))
        if token.HasField("revoke_time"):
            token = await tokens.create_token(database, wanted)
        working[role] = token.secret
    return working
