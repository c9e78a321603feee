"""Two network namespaces stand for two machines, on which the docs' commands are typed."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, suppress

import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.support.databases import scratch_database
from tests.support.farm import SLOTWISE
from tests.support.local import local_farm
from tests.support.shell import find_tool, run_script, shell_blocks, user_environment
from tests.support.waiting import wait_until

SERVER_ADDRESS = "192.0.2.1"


def commands(heading):
    blocks = shell_blocks("docs/operating.md", heading)
    return [block.replace("farm.example.com", SERVER_ADDRESS) for block in blocks]


def ip(line):
    return subprocess.check_output([find_tool("ip"), *line.split()], text=True)


def remove_namespace(name):
    for pid in ip(f"netns pids {name}").split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    ip(f"netns delete {name}")


@pytest.fixture
def machines():
    """What to put before a command to run it on the server, and on the second machine."""
    names = [f"slotwise-test-{secrets.token_hex(4)}" for _ in range(2)]
    with ExitStack() as cleanup:
        for name in names:
            if subprocess.run([find_tool("ip"), "netns", "add", name]).returncode:
                pytest.skip("needs the right to make network namespaces")
            cleanup.callback(remove_namespace, name)
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for name, address in zip(names, (SERVER_ADDRESS, "192.0.2.2"), strict=True):
            ip(f"-n {name} address add {address}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield [[find_tool("ip"), "netns", "exec", name] for name in names]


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
