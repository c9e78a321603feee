"""Slurm's commands on a farm with partitions, features and GPUs."""

import os
import shlex
import shutil
from pathlib import Path

import pytest

from slotwise.client import SlotwiseError, Task, task_filter
from slotwise.common.arrays import parse_array
from slotwise.compat.slurm.steps import running
from slotwise.v1.pools_pb2 import StopQueueRequest
from tests.support.waiting import wait_until

PUBLIC = Path(__file__).parents[3] / "shared/data/job-options.txt"
FARM = "queues: {short: {}, long: {}, gpu: {}, closed: {}, brief: {max_time_limit: 1m}}\n"
LABELS = ("-d", "ib=1", "-d", "gpu_model=a100", "-d", "feature=v100-32g|fast")


@pytest.fixture(scope="module")
def site(new_farm):
    with new_farm(bots=0) as farm:
        for _ in range(2):
            resources = ("--resource", "mem=128G", "--resource", "gpu=2")
            farm.add_bot(*resources, *LABELS, slots=32, wait=False)
        farm.wait_ready()
        (farm.folder / "farm.yaml").write_text(FARM)
        farm.cli("apply", "farm.yaml")
        farm.cli("slurm-links", farm.folder / "bin")
        farm.client().pools.StopQueue(StopQueueRequest(pool="default", queue="closed"))
        yield farm


@pytest.fixture
def slurm(offline, site, monkeypatch):
    monkeypatch.setenv("SLOTWISE_SERVER", site.server)
    monkeypatch.setenv("SLOTWISE_TOKEN", site.token("user", "alice"))
    monkeypatch.setenv("PATH", f"{site.folder / 'bin'}:{os.environ['PATH']}")
    yield offline
    site.client().cancel_matching(task_filter(user="alice"))


def submit(slurm, *options, line="true"):
    return slurm("sbatch", "--parsable", *options, "--wrap", line).out.strip()


@pytest.mark.skipif(not PUBLIC.exists(), reason="needs the outside data")
def test_the_options_of_public_scripts_run(slurm, site):
    lines = [line[7:] for line in PUBLIC.read_text().split("\n") if line.startswith("sbatch ")]
    done = [slurm("sbatch", stdin=f"#!/bin/sh\n#SBATCH {line}\ntrue\n") for line in lines]
    assert done and all(one.err.count("\n") <= 1 for one in done)
    ended = site.client().wait_all([one.out.split()[-1] for one in done], timeout=120)
    assert {task.state for task in ended} == {Task.SUCCEEDED}


def test_features_and_free_shapes(slurm, site):
    options = shlex.split("-n3 -c2 -C 'ib&a100&(v100-32g|none)' --gres gpu:a100:1 -x bot1 -o out")
    slurm("sbatch", "-W", *options, "--wrap", "echo $SLURM_TASKS_PER_NODE $SLURM_JOB_NODELIST")
    assert Path("out").read_text() == "3 bot2\n"
    slurm("sbatch", "-W", "--exclusive", "-o", "out", "--wrap", "echo $SLURM_CPUS_ON_NODE")
    assert Path("out").read_text() == "32\n"
    done = slurm("sbatch", "-C", "none", "--qos", "high", "--mail-type", "END", "--wrap", "true")
    (line,) = done.err.splitlines()
    assert "--qos" in line and "no mail" in line and "could ever hold" in line


def test_a_list_of_partitions_is_slices(slurm, site):
    job = submit(slurm, "-H", "-t", "5", "-p", "brief,closed,nowhere,long")
    slices = site.client().get(job).slices
    assert [(one.queue, one.expire.seconds) for one in slices] == [("closed", 30), ("long", 0)]


def test_a_slice_waits_in_its_own_queue(slurm, site):
    client = site.client()
    slices = [{"queue": "closed", "expire": {"nanos": 10**8}}, {"queue": "long"}]
    job = client.enqueue(Task(command=["true"], array="1-2", slices=slices))
    assert client.wait(job.id, timeout=60).state == Task.SUCCEEDED
    assert {one.queue for one in client.list_tasks(task_filter(array=job.id))} == {"long"}
    with pytest.raises(SlotwiseError, match="none of the task's slices"):
        client.enqueue(Task(command=["true"], queue="short", slices=slices))


