"""The example that starts bots as Slurm jobs, with a farm inside a real cluster's network."""

import json
import sys

import pytest

from tests.interop.real_slurm import running_slurm
from tests.support.shell import REPOSITORY
from tests.support.waiting import wait_until

SCALE = (
    f"python {REPOSITORY}/examples/slurm-bots/scale.py --token-file bot.token --slots 2 "
    "--exit-when-idle 2s --user root --trust '*'"
)
TASK = "echo $SLURM_JOB_ID > ran-$SLOTWISE_ARRAY_INDEX; until [ -e go ]; do sleep 1; done"


@pytest.mark.timeout(900)
def test_bots_come_for_what_they_can_serve_and_go_when_it_is_done(tmp_path):
    (cluster := tmp_path / "slurm").mkdir()
    (tmp_path / "farm.yaml").write_text("resources: {vcs: {shared: 3}}")
    settings = f"export PATH={sys.prefix}/bin:$PATH SLOTWISE_HOME={tmp_path}/home TMPDIR={tmp_path}"
    with running_slurm(cluster, nodes=2, cpus=2) as slurm:

        def run(script):
            done = slurm.run(f"set -e; {settings}; {script}", cwd=tmp_path)
            logs = [path.read_text() for path in tmp_path.glob("slurm-*.out")]
            assert done.returncode == 0, (done.stderr, logs)
            return done.stdout

        run("SLOTWISE_AUTOSCALED=1 slotwise up --no-bot; slotwise apply farm.yaml")
        run("slotwise token create slurm-bots --role bot > bot.token; slotwise env > env")
        settings += "; . ./env"
        task = run(f"slotwise submit --array 1-8 -R 'rusage[vcs=1]' -- sh -c '{TASK}'").strip()
        wait_until(lambda: json.loads(run("slotwise bots demand --json"))["unmet"]["slots"] == 3)

        # Three licences need two bots. While Slurm holds their jobs back, no more are asked for.
        run("scontrol update partition=batch state=down")
        assert run(f"{SCALE}; {SCALE}").splitlines() == ["started job 1", "started job 2"]
        run("scontrol update partition=batch state=up")
        wait_until(lambda: len(list(tmp_path.glob("ran-*"))) == 3, timeout=180)

        run(f"touch go; slotwise wait {task}")
        ran_in = [path.read_text().strip() for path in tmp_path.glob("ran-*")]
        assert len(ran_in) == 8 and set(ran_in) == {"1", "2"}
        wait_until(lambda: not run("squeue --noheader"), timeout=180)
        assert run("squeue --noheader --states=all --format=%T").split() == ["COMPLETED"] * 2
        assert json.loads(run(f"{SCALE}; slotwise bots --json")) == []
