"""Runs workflow tools against a farm, all in one network namespace that has only loopback.

Each `with_TOOL.py` beside this file takes a front end's name. It runs in the tools' own virtual
environment, and asserts what the tool itself saw. They run at once, as most of their time is spent
between polls.
"""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from slotwise.client import has_ended, task_filter
from slotwise.common.suspension import shown_state
from tests.support.farm import destroy, running_farm
from tests.support.shell import REPOSITORY, missing

TOOLS = REPOSITORY / ".tools/workflows"

_TOOL_SECONDS = 480
_ALONE = 'ip link set lo up && hostname localhost && exec "$@"'
_NO_REPORTING = {"PARSL_TRACKING": "false", "TOIL_HISTORY": "false", "DO_NOT_TRACK": "1"}


def run_workflows(front_end, names, database_url, folder):
    """Returns each one's `exit_code`, its `output`, and the `tasks` that the farm has from it."""
    if not (TOOLS / "bin/snakemake").exists():
        missing("the workflow tools")
    # In a user namespace, root could no longer reach the socket of PostgreSQL's own account.
    rights = ["--map-root-user"] if os.geteuid() else []
    alone = ["unshare", *rights, "--net", "--uts", "sh", "-c", _ALONE, "sh"]
    stage = [sys.executable, "-m", __name__, front_end, database_url, folder, *names]
    env = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    process = subprocess.Popen([*alone, *stage], cwd=REPOSITORY, env=env)
    try:
        assert process.wait(_TOOL_SECONDS + 180) == 0
    finally:
        destroy(process)
    return json.loads((folder / "outcomes.json").read_text())


def _main(front_end, database_url, folder, *names):
    # A shell's background job ignores SIGINT, and so would the tools that are to be interrupted.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    folder = Path(folder)
    with running_farm(database_url, bots=0) as farm:
        # Some tools ask for whole hosts, and some for gigabytes that they never use.
        for _ in range(3):
            farm.add_bot("--resource", "mem=64G", slots=8, wait=False)
        farm.wait_ready()
        farm.cli(f"{front_end}-links", folder / "bin")
        with ThreadPoolExecutor(len(names)) as threads:
            outcomes = threads.map(lambda name: _run(farm, front_end, name, folder), names)
            by_name = dict(zip(names, outcomes, strict=True))
    (folder / "outcomes.json").write_text(json.dumps(by_name))


def _run(farm, front_end, name, folder):
    """Runs one workflow as a user of its own, whose shell has read the front end's profile."""
    home = folder / name
    home.mkdir()
    env = farm.env(farm.token("user", name), HOME=str(home), **_NO_REPORTING)
    env["PATH"] = f"{folder / 'bin'}:{TOOLS / 'bin'}:{env['PATH']}"
    profiles = "".join(f". '{one}'; " for one in folder.glob("bin/*/profile.*"))
    script = Path(__file__).with_name(f"with_{name}.py")
    command = ["sh", "-c", profiles + 'exec python "$@"', "sh", script, front_end]
    with (home / "output").open("w") as log:
        process = subprocess.Popen(
            command, cwd=home, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    with suppress(subprocess.TimeoutExpired):
        process.wait(_TOOL_SECONDS)
    destroy(process)
    client = farm.client()
    tasks = [
        client.wait(task.id) if task.cancel_requested and not has_ended(task) else task
        for task in client.list_tasks(task_filter(user=name))
    ]
    return {
        "exit_code": process.returncode,
        "output": (home / "output").read_text(errors="replace"),
        "tasks": [
            {"name": task.name, "state": shown_state(task), "mem_limit_mib": task.mem_limit_mib}
            for task in reversed(tasks)
        ],
    }


if __name__ == "__main__":
    _main(*sys.argv[1:])
