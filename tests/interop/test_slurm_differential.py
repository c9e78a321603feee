"""The same lines of bash go to Debian's Slurm and to Slotwise, and must print the same."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.interop.real_slurm import running_slurm

pytestmark = pytest.mark.timeout(600)

# `ended` waits for the accounts, which Slurm writes a little late. `ids` hides job numbers.
PRELUDE = r"""
export SBATCH_PARTITION=batch SLURM_PARTITION=batch SALLOC_PARTITION=batch
ended() {
    until sacct -XnP -o state -j "$1" | awk '/ING/ {n++} END {exit n || !NR}'; do sleep 2; done
}
ids() { sed -E "s/(^|[a-z]-)$1(\b|_)/\1JOB\2/"; }
appears() { until [ -e "$1" ]; do sleep 0.2; done; }
cat > show <<'END'
#!/bin/bash
for name; do name=SLURM_$name; printf '%s ' "$name=${!name-unset}"; done; echo
END
chmod +x show
"""
CASES = {
    "variables": r"""
        cat > job.sh <<'END'
#!/bin/bash
#SBATCH -J "two words" --nodes=2 -n4   # a comment
#SBATCH --cpus-per-task 2 --mem=1G -t 1:30 -o ignored
./show JOB_NAME NTASKS NPROCS NNODES JOB_NUM_NODES CPUS_PER_TASK CPUS_ON_NODE JOB_CPUS_PER_NODE \
    TASKS_PER_NODE MEM_PER_NODE NODEID PROCID LOCALID JOB_PARTITION ARRAY_TASK_ID STEP_ID
