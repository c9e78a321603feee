"""Bringing a database's schema up to date, and refusing to run on one that is not."""

import asyncio
from importlib.resources import files

import psycopg
import sqlalchemy
import structlog

from slotwise.common.errors import InputError
from slotwise.db.database import OUTAGE_ERRORS, Database
from slotwise.db.statements import Query

log = structlog.get_logger()

SCHEMA_REVISION = "0003"
"""The newest migration. Revisions are numbered, so that any two can be compared."""

_MIGRATION_LOCK = 0x736C6F7477697365
_REVISION = Query(str, "SELECT version_num FROM alembic_version")


def _refuse_newer(revision: str | None) -> None:
    if revision is not None and revision > SCHEMA_REVISION:
        raise InputError(
            f"the database has schema {revision}, and this program knows only {SCHEMA_REVISION}; "
            "upgrade Slotwise"
        )


def migrate(url: str) -> None:
    """Applies the missing migrations in one transaction. Safe to run from many places at once."""
    # Alembic is slow to import, and the roles that only check the revision don't need it.
    from alembic import command
    from alembic.config import Config
    from alembic.runtime.migration import MigrationContext

    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://",
        creator=lambda: psycopg.connect(url, connect_timeout=10),
        poolclass=sqlalchemy.NullPool,
    )
    with engine.begin() as connection:
        connection.execute(
            sqlalchemy.select(sqlalchemy.func.pg_advisory_xact_lock(_MIGRATION_LOCK))
        )
        _refuse_newer(MigrationContext.configure(connection).get_current_revision())
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(files("slotwise.migrations")))
        command.upgrade(config, "head")


async def wait_for_schema(database: Database, stop: asyncio.Event) -> bool:
    """Waits until the database answers, then checks its schema. False if stopped first."""
    complained = False
    while not stop.is_set():
        try:
            rows = await database.fetch(_REVISION)
        except psycopg.errors.UndefinedTable:
            rows = []
        except OUTAGE_ERRORS as error:
            if not complained:
                log.warning("waiting for the database", error=str(error))
            complained = True
            await asyncio.sleep(0.25)
            continue
        revision = rows[0] if rows else None
        _refuse_newer(revision)
        if revision != SCHEMA_REVISION:
            raise InputError("the database's schema is missing or old; run `slotwise migrate`")
        return True
    return False