def test_steps_share_out_the_jobs_cpus_and_gpus(slurm):
    # Each of the first two steps waits for the other, and the third has no room until one ends.
    step = "mkdir gpu$CUDA_VISIBLE_DEVICES; touch $SLURM_STEP_ID; until [ -e 0 -a -e 1 ]; do "
    step += "sleep 0.1; done; sleep 0.2; rmdir gpu$CUDA_VISIBLE_DEVICES; echo $SLURM_STEP_ID"
    line = f"for _ in 1 2 3; do srun -n1 --gres gpu:1 sh -ec '{step}' & done; wait"
    slurm("sbatch", "-W", "-N1", "-n2", "--gres", "gpu:2", "-o", "out", "-e", "err", "--wrap", line)
    assert sorted(Path("out").read_text().split()) == ["0", "1", "2"], Path("err").read_text()


def test_an_element_is_known_by_its_own_number(slurm, site):
    job = submit(slurm, "-a", "7,9", "-o", "%a", line="echo $SLURM_JOB_ID; exec sleep 600")
    number = wait_until(lambda: Path("7").exists() and Path("7").read_text().strip())
    slurm("scontrol", "update", f"JobId={number}", "TimeLimit=1:00:00")
    assert slurm("squeue", "-h", "-j", number, "-o", "%i %l").out == f"{job}_7 1:00:00\n"
    slurm("scontrol", "requeuehold", number)
    wait_until(lambda: site.client().get(f"{job}[7]").state == Task.WAITING)
    assert "Restarts=1" in slurm("scontrol", "show", "job", f"{job}_7").out
    slurm("scancel", number)
    rows = slurm("sacct", "-XnP", "-j", job, "-o", "jobid,state").out
    assert f"{job}_7|CANCELLED" in rows and rows.count("CANCELLED") == 1


def test_a_huge_array_is_one_line_and_an_empty_filter_cancels_nothing(slurm):
    job = submit(slurm, "-H", "-a", "0-99999%5")
    for words in (["-n", ""], [""], []):
        assert "No job identification" in slurm("scancel", *words, code=1).err
    assert slurm("squeue", "-h", "-j", job, "-o", "%i %r").out == f"{job}_[0-99999%5] JobHeldUser\n"


def test_pending_elements_are_listed_under_their_own_partition(slurm, site):
    job = submit(slurm, "-H", "-p", "short", "-a", "1-4")
    site.client().move(f"{job}[3]", queue="long")
    listed = slurm("squeue", "-h", "-j", job, "-o", "%i %P").out
    assert listed == f"{job}_[3] long\n{job}_[1-2,4] short\n"
    assert slurm("squeue", "-h", "-p", "long", "-o", "%i").out == f"{job}_[3]\n"


def test_each_element_of_a_busy_array_is_listed_once_and_in_its_own_state(slurm, site):
    job = submit(slurm, "-o", "/dev/null", "-a", "1-400%8")

    def has_completed():
        states = {}
        for line in slurm("sacct", "-nXP", "-j", job, "-o", "jobid,state").out.split():
            indexes, state = line.removeprefix(f"{job}_").split("|")
            assert state == "PENDING" or indexes.isdecimal()
            for index in parse_array(indexes.strip("[]")).indices():
                assert states.setdefault(index, line) == line
        assert len(states) == 400
        return all(line.endswith("COMPLETED") for line in states.values())

    wait_until(has_completed, timeout=120)


def test_a_cancel_of_pending_elements_kills_none_that_starts_meanwhile(slurm, site):
    line = "[ $SLURM_ARRAY_TASK_ID -lt 150 ] || sleep 600"
    job, client = submit(slurm, "-o", "/dev/null", "-a", "1-200%8", line=line), site.client()
    wait_until(lambda: client.get(job).array_counts["SUCCEEDED"])
    slurm("scancel", "-t", "PD", job)
    elements = list(client.list_tasks(task_filter(array=job)))
    cancelled = [one for one in elements if one.cancel_requested or one.state == Task.CANCELLED]
    assert cancelled and not any(one.attempts for one in cancelled)
    assert not any(one.state == Task.PENDING for one in elements)