#SBATCH -n 1
echo "$1 $KEPT $ADDED"; [ "$SLURM_SUBMIT_DIR" = "$PWD" ] && echo "in the submit folder"
scontrol show hostnames | sort
srun -l ./show PROCID LOCALID NODEID GTIDS NTASKS STEP_ID STEP_TASKS_PER_NODE | sort
srun -l -n3 -c1 -m cyclic ./show LOCALID NODEID NNODES TASKS_PER_NODE STEP_ID | sort
echo piped | srun -n2 -o 'step-%s-%2t.txt' cat; tail step-*
srun -n2 sh -c 'exit $((SLURM_PROCID + 4))' 2>/dev/null; echo "step $?"
srun -n9 true 2>/dev/null; echo "too many $?"
END
        job=$(KEPT=kept sbatch --parsable -W --export=ALL,ADDED=added -o out job.sh argument 2>err)
        cat out; ended $job
        sacct -X -j $job -o jobname,partition,alloccpus,nnodes,state,exitcode,timelimit,reqmem
        scontrol show job $job | grep -oE '(JobState|ExitCode|TimeLimit|Num[A-Za-z]*)=\S*'
    """,
    "arrays": r"""
        job=$(sbatch --parsable -a 1-5:2%2 -J arr -o '%x-%A_%3a-%%-%s.out' -e 'err.%a' --wrap '
            ./show ARRAY_TASK_ID ARRAY_TASK_COUNT ARRAY_TASK_MIN \
                ARRAY_TASK_MAX ARRAY_TASK_STEP NTASKS
            echo $SLURM_JOB_ID >> numbers; echo oops >&2; [ $SLURM_ARRAY_TASK_ID != 3 ]')
        next=$(sbatch --parsable -a 1,5 -d aftercorr:$job --wrap 'echo paired')
        while squeue -h -j $job,$next | grep -q .; do sleep 2; done
        tail arr-* err.* slurm-* | ids $job | ids $next; sort -u numbers | grep -cE '^[0-9]+$'
        squeue -h -t all -j $job -O JobArrayID,State,exit_code | ids $job | tr -s ' ' | sort
        # Slurm's accounts may lack the other elements.
        ended $job; sacct -nP -j $job -o jobid,state,exitcode | ids $job | grep JOB_5
    """,
    "pending": r"""
        held=$(sbatch --parsable -H -J wait -a 1-9%2 -t 2-3 --mem 100 --comment why --wrap true)
        after=$(sbatch --parsable -J wait -d afterany:$held -t 90 -c 2 --mem 2G --wrap true)
        late=$(sbatch --parsable -J late --begin now+1hour -t 1-0:30:01 --mem 1 --wrap true)
        until squeue -h -j $late -o %r | grep -q BeginTime; do sleep 1; done
        squeue -n wait,late -S i -o '%i|%.9P|%8j|%t|%T|%.10M|%.11l|%D|%C|%m|%K|%k|%R' \
            | ids $held | ids $after | ids $late
        squeue -j $late -O Name,StateCompact:.4,Reason:12,TimeLimit
        scancel $after ${held}_4 $late; squeue -h -n wait,late -o %i | ids $held
        scancel -n wait -t pending; squeue -n wait
        squeue -h -t all -j $late -o '%t %T'
    """,
    "endings": r"""
        bad=$(sbatch --parsable -W --wrap 'exit 3'); echo "waited $?"
        killed=$(sbatch --parsable -W --wrap 'kill -9 $$'); echo "waited $?"
        sbatch -W -d "afterok:$bad?afternotok:$killed" -o either --wrap 'echo ran' | tr -d 0-9
        ended $bad; ended $killed; cat either; ls slurm-$bad.out | ids $bad
        sacct -nP -j $bad,$killed -o jobid,jobname,state,exitcode | ids $bad | ids $killed
        echo 'no first line' | sbatch 2>/dev/null; echo "no script $?"
        sbatch -p nowhere --wrap true 2>/dev/null; echo "no partition $?"
        squeue -j 99999 2>/dev/null; echo "no job $?"
    """,
    "signals": r"""
        cat > job.sh <<'END'
#!/bin/bash
trap 'echo batch >> heard; touch batch' USR2
srun bash -c 'trap "echo step >> heard; touch step" USR1; touch ready
    while :; do sleep 0.2; done' &
while :; do wait; sleep 0.2; done
END
        job=$(sbatch --parsable job.sh); appears ready
        scancel -s USR1 $job; appears step; scancel -b -s USR2 $job; appears batch; cat heard
        squeue -h -j $job -o '%j %T'; scancel $job; ended $job
        sacct -XnP -j $job -o state | cut -d' ' -f1
    """,
    "attached": r"""
        echo hello | srun -Q -n2 -N2 -l sh -c 'cat; ./show JOB_NAME NTASKS NODEID STEP_ID' | sort
        srun sh -c 'exit 7' 2>/dev/null; echo "srun $?"
        salloc -N2 --ntasks-per-node=2 bash -c '
            ./show JOB_NAME NTASKS JOB_NUM_NODES TASKS_PER_NODE PROCID
            srun -l ./show NODEID LOCALID | sort; exit 5' 2>/dev/null; echo "salloc $?"
    """,
    "nodes": r"""
        sinfo -p batch -o '%R %a %l %D %c %m %G %p %N'; sinfo -p batch -N -O NodeList,CPUs:.6
        scontrol show hostnames 'a[08-11,3],b,r[1-2]n[1-2]'; scontrol show hostlist a1,a2,a3,a05,b
    """,
}
FARM = "queues: {batch: {}}\n"


@pytest.fixture(scope="module")
def outputs(new_farm, tmp_path_factory, request):
    items = (item for item in request.session.items if item.module is request.module)
    names = [item.callspec.params["name"] for item in items]
    with running_slurm(tmp_path_factory.mktemp("slurm")) as slurm, new_farm(bots=0) as farm:
        for name in ("n1", "n2"):
            farm.add_bot("--resource", "mem=64G", name=name, slots=4, wait=False)
        farm.wait_ready()
        (farm.folder / "farm.yaml").write_text(FARM)
        farm.cli("apply", "farm.yaml")
        farm.cli("slurm-links", farm.folder / "bin")
        env = farm.env()
        env["PATH"] = f"{farm.folder / 'bin'}:{env['PATH']}"

        def on_slotwise(script, cwd):
            command = ["bash", "-c", script]
            streams = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
            return subprocess.run(command, cwd=cwd, env=env, timeout=300, **streams)

        with ThreadPoolExecutor(2 * len(names)) as threads:
            return {
                name: [
                    threads.submit(run, PRELUDE + CASES[name], cwd=tmp_path_factory.mktemp(name))
                    for run in (slurm.run, on_slotwise)
                ]
                for name in names
            }


@pytest.mark.parametrize("name", CASES)
def test_slotwise_prints_what_slurm_prints(outputs, name):
    theirs, ours = (future.result() for future in outputs[name])
    assert re.search(r"\w", theirs.stdout) and not theirs.stderr, theirs.stderr
    assert ours.stdout.split("\n") == theirs.stdout.split("\n"), ours.stderr
    assert not ours.stderr
