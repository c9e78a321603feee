"""The local farm on a machine that has no PostgreSQL."""

import os
import signal
import subprocess

import pytest

from slotwise.local.processes import read_started
from tests.support.farm import SLOTWISE
from tests.support.local import local_farm
from tests.support.shell import find_tool
from tests.support.waiting import wait_until


def as_ordinary_user():
    """What to put before a command so that it does not run as root."""
    if os.geteuid() != 0:
        return []
    prefix = [find_tool("unshare"), "--map-user=nobody", "--map-group=65534"]
    if subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("needs user namespaces")
    return prefix


def test_an_ordinary_user_with_no_postgres_installed_gets_conda_forges(tmp_path):
    settings = {"SLOTWISE_POSTGRES": "conda-forge", "XDG_CACHE_HOME": tmp_path / "cache"}
    with local_farm(tmp_path / "home", [*as_ordinary_user(), *SLOTWISE], **settings) as local:
        done = local.cli("run", "--", "id", "-u")
        assert int(done.stdout) != 0
        assert "Fetching PostgreSQL" in done.stderr
        assert os.readlink(f"/proc/{local.pids()['postgres']}/exe").startswith(str(tmp_path))

        # `down` also stops a farm that has lost its supervisor.
        started = read_started(local.home)
        os.kill(local.home.supervisor_pid(), signal.SIGKILL)
        wait_until(lambda: not local.home.is_supervised())
        local.cli("down")
        assert not any(one.process() for one in started.values())
