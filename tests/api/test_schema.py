import psycopg
import pytest

from tests.support.farm import clean_environment, run_cli
from tests.support.ports import free_port


def complaint(database_url, change, *command):
    with psycopg.connect(database_url) as connection:
        connection.execute(change)
    env = clean_environment() | {
        "SLOTWISE_DATABASE_URL": database_url,
        "SLOTWISE_LISTEN": f"127.0.0.1:{free_port()}",
        "SLOTWISE_WEB_LISTEN": "off",
        "SLOTWISE_SERVER": f"127.0.0.1:{free_port()}",
        "SLOTWISE_TOKEN": "unused",
    }
    done = run_cli(*command, env=env, check=False)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    return done.stderr


@pytest.mark.parametrize("command", ["serve api", "serve backend", "worker", "migrate"])
def test_a_program_older_than_its_database_refuses_to_start(database_url, command):
    newer = "UPDATE alembic_version SET version_num = '9999'"
    assert "upgrade Slotwise" in complaint(database_url, newer, *command.split())


def test_the_api_refuses_a_database_that_was_never_migrated(database_url):
    assert "slotwise migrate" in complaint(
        database_url, "DROP TABLE alembic_version", "serve", "api"
    )
