"""Starting the local farm in other circumstances, and failing to."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest
from psycopg.conninfo import conninfo_to_dict

from slotwise.common.errors import InputError
from slotwise.common.home import Home
from slotwise.local.config import Config
from slotwise.local.postgres import EmbeddedPostgres
from slotwise.local.postgres_programs import find_programs
from tests.support.databases import scratch_database
from tests.support.local import local_farm
from tests.support.shell import run_script, shell_blocks, user_environment


def test_a_backup_restores_into_a_farm_on_an_outside_database(farm, postgres_url, tmp_path):
    ((server_version,),) = farm.sql("SELECT current_setting('server_version_num')::int / 10000")
    # Only the server's own release of pg_dump can read it.
    path = {"PATH": f"{find_programs(server_version, {})}:{user_environment()['PATH']}"}
    task = farm.cli("submit", "--", "echo", "kept").stdout.strip()
    farm.cli("wait", task)
    (backup,) = shell_blocks("docs/operating.md", "Backup")
    run_script(
        backup, cwd=tmp_path, env=user_environment(SLOTWISE_DATABASE_URL=farm.database_url, **path)
    )

    with scratch_database(postgres_url) as (_, url), local_farm(tmp_path / "home") as local:
        outside = {"SLOTWISE_DATABASE_URL": url}
        (restore,) = shell_blocks("docs/operating.md", "Restore")
        run_script(restore, cwd=tmp_path, env=local.env | outside | path)
        local.cli("up", "--no-bot", env=outside)

        assert set(local.pids()) == {"api", "backend", "worker"}
        assert local.cli("logs", task).stdout == "kept\n"
        local.cli("check")
        elsewhere = local.cli("up", env={"SLOTWISE_DATABASE_URL": "dbname=other"}, check=False)
        assert "running on another database" in elsewhere.stderr


def test_a_role_that_cannot_start_is_named_and_nothing_is_left_running(tmp_path, database_url):
    settings = {"SLOTWISE_DATABASE_URL": database_url, "SLOTWISE_SWEEP_INTERVAL": "soon"}
    with local_farm(tmp_path, **settings) as local:
        done = local.cli("up", check=False)
        assert done.returncode == 1
        assert "worker" in done.stderr and "SLOTWISE_SWEEP_INTERVAL" in done.stderr
        assert not local.home.is_supervised() and not local.pids()


@pytest.mark.parametrize("url", ["postgresql://u:hunter2@/x?host=/no/such", "u:hunter2@db"])
def test_a_bad_database_url_is_refused_without_its_password(tmp_path, url):
    with local_farm(tmp_path, SLOTWISE_DATABASE_URL=url) as local:
        done = local.cli("up", check=False)
    assert done.returncode == 1
    assert "SLOTWISE_DATABASE_URL" in done.stderr and "hunter2" not in done.stderr


def test_only_a_port_that_was_taken_changes():
    config = Config()
    config.choose_ports()
    before = dict(config.ports)
    with socket.create_server(("127.0.0.1", before["api"])):
        with pytest.raises(InputError, match="other machines expect"):
            Config(ports=dict(before), public_host="farm.example.com").choose_ports()
        config.choose_ports()
    assert {name for name in before if config.ports[name] != before[name]} == {"api"}


def test_a_home_that_others_can_write_to_is_refused_and_left_as_it_is(tmp_path):
    tmp_path.chmod(0o777)
    with pytest.raises(InputError, match="other users can write"):
        Home(tmp_path).create()
    assert tmp_path.stat().st_mode & 0o777 == 0o777
    assert list(tmp_path.iterdir()) == []


def test_the_commands_of_users_and_bots_load_no_server_code():
    script = """
import sys
import slotwise.bot.main, slotwise.common.home
from slotwise.cli.main import PANELS, load_command
for name in [*PANELS["Tasks"], *PANELS["The local farm"], "status", "token", "health", "bot"]:
    load_command(name)
print(*sys.modules)
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "slotwise.cli.commands.submit" in loaded
    assert not loaded & {"sqlalchemy", "psycopg", "slotwise.server", "rattler", "starlette"}


def test_a_copy_of_a_home_does_not_share_the_originals_socket(tmp_path):
    original, copy = (tmp_path / (name * 100) for name in "ab")
    servers = [EmbeddedPostgres(original), EmbeddedPostgres(copy)]
    servers[0].prepare()
    subprocess.run(["cp", "-a", original, copy], check=True)
    servers[1].prepare()
    folders = {Path(conninfo_to_dict(server.url)["host"]) for server in servers}
    assert len(folders) == 2
    for server in servers:
        server.tidy()
    assert not any(folder.exists() for folder in folders)
