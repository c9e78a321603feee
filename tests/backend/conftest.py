import asyncio

import psycopg
import pytest
from structlog.testing import capture_logs

from slotwise.backend.invariants import check
from slotwise.server.tokens import create_token
from slotwise.v1.admin_pb2 import Token
from tests.backend.harness import TOKENS, Running, secret
from tests.support.sql import AdHocDatabase

TABLES = """
reservation ended_reservation requirement bot scheduler_state recording_chunk push_queue leader pool
"""


@pytest.fixture(scope="package")
def shared_url(new_database):
    async def add_tokens(url):
        database = AdHocDatabase(url)
        for name, (role, namespaces) in TOKENS.items():
            token = Token(name=name, role=role, namespaces=namespaces)
            await create_token(database, token, secret(name))
        await database.close()

    with new_database() as url:
        asyncio.run(add_tokens(url))
        yield url


@pytest.fixture
def empty_url(shared_url):
    with psycopg.connect(shared_url) as connection:
        connection.execute("; ".join(f"DELETE FROM {table}" for table in TABLES.split()))
    return shared_url


@pytest.fixture
async def launch(empty_url):
    """Starts backends. Each test also shows that no leader crashed and the invariants hold."""
    started = []

    async def start(*, leading=True, **settings):
        started.append(Running(empty_url, **settings))
        return await started[-1].start(leading=leading)

    with capture_logs() as logs:
        yield start
        try:
            violations = await check(started[0].database)
        finally:
            for backend in reversed(started):
                await backend.close()
    assert [entry for entry in logs if entry["log_level"] == "error"] == []
    assert {name: found for name, found in violations.items() if found} == {}


@pytest.fixture
async def backend(launch):
    return await launch()


@pytest.fixture
async def patient(launch):
    """A backend that blames no bot for the minutes that a test skips."""
    return await launch(session_timeout=3600, ack_timeout=3600)
