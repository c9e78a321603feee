import json
import os
import re
from pathlib import Path

from tests.support.farm import run_cli
from tests.support.waiting import wait_until

HEADER = "JOBID   USER    STAT  QUEUE      FROM_HOST   EXEC_HOST   JOB_NAME   SUBMIT_TIME"


def bsub(slotwise, *words, **options):
    answer = slotwise("bsub", *words, **options).out
    return re.fullmatch(r"Job <(\d+)> is submitted to queue <default>\.\n", answer)[1]


def test_a_job_has_lsfs_variables_and_the_submitters_but_not_the_token(slotwise, monkeypatch):
    monkeypatch.setenv("MINE", "mine")
    monkeypatch.setenv("COPY", os.environ["SLOTWISE_TOKEN"])
    script = "echo $LSB_JOBID $LSB_JOBINDEX $LSB_DJOB_NUMPROC $LSB_MCPU_HOSTS $MINE $COPY"
    job = bsub(slotwise, "-K", stdin=f"#BSUB -J a[4-5] -n 2 -o %J.%I\n{script}\necho err >&2\n")
    assert sorted(Path(f"{job}.5").read_text().splitlines()) == [f"{job} 5 2 bot1 2 mine", "err"]


def test_other_users_cannot_read_a_script(slotwise, farm):
    slotwise("bsub", "-K", stdin="PASSWORD=hunter2\necho $PASSWORD\n")
    (task_id,) = slotwise.newest_id()
    assert slotwise("logs", task_id).out == "hunter2\n"
    assert "hunter2" not in str(farm.client(farm.token("user", "bob")).get(task_id))


def test_a_shell_reads_the_command_and_k_gives_its_exit_code(slotwise):
    bsub(
        slotwise, "-K", "printf", "%s.", "a  b", "$LSB_JOBINDEX", ">", "out", ";", "exit", 3, code=3
    )
    assert Path("out").read_text() == "a  b.0."


def test_o_appends_and_oo_replaces(slotwise):
    for name in "out", "err":
        Path(name).write_text("old\n")
    bsub(slotwise, "-K", "-o", "out", "-eo", "err", "echo a; echo b >&2")
    assert (Path("out").read_text(), Path("err").read_text()) == ("old\na\n", "b\n")


def test_a_directory_named_after_the_job_is_made(slotwise, tmp_path):
    job = bsub(slotwise, "-K", "-cwd", "runs/%J_%I", "-o", "out", "-m", "bot1", "pwd")
    assert Path(f"runs/{job}_0/out").read_text() == f"{tmp_path}/runs/{job}_0\n"


def test_jobs_wait_for_others_by_id_name_and_pattern(slotwise):
    good, bad = (bsub(slotwise, "-H", "-J", f"step-{name}", name) for name in ("true", "false"))
    met = bsub(slotwise, "-w", f'done(step-true) && exit({bad}) && ended("step-*")', "true")
    assert len(slotwise.json("show", met)["after"]) == 4
    slotwise("release", good, bad)
    slotwise("wait", met)
    bsub(slotwise, "-K", "-w", f"done({bad})", "true", code=126)
    assert "No matching job" in slotwise("bsub", "-w", "done(nobody)", "true", code=255).err


def test_a_refusal_names_the_option(slotwise):
    assert "-q: there is no queue 'long'" in slotwise("bsub", "-q", "long", "true", code=255).err


def test_bjobs_prints_lsfs_columns(slotwise):
    done = bsub(slotwise, "-K", "-n", 2, "-J", "a-rather-long-name", "true")
    held = bsub(slotwise, "-H", "-P", "chip", "-J", "h[1-2]", "true")
    header, first, second, _ = slotwise("bjobs", done, held).out.splitlines()
    assert header == HEADER
    host = os.uname().nodename[:11]
    assert first[:68] == f"{done:7} alice   DONE  default    {host:11} 2*bot1      *long-name "
    assert re.fullmatch(r"\w{3} [ \d]\d \d\d:\d\d", first[68:])
    assert second[:68] == f"{held:7} alice   PSUSP default    {host:11} {'':11} h[1]       "
    wide = slotwise("bjobs", "-aw", "-noheader", "-J", "a-rather*").out.split()
    assert wide[:1] + wide[6:7] == [done, "a-rather-long-name"]


def test_bjobs_prints_chosen_fields_of_unfinished_jobs(slotwise):
    assert slotwise("bjobs", "-P", "own")[1:] == (b"", b"No unfinished job found\n")
    bsub(slotwise, "-K", "-P", "own", "true")
    held = bsub(slotwise, "-H", "-P", "own", "true")
    fields = "jobid stat:6 exit_code delimiter=','"
    assert (
        slotwise("bjobs", "-P", "own", "-o", fields).out
        == f"JOBID,STAT  ,EXIT_CODE\n{held},PSUSP ,-\n"
    )
    records = json.loads(slotwise("bjobs", held, "-json", "-o", "id stat").out)["RECORDS"]
    assert records == [{"JOBID": held, "STAT": "PSUSP"}]
    assert slotwise("bjobs", 99999999, code=255).err == "Job <99999999> is not found\n"


def test_bkill_answers_as_lsf_does(slotwise):
    job = bsub(slotwise, "-H", "-J", "k[1-3]", "true")
    killed = slotwise("bkill", f"{job}[1-2]").out
    assert killed == f"Job <{job}[1]> is being terminated\nJob <{job}[2]> is being terminated\n"
    assert slotwise("bkill", job).out == f"Job <{job}> is being terminated\n"
    slotwise("wait", job, code=1)
    assert slotwise("bkill", job, code=255).err == f"Job <{job}>: Job has already finished\n"
    assert slotwise("bkill", 99999999, code=255).err == "Job <99999999>: No matching job found\n"


def test_bkill_with_sigkill_gives_no_grace(slotwise):
    job = bsub(slotwise, "trap 'touch warned' TERM; touch started; while :; do sleep 0.1; done")
    wait_until(Path("started").exists)
    slotwise("bkill", "-s", "KILL", job)
    (task,) = slotwise.json("wait", "--timeout", "25s", job, code=1)
    assert (task["state"], task["attempts"][0]["exit_code"]) == ("CANCELLED", 137)


def test_bkill_by_name_takes_the_last_job_and_with_0_all(slotwise):
    jobs = [bsub(slotwise, "-H", "-J", name, "true") for name in ("x", "x", "x", "y")]
    slotwise("bkill", "-J", "", 0, code=255)
    slotwise("bkill", "-s", "STOP", jobs[0], code=255)
    assert re.findall(r"\d+", slotwise("bkill", "-J", "x").out) == jobs[2:3]
    assert re.findall(r"\d+", slotwise("bkill", "-J", "x", 0).out) == jobs[:2]


def test_the_links_act_as_their_commands_and_replace_nothing(slotwise, farm):
    slotwise("lsf-links", "bin")
    slotwise("lsf-links", "bin")
    done = run_cli("-K", "exit 4", program=["bin/bsub"], env=farm.env(), check=False)
    assert (done.returncode, done.stdout[:5]) == (4, "Job <")
    Path("bjobs").write_text("the real one")
    slotwise("lsf-links", ".", code=1)
    assert Path("bjobs").read_text() == "the real one" and not Path("bsub").exists()
