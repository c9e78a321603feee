"""What earlier releases stored opens whole. Recordings are kept in tests/recording."""

from importlib.resources import files
from pathlib import Path

import psycopg
import pytest
import sqlalchemy
from alembic.script import ScriptDirectory

from slotwise.db.migrate import SCHEMA_REVISION, migrate
from slotwise.db.schema import metadata
from tests.support.databases import scratch_database
from tests.support.farm import running_farm
from tests.upgrades.keep_dump import SECRET

REVISIONS = [
    script.revision
    for script in ScriptDirectory(str(files("slotwise.migrations"))).walk_revisions()
]

CATALOGUE = """
    SELECT relname, concat_ws(' ', relkind, reloptions), pg_get_indexdef(oid) FROM pg_class
    WHERE relnamespace = 'public'::regnamespace
    UNION ALL
    SELECT conrelid::regclass::text, conname, pg_get_constraintdef(oid) FROM pg_constraint
    WHERE connamespace = 'public'::regnamespace
    UNION ALL
    SELECT table_name, column_name, concat_ws(' ', udt_name, is_nullable, collation_name,
        column_default, is_identity, generation_expression)
    FROM information_schema.columns WHERE table_schema = 'public'
"""

# However old the dump gets nothing in it is deleted, and its bot is soon given up on.
SETTINGS = {
    "SLOTWISE_RETENTION": "36000d",
    "SLOTWISE_RECORDING_RETENTION": "36000d",
    "SLOTWISE_SESSION_TIMEOUT": "5s",
    "SLOTWISE_LICENCE_HOLD": "1s",
}


def catalogue(url):
    with psycopg.connect(url) as connection:
        return {row for row in connection.execute(CATALOGUE) if "alembic" not in row[0]}


@pytest.fixture
def empty_url(postgres_url):
    with scratch_database(postgres_url) as (_, url):
        yield url


def test_the_program_knows_the_newest_migration():
    assert REVISIONS[0] == SCHEMA_REVISION


def test_the_migrations_build_the_schema_that_the_code_describes(database_url, empty_url):
    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://", creator=lambda: psycopg.connect(empty_url)
    )
    metadata.create_all(engine)
    engine.dispose()
    assert catalogue(database_url) == catalogue(empty_url)


@pytest.mark.parametrize("revision", REVISIONS)
def test_a_kept_dump_opens_whole_and_its_work_goes_on(revision, empty_url, database_url):
    with psycopg.connect(empty_url) as connection:
        connection.execute(Path(__file__).with_name(f"schema-{revision}.sql").read_bytes())
    migrate(empty_url)
    assert catalogue(empty_url) == catalogue(database_url)

    with running_farm(empty_url, bots=0, settings=SETTINGS) as farm:
        farm.add_bot(name="newcomer")
        ids = {task["name"]: task["id"] for task in farm.json("ls", token=SECRET)}
        farm.cli("wait", ids["waiting"], ids["running"])
        tasks = {name: farm.json("show", task_id) for name, task_id in ids.items()}
        assert {name: (task["state"], len(task["attempts"])) for name, task in tasks.items()} == {
            "succeeded": ("SUCCEEDED", 1),
            "failed": ("FAILED", 2),
            "array": ("SUCCEEDED", 0),
            "running": ("SUCCEEDED", 2),
            "pending": ("SUCCEEDED", 0),
            "waiting": ("SUCCEEDED", 1),
        }
        assert len(farm.json("ls", ids["array"])) == 3
        on_old_bot = farm.json("ls", "--bot", tasks["failed"]["attempts"][0]["bot"])
        assert {"succeeded", "failed", "running"} <= {task["name"] for task in on_old_bot}
        logs = farm.cli("logs", ids["succeeded"], token=SECRET)
        assert (logs.stdout, logs.stderr) == ("out\n", "err\n")
        assert farm.cli("logs", ids["waiting"]).stdout == "kept\n"
        farm.cli("record", "-o", "whole.rec")
        farm.cli("replay", "whole.rec")
        farm.cli("check")
