"""Starts bots as Slurm jobs for the farm's unmet demand, and forgets those that have left.

Run it every minute with an admin's token. Options that it does not know go to each bot.
"""

import argparse
import json
import math
import os
import subprocess
from pathlib import Path

JOB_NAME = "slotwise-bot"
PREFIX = "slurm-"


def output(*command: str, env: dict[str, str] | None = None) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=env).stdout


parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
parser.add_argument("--token-file", type=Path, required=True, help="holds the bots' token")
parser.add_argument("--slots", type=int, default=8, help="of each bot")
parser.add_argument("--most", type=int, default=20, help="jobs at once")
parser.add_argument("--exit-when-idle", default="10m")
options, for_bots = parser.parse_known_args()

bots = {bot["name"]: bot["state"] for bot in json.loads(output("slotwise", "bots", "--json"))}
job_ids = output("squeue", "--me", "--noheader", f"--name={JOB_NAME}", "--format=%A").split()
jobs = {PREFIX + job_id for job_id in job_ids}
slots = json.loads(output("slotwise", "bots", "demand", "--json"))["unmet"]["slots"]

# A job whose bot has yet to join will serve some of the demand.
wanted = math.ceil(slots / options.slots) - len(jobs - bots.keys())
without_token = {name: value for name, value in os.environ.items() if name != "SLOTWISE_TOKEN"}
for _ in range(min(wanted, options.most - len(jobs))):
    job_id = output(
        *("sbatch", "--parsable", f"--job-name={JOB_NAME}", f"--cpus-per-task={options.slots}"),
        *(str(Path(__file__).with_name("bot.sbatch")), str(options.token_file.resolve())),
        *("--exit-when-idle", options.exit_when_idle, *for_bots),
        env=without_token,
    )
    print("started job", job_id.strip())

offline = {name for name, state in bots.items() if name.startswith(PREFIX) and state == "OFFLINE"}
if gone := sorted(offline - jobs):
    output("slotwise", "bots", "remove", *gone)
