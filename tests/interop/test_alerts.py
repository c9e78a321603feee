import subprocess

from tests.support.shell import REPOSITORY, find_tool

ALERTS = REPOSITORY / "deploy/alerts.yaml"


def test_prometheus_accepts_the_alerts():
    subprocess.run([find_tool("promtool"), "check", "rules", ALERTS], check=True)
