"""Two network namespaces stand for two machines, on which the docs' commands are typed."""

import os
import shutil
import signal
import subprocess
import tempfile

import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.support.databases import scratch_database
from tests.support.farm import SLOTWISE
from tests.support.local import local_farm
from tests.support.machines import ADDRESSES, two_machines
from tests.support.shell import run_script, shell_blocks, user_environment
from tests.support.waiting import wait_until

SERVER_ADDRESS = ADDRESSES[0]


def commands(heading):
    blocks = shell_blocks("docs/operating.md", heading)
    return [block.replace("farm.example.com", SERVER_ADDRESS) for block in blocks]


@pytest.fixture
def machines():
    with two_machines() as both:
        yield both


def join_and_run_a_task(machines, folder, env):
    server, second = machines
    join, use = commands("Joining a bot")
    # Not under pytest's private folder, which submitters' accounts could not enter.
    with tempfile.TemporaryDirectory() as other_disk:
        os.chmod(other_disk, 0o755)
        shutil.move(folder / "slotwise-join", other_disk)
        script = join.replace("slotwise bot", f"exec slotwise bot --work-dir {other_disk}/work")
        bot = subprocess.Popen(
            [*second, "bash", "-ec", script], cwd=other_disk, env=user_environment()
        )
        try:
            run_script(use, cwd=folder, env=env, prefix=server)
        finally:
            bot.send_signal(signal.SIGINT)
            code = bot.wait(60)
    assert (folder / "sorted.txt").read_text() == "apple\npear\n"
    assert code == 0


def test_a_bot_joins_a_farm_on_a_server(machines, postgres_url, tmp_path):
    with scratch_database(postgres_url) as (_, url):
        if not conninfo_to_dict(url).get("host", "/").startswith("/"):
            pytest.skip("needs a database on a socket, which a namespace can reach")
        (set_up,) = commands("A farm on a server")
        script = f"{set_up}\nenv -0 > settings"
        env = user_environment(SLOTWISE_DATABASE_URL=url)
        subprocess.run([*machines[0], "bash", "-ec", script], cwd=tmp_path, env=env, check=True)
        # The servers start in the background, and a client does not wait for one that is absent.
        sockets = [*machines[0], "ss", "-Hltn"]
        wait_until(lambda: ":7470 " in subprocess.check_output(sockets, text=True))
        lines = (tmp_path / "settings").read_text().split("\0")
        join_and_run_a_task(machines, tmp_path, dict(line.split("=", 1) for line in lines if line))


def test_a_bot_joins_the_local_farm_which_can_then_be_closed(machines, tmp_path):
    def listening_hosts():
        sockets = run_script("ss -Hltn", cwd=tmp_path, env=local.env, prefix=machines[0])
        addresses = [line.split()[3] for line in sockets.splitlines()]
        return sorted("loopback" if "127.0.0.1" in one else "network" for one in addresses)

    with local_farm(tmp_path / "home", [*machines[0], *SLOTWISE]) as local:
        (open_up,) = commands("Opening the local farm")
        run_script(open_up, cwd=tmp_path, env=local.env, prefix=machines[0])
        assert listening_hosts() == ["loopback", "network", "network"]
        join_and_run_a_task(machines, tmp_path, local.env)

        local.cli("tls", "--off")
        assert listening_hosts() == ["loopback"] * 3
