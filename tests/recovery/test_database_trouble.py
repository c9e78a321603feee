"""While work can't be stored, `status`, `health` and the dashboard say so, and say why."""

import json
import os
import signal
from contextlib import contextmanager

import pytest

from slotwise.db.migrate import migrate
from tests.support.farm import SLOTWISE, clean_environment, run_cli, running_farm
from tests.support.http import fetch
from tests.support.ports import free_port
from tests.support.postgres import can_mount, postgres_server
from tests.support.waiting import wait_until

# The promise is 5 s. The rest is for starting Python on a busy machine.
PATIENCE_SECONDS = 30

needs_small_disk = pytest.mark.skipif(
    not os.environ.get("CI") and not can_mount(), reason="needs user namespaces"
)


@contextmanager
def farm_on_own_server(small_disk=False):
    with postgres_server() as postgres:
        postgres.create(small_disk)
        migrate(postgres.url)
        with running_farm(postgres.url) as farm:
            yield postgres, farm


@pytest.fixture(scope="module")
def site():
    with farm_on_own_server() as site:
        yield site


def status(farm, **options):
    done = farm.cli("status", "--json", check=False, timeout=PATIENCE_SECONDS, **options)
    return json.loads(done.stdout)


def until_unhealthy(farm, role, cause):
    """A server reuses its last probe for a moment, and a slow probe gives another cause."""

    def says_so():
        done = farm.cli("health", role.address, check=False)
        return done.returncode == 1 and cause in done.stderr

    wait_until(says_so)


def assert_all_say(farm, cause):
    report = wait_until(lambda: (one := status(farm)) and cause in str(one["warnings"]) and one)
    assert not report["healthy"]
    for role in (*farm.all("api"), *farm.all("backend")):
        until_unhealthy(farm, role, cause)
    wait_until(lambda: cause in fetch(farm.dashboard, "/", token=farm.admin_token).text)


def assert_recovers(farm):
    wait_until(lambda: status(farm)["healthy"])
    wait_until(lambda: farm.cli("health", farm.server, check=False).returncode == 0)
    assert farm.cli("run", "--", "echo", "back").stdout == "back\n"


@needs_small_disk
def test_a_full_disk_is_named_though_no_write_has_failed_yet():
    with farm_on_own_server(small_disk=True) as (postgres, farm):
        postgres.fill_disk()
        assert_all_say(farm, "disk is full")
        postgres.free_disk()
        assert_recovers(farm)


def test_a_read_only_database_is_named_and_can_still_be_read(site):
    postgres, farm = site
    postgres.sql("ALTER DATABASE postgres SET default_transaction_read_only = on")
    postgres.sql(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
        "WHERE datname = 'postgres' AND pid <> pg_backend_pid()"
    )
    assert_all_say(farm, "read-only")
    farm.cli("ls")
    # The sessions that began meanwhile stay read-only, so the roles must replace them.
    postgres.sql("BEGIN READ WRITE; ALTER DATABASE postgres RESET ALL; COMMIT")
    assert_recovers(farm)


def test_commits_that_wait_for_a_missing_standby_are_named(site):
    postgres, farm = site
    postgres.set("synchronous_standby_names", "missing")
    assert_all_say(farm, "does not commit")
    postgres.set("synchronous_standby_names", "")
    assert_recovers(farm)


def test_a_frozen_database_is_named_even_to_a_token_that_the_api_has_not_seen(site):
    postgres, farm = site
    stranger = farm.token("viewer")
    postgres.freeze()
    for token in (stranger, farm.admin_token):
        assert "the database is not answering" in status(farm, token=token)["warnings"][0]
    assert_all_say(farm, "the database is not answering")
    said = farm.cli("status", check=False, timeout=PATIENCE_SECONDS).stderr
    assert said.endswith("the database is not answering\n")
    postgres.thaw()
    assert_recovers(farm)


def test_every_server_obeys_sigterm_while_the_database_is_frozen():
    with farm_on_own_server() as (postgres, farm):
        servers = [role for role in farm.roles if role.kind != "bot"]
        postgres.freeze()
        for role in servers:
            wait_until(lambda role=role: "gone silent" in role.output())
        for role in servers:
            role.send(signal.SIGTERM)
        assert [role.process.wait(PATIENCE_SECONDS) for role in servers] == [0, 0, 0]


@needs_small_disk
def test_a_local_farms_full_disk_is_named_though_its_api_is_down(tmp_path):
    server = f"127.0.0.1:{free_port()}"
    farm = json.dumps({"server": server})
    settings = {"SLOTWISE_HOME": str(tmp_path), "SLOTWISE_SERVER": server, "SLOTWISE_TOKEN": "x"}
    script = 'mount -t tmpfs -o size=1m tmpfs "$SLOTWISE_HOME" && '
    script += 'echo "$0" > "$SLOTWISE_HOME/farm.json" && exec "$@"'
    done = run_cli(
        "status",
        program=["unshare", "-Urm", "sh", "-c", script, farm, *SLOTWISE],
        env=clean_environment() | settings,
        check=False,
    )
    assert done.returncode == 1 and f"the disk that holds {tmp_path} is full" in done.stderr
