"""A role's log."""

import json
import subprocess
import sys

PROGRAM = """
import structlog
from slotwise.common.process import configure_logging
configure_logging("bot")
try:
    1 / 0
except ZeroDivisionError:
    structlog.get_logger().exception("trouble")
print("still running")
"""


def test_a_line_that_a_full_disk_refuses_is_dropped(tmp_path):
    for path in (tmp_path / "log", "/dev/full"):
        with open(path, "w") as log:
            said = subprocess.check_output([sys.executable, "-c", PROGRAM], stderr=log)
        assert said == b"still running\n"
    assert json.loads((tmp_path / "log").read_text())["event"] == "trouble"
