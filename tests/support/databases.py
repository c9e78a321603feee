"""A fresh, migrated database for each test, cloned from a template."""

import os
import shutil
import signal
import subprocess
import uuid
from contextlib import contextmanager

import psycopg
import pytest
from psycopg.conninfo import make_conninfo
from psycopg.pq import PGconn, Ping

from slotwise.db.migrate import migrate
from slotwise.local.postgres import EmbeddedPostgres
from tests.support.sql import AdHocDatabase
from tests.support.waiting import wait_until

# No test crashes this server, so nothing of it has to reach the disk.
_SETTINGS = ["--log_min_messages=panic", "--fsync=off", "--full_page_writes=off"]


@pytest.fixture(scope="session")
def postgres_url(tmp_path_factory):
    """SLOTWISE_TEST_DATABASE_URL, or else a server that lasts as long as this pytest process."""
    if url := os.environ.get("SLOTWISE_TEST_DATABASE_URL"):
        yield url
        return
    folder = tmp_path_factory.mktemp("postgres")
    postgres = EmbeddedPostgres(folder)
    with subprocess.Popen([*postgres.prepare(), *_SETTINGS]) as server:

        def answers():
            assert server.poll() is None, "PostgreSQL exited"
            return PGconn.ping(postgres.url.encode()) == Ping.OK

        try:
            wait_until(answers)
            yield postgres.url
        finally:
            server.send_signal(signal.SIGQUIT)
    postgres.tidy()
    shutil.rmtree(folder)


@contextmanager
def scratch_database(postgres_url, template="template0"):
    name = f"slotwise_test_{uuid.uuid4().hex}"
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
    try:
        yield name, make_conninfo(postgres_url, dbname=name)
    finally:
        with psycopg.connect(postgres_url, autocommit=True) as connection:
            connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(scope="session")
def new_database(postgres_url):
    """`with new_database() as url:` for fixtures that outlive one test."""
    with scratch_database(postgres_url) as (template, template_url):
        migrate(template_url)

        @contextmanager
        def clone():
            with scratch_database(postgres_url, template) as (_, url):
                yield url

        yield clone


@pytest.fixture
def database_url(new_database):
    with new_database() as url:
        yield url


@pytest.fixture
async def database(database_url):
    database = AdHocDatabase(database_url)
    yield database
    await database.close()
