import asyncio
import subprocess
from pathlib import Path

from google.rpc import code_pb2

from tests.backend.harness import PARENT, seconds, secret
from tests.support.shell import missing

BUILDGRID = Path(__file__).parents[2] / ".tools/buildgrid/bin/python"


async def test_a_client_made_from_buildgrids_stubs_completes_a_lease(backend):
    if not BUILDGRID.exists():
        missing("BuildGrid")
    await backend.create("r", {"os": "Plan9"}, match_timeout=seconds(600))
    script = Path(__file__).with_name("buildgrid_bot.py")
    command = [BUILDGRID, script, backend.address, PARENT, secret("bot")]
    await asyncio.to_thread(subprocess.run, command, check=True, timeout=100)
    ended = await backend.get("r")
    assert (ended.status.code, ended.assigned_bot_id) == (code_pb2.OK, "foreign")
    assert ended.result.value == b"did r"