def test_a_cancel_by_name_takes_each_name_given_and_no_task_without_one(slurm, site):
    first, second = (submit(slurm, "-H", "-J", name) for name in ("first", "second"))
    unnamed = slurm.submit("--hold", "--", "true")
    slurm("scancel", "-n", "first,")
    slurm("scancel", "-n", "second", second, "-n", "third")
    states = [site.client().get(one).state for one in (first, second, unnamed)]
    assert states == [Task.CANCELLED, Task.CANCELLED, Task.WAITING]
    slurm("scancel", unnamed)


def test_accounts_need_no_registering(slurm):
    assert slurm("sacctmgr", "-n", "-s", "list", "user", "alice", "format=account%256").out == ""
    assert slurm("sshare", "-U", "--format", "Account%256", "--noheader").out == ""
    assert "default*" in slurm("sinfo", "-o", "%P").out.split()


def test_a_singleton_waits_for_its_namesake(slurm, site):
    first = submit(slurm, "-H", "-J", "one")
    second = submit(slurm, "-J", "one", "-d", "singleton")
    assert slurm("squeue", "-h", "-j", second, "-o", "%r").out == "Dependency\n"
    slurm("scontrol", "release", first)
    assert site.client().wait(second, timeout=60).state == Task.SUCCEEDED


def test_a_job_is_killed_over_its_memory(slurm):
    line = 'exec awk \'BEGIN { s = "x"; for (i = 0; i < 27; i++) s = s s; system("sleep 600") }\''
    job = slurm("sbatch", "--parsable", "-W", "--mem", "30", "--wrap", line, code=1).out.strip()
    assert slurm("sacct", "-XnP", "-j", job, "-o", "state").out == "OUT_OF_MEMORY\n"


def test_a_step_can_have_a_terminal_or_end_at_its_first_failure(slurm, site):
    controller, terminal = os.openpty()
    with open(controller), open(terminal):
        done = site.cli("srun", "--pty", "sh", "-c", "test -t 0 && echo yes", stdin=terminal)
    assert done.stdout.strip() == "yes"
    line = "[ $SLURM_PROCID = 0 ] || { touch up; exec sleep 600; }; "
    line += "until [ -e up ]; do sleep 0.1; done; exit 3"
    assert site.cli("srun", "-n2", "-N1", "-K", "sh", "-c", line, check=False).returncode == 143


def test_a_step_with_a_terminal_keeps_its_time_limit(slurm, site, monkeypatch):
    monkeypatch.setattr(running, "parse_limit", lambda text: 0.2 * int(text))
    monkeypatch.setattr(running, "_GRACE_SECONDS", 0.2)
    keep_limit, deaf = running.Step._keep_limit, Path("deaf").absolute()

    def keep_limit_once_deaf(step, ended):
        wait_until(deaf.exists)
        keep_limit(step, ended)

    monkeypatch.setattr(running.Step, "_keep_limit", keep_limit_once_deaf)
    job = submit(slurm, line="sleep 600")
    wait_until(lambda: site.client().get(job).state == Task.RUNNING)
    step = ("sh", "-c", "trap '' TERM; touch deaf; sleep 600")
    done = slurm("srun", "--jobid", job, "--pty", "-t", "1", *step, code=137)
    assert "is out of time" in done.err


def test_an_mpi_program_is_not_run_as_separate_copies_unasked(slurm):
    # The two names are as long, so the file stays a program. It can't be loaded, and so exits 127.
    program = Path(shutil.which("true")).read_bytes().replace(b"libc.so.6\0", b"libmpi.so\0")
    Path("solver").write_bytes(program)
    Path("solver").chmod(0o755)
    assert "start it with mpiexec" in slurm("srun", "-n2", "./solver", code=1).err
    slurm("srun", "-n2", "--mpi=none", "./solver", code=127)
    slurm("srun", "-n1", "./solver", code=127)
