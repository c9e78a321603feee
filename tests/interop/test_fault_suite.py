"""A short run of the fault suite with an object store, a standby database and disks that fill."""

import subprocess
import sys

import pytest

from tests.faults.faults import KINDS
from tests.support.farm import destroy
from tests.support.shell import REPOSITORY, find_tool


@pytest.mark.timeout(900)
def test_the_promises_hold_through_faults_of_the_store_a_switchover_and_full_disks():
    find_tool("minio")
    names = sorted(kind.name for kind in KINDS if kind.needs)
    options = ["--store", "--tasks", "300", "--gap", "1.5", "--session", "60", "--only", *names]
    command = [sys.executable, "-m", "tests.faults", *options]
    suite = subprocess.Popen(command, cwd=REPOSITORY, stdout=subprocess.PIPE, text=True)
    try:
        report = suite.communicate()[0]
    finally:
        destroy(suite)
    assert suite.returncode == 0, report
    assert f"faults by kind: {', '.join(f'{name} 1' for name in names)}\n" in report
    (objects,) = (line for line in report.splitlines() if line.startswith("objects: "))
    assert " 0" not in objects
