"""Every role follows the primary, on a real pair of servers with streaming replication."""

import shlex
from contextlib import closing

import pytest

from slotwise.client.specs import TaskSpec
from slotwise.db.migrate import migrate
from tests.faults.network import Network
from tests.support.farm import running_farm
from tests.support.ports import free_port
from tests.support.postgres import postgres_server, url_of
from tests.support.waiting import wait_until

LISTENERS = """
    SELECT FROM pg_stat_activity
    WHERE pid <> pg_backend_pid() AND query ~ '^(LISTEN|SHOW transaction_read_only)'
"""


@pytest.fixture
def pair():
    with postgres_server() as old, postgres_server() as new:
        old.create()
        migrate(old.url)
        new.copy(old)
        new.follow(old)
        old.set("synchronous_standby_names", "*")
        yield old, new


def start_gated_task(farm):
    started, gate = (shlex.quote(str(farm.folder / name)) for name in ("started", "gate"))
    script = f"echo once >> {started}; until [ -e {gate} ]; do sleep 0.1; done; echo through"
    task = farm.client().submit(TaskSpec(["sh", "-c", script]))
    wait_until((farm.folder / "started").exists)
    return task


def health(farm, role, *options):
    return farm.cli("health", *options, role.address, check=False)


def until_it_blames_the_standby(farm, *command):
    def does():
        done = farm.cli(*command, check=False)
        return done.returncode == 1 and "leads to a standby" in done.stderr

    wait_until(does)


def assert_recovered(farm, task, primary):
    (farm.folder / "gate").touch()
    wait_until(lambda: '"healthy": true' in farm.cli("status", "--json", check=False).stdout)
    assert farm.cli("run", "--", "echo", "new").stdout == "new\n"
    farm.cli("wait", task)
    assert farm.cli("logs", task).stdout == "through\n"
    assert (farm.folder / "started").read_text() == "once\n"
    servers = [role for role in farm.roles if role.kind != "bot"]
    wait_until(lambda: len(primary.sql(LISTENERS)) == len(servers))
    assert all(role.alive for role in farm.roles)
    wait_until(lambda: [health(farm, role).stderr for role in servers if role.address] == ["", ""])
    farm.cli("check")


def test_the_old_primary_returns_as_a_standby_before_the_address_moves(pair):
    old, new = pair
    with closing(Network()) as network:
        behind_address = [old.address]
        address = network.listen("postgres", f"127.0.0.1:{free_port()}", behind_address)
        with running_farm(url_of(address)) as farm:
            task = start_gated_task(farm)
            old.stop()
            new.promote()
            old.follow(new)

            wait_until(lambda: "stopped leading" in farm.all("backend")[0].output())
            for role in (*farm.all("api"), *farm.all("backend")):
                until_it_blames_the_standby(farm, "health", role.address)
                assert health(farm, role, "--alive").returncode == 0
            until_it_blames_the_standby(farm, "status")

            behind_address[0] = new.address
            assert_recovered(farm, task, new)


def test_with_both_hosts_in_the_url_the_roles_leave_a_primary_that_froze(pair):
    old, new = pair
    with running_farm(url_of(old.address, new.address)) as farm:
        task = start_gated_task(farm)
        old.freeze()
        new.promote()
        assert_recovered(farm, task, new)
