import subprocess

from tests.support.shell import REPOSITORY, find_tool


def test_systemd_has_no_complaint_about_the_bots_unit():
    unit = REPOSITORY / "deploy/systemd/slotwise-bot.service"
    done = subprocess.run(
        [find_tool("systemd-analyze"), "verify", unit], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    # An unknown key or a bad value is only a warning.
    assert unit.name not in done.stderr
