import os
import re
from pathlib import Path

from tests.support.shell import find_tool, run_script, shell_blocks


def test_the_documented_commands_print_what_their_comments_say(make_farm, tmp_path):
    farm = make_farm()
    path = os.pathsep.join([str(Path(find_tool("grpcurl")).parent), os.environ["PATH"]])
    script = "".join(shell_blocks("docs/api.md"))

    lines = run_script(script, cwd=tmp_path, env=farm.env(PATH=path)).splitlines()

    promised = re.findall(r"  # (\w+)$", script, re.MULTILINE)
    assert lines[-5:] == promised == ["SUCCEEDED", "hi", "true", "1", "CANCELLED"]
    assert {"slotwise.v1.Tasks", "grpc.health.v1.Health"} <= set(lines)
