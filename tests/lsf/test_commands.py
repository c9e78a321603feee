import json
import os
import re
import signal
import sys
import time
from pathlib import Path

from tests.support.farm import run_cli
from tests.support.time_limits import run_out_of_time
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
    assert Path(f"{job}.5").read_text().splitlines()[:2] == [f"{job} 5 2 bot1 2 mine", "err"]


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
    bsub(slotwise, "-K", "-N", "-o", "out", "-eo", "err", "echo a; echo b >&2")
    assert (Path("out").read_text(), Path("err").read_text()) == ("old\na\n", "b\n")


def test_a_directory_named_after_the_job_is_made(slotwise, tmp_path):
    job = bsub(slotwise, "-K", "-cwd", "run/%U/%J_%P.%I", "-P", "a%J", "-m", "bot1", "pwd >out")
    folder = tmp_path / f"run/alice/{job}_a%J.0"
    assert (folder / "out").read_text() == f"{folder}\n"


def test_the_folders_of_output_files_are_made(slotwise, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    job = bsub(slotwise, "-K", "-N", "-o", "new/", "-e", "~/logs/x.%J", "echo a; echo b >&2")
    assert Path(f"new/{job}.out").read_text() + Path(f"home/logs/x.{job}").read_text() == "a\nb\n"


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


def test_bkill_of_a_range_starts_none_of_its_elements(slotwise):
    job = bsub(slotwise, "-J", "k[1-20]%1", "touch started.$LSB_JOBINDEX; sleep 600")
    wait_until(Path("started.1").exists)
    slotwise("bkill", f"{job}[1-20]")
    slotwise("wait", job, code=1)
    assert [one["id"] for one in slotwise.json("ls", job) if one["attempts"]] == [f"{job}[1]"]


def test_bkill_with_sigkill_gives_no_grace(slotwise):
    job = bsub(slotwise, "trap 'touch warned' TERM; touch started; while :; do sleep 0.1; done")
    wait_until(Path("started").exists)
    slotwise("bkill", "-s", "KILL", job)
    (task,) = slotwise.json("wait", "--timeout", "25s", job, code=1)
    assert (task["state"], task["attempts"][0]["exit_code"]) == ("CANCELLED", 137)


def test_bkill_by_name_takes_the_last_job_and_with_0_all(slotwise):
    jobs = [bsub(slotwise, "-H", "-J", name, "true") for name in ("x", "x", "x", "y")]
    slotwise("bkill", "-J", "", 0, code=255)
    assert "say which jobs" in slotwise("bkill", "-g", "//", 0, code=255).err
    slotwise("bkill", "-s", "USR1", jobs[0], code=255)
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


def field(slotwise, job, name):
    return slotwise("bjobs", "-noheader", "-o", name, job).out.strip()


def test_a_script_runs_from_a_real_private_file(slotwise):
    script = f"""#!{sys.executable}
import multiprocessing, os
def square(number): return number * number
if __name__ == "__main__":
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        print(pool.map(square, [3]), os.stat(__file__).st_mode & 0o77, __file__)
"""
    job = bsub(slotwise, "-K", stdin=script)
    squares, others_rights, path = slotwise("logs", job).out.split()
    assert (squares, others_rights) == ("[9]", "0") and not Path(path).exists()


def test_the_commands_before_and_after_the_input_file_and_the_report(slotwise):
    Path("in").write_text("fed\n")
    hooks = ["-E", "cat; echo before", "-Ep", "cat; echo after $LSB_JOBEXIT_STAT"]
    line = "cat - $LSB_DJOB_HOSTFILE; exit 3"
    job = bsub(slotwise, "-K", "-J", "$(id)", "-i", "in", "-o", "out", *hooks, line, code=3)
    lines = Path("out").read_text().splitlines()
    assert lines[:4] == ["before", "fed", "bot1", "after 768"]
    assert f"Subject: Job {job}: <$(id)> in cluster <slotwise> Exited" in lines
    assert lines[lines.index("Resource usage summary:") - 2] == "Exited with exit code 3."
    assert field(slotwise, job, "exit_code exit_reason") == "3 -"
    assert "Exited with exit code 3." in slotwise("bjobs", "-l", job).out
    bsub(slotwise, "-K", "-oo", "out", "-L", "/bin/sh", "true")
    assert "\nSuccessfully completed.\n" in Path("out").read_text()
    bsub(slotwise, "-K", "-E", "exit 5", "touch ran", code=5)
    assert not Path("ran").exists()


def test_a_job_that_is_ended_says_why_in_its_report_and_in_bjobs(slotwise, farm):
    endless = "touch started.$LSB_JOBID; sleep 600"
    hungry = f"{sys.executable} -c 'import time; held = b\"x\" * 2**27; time.sleep(600)'"
    jobs = {
        "TERM_MEMLIMIT": bsub(slotwise, "-o", "%J", "-M", "50", hungry),
        "TERM_OWNER": (killed := bsub(slotwise, "-o", "%J", endless)),
        "TERM_RUNLIMIT": (late := bsub(slotwise, "-o", "%J", "-W", "5", endless)),
    }
    wait_until(lambda: len(list(Path().glob("started.*"))) == 2)
    slotwise("bkill", killed)
    run_out_of_time(farm.client(), late)
    farm.client().wait_all(jobs.values())
    for reason, job in jobs.items():
        assert f"\n{reason}: job killed" in Path(job).read_text()
        assert field(slotwise, job, "stat exit_reason").startswith(f"EXIT {reason}: ")
    assert field(slotwise, late, "exit_code") == str(128 + signal.SIGUSR2)
    assert field(slotwise, jobs["TERM_MEMLIMIT"], "max_mem").endswith(" Mbytes")


def test_a_cpu_limit_ends_a_job(slotwise):
    job = slotwise.submit("--cpu-limit", "0.1s", "--", "sh", "-c", "while :; do :; done")
    slotwise("wait", job, code=1)
    assert field(slotwise, job, "exit_reason").startswith("TERM_CPULIMIT")


def test_a_running_job_is_watched_signalled_stopped_and_resumed(slotwise):
    line = "trap 'exit 7' USR1; echo hi; touch ready; while :; do sleep 0.1; done"
    job = bsub(slotwise, "-H", "-g", "/team/night", line)
    follower = bsub(slotwise, "-w", f"done({job}) || started({job})", "true")
    assert "Not yet started" in slotwise("bpeek", job, code=255).err
    assert slotwise("bresume", "-g", "/team", 0).out == f"Job <{job}> is being resumed\n"
    slotwise("bwait", "-w", f"started({job}) && done({follower})")
    wait_until(lambda: slotwise("bpeek").out == "<< output from stdout >>\nhi\n")
    slotwise("bstop", job)
    assert slotwise("bjobs", "-s", "-noheader", "-o", "id stat").out == f"{job} USUSP\n"
    slotwise("bkill", "-s", "CONT", job)
    slotwise("bwait", "-w", f"ended({job})", "-t", 0, code=2)
    assert slotwise("bkill", "-s", "USR1", job).out == f"Job <{job}> is being signaled\n"
    assert "never satisfied" in slotwise("bwait", "-w", f"done({job})", code=1).err
    assert field(slotwise, job, "exit_code") == "7"


def test_brequeue_holds_a_job_for_another_run(slotwise):
    job = bsub(slotwise, "sleep 600")
    slotwise("bwait", "-w", f"started({job})")
    slotwise("brequeue", "-H", job)
    wait_until(lambda: field(slotwise, job, "stat") == "PSUSP")


def test_an_interactive_job_gets_stdin_and_gives_its_output_and_code(farm):
    done = farm.cli("bsub", "-Is", "tr a-z A-Z; exit 4", input="hi\n", check=False)
    assert (done.returncode, done.stdout.splitlines()[1:]) == (4, ["HI"])
    assert "<<Starting on bot1>>" in done.stderr


def test_blaunch_starts_a_process_for_each_slot(slotwise):
    line = f"export A=a; {sys.executable} -Pm slotwise.cli blaunch 'echo $A$LSF_PM_TASKID' | sort"
    assert slotwise("logs", bsub(slotwise, "-K", "-n", 2, line)).out == "a1\na2\n"


def test_bjobs_sums_up_an_array_and_names_a_missing_job_in_json(slotwise):
    job = bsub(slotwise, "-H", "-J", "sum[1-3]", "true")
    slotwise("bkill", f"{job}[2]")
    row = slotwise("bjobs", "-A", "-noheader", job).out.split()
    assert row == [job, "sum[1-3]", "alice", *"30001002"]
    answer = slotwise("bjobs", "-json", "-o", "stat", 99999999)
    assert not answer.err and "not found" in json.loads(answer.out)["RECORDS"][0]["ERROR"]


def test_tools_find_the_same_unit_wherever_they_look(slotwise, monkeypatch):
    def settings(*words):
        return dict(line.strip().split(" = ") for line in slotwise(*words).out.splitlines()[1:])

    cluster = slotwise("lsclusters").out.splitlines()[1].split()[0]
    folder = settings("badmin", "showconf", "mbd")["LSF_CONFDIR"]
    assert Path(folder, "lsbatch", cluster, "configdir/lsb.params").is_file()
    slotwise("lsf-links", "bin")
    monkeypatch.setenv("LSF_ENVDIR", "bin/lsf-conf")
    Path("bin/lsf-conf/lsf.conf").write_text("LSF_UNIT_FOR_LIMITS=GB\n")
    for words in "badmin showconf mbd", "lsadmin showconf lim", "bparams -a":
        assert settings(*words.split())["LSF_UNIT_FOR_LIMITS"] == "GB"
    assert field(slotwise, bsub(slotwise, "-H", "-M", 2, "true"), "memlimit") == "2048 M"


def test_a_job_runs_again_after_the_exit_codes_that_it_names_and_waits_for_its_time(slotwise):
    job = bsub(slotwise, "-K", "-r", "-Q", "all ~3", "exit $((SLOTWISE_ATTEMPT + 1))", code=3)
    assert [one["exit_code"] for one in slotwise.json("show", job)["attempts"]] == [2, 3]
    job = bsub(slotwise, "-b", f"{time.localtime().tm_year + 2}:1:1:0:00", "true")
    wait_until(lambda: "BEGIN_TIME" in field(slotwise, job, "pend_reason"))


def test_a_name_chooses_elements_and_the_login_name_means_the_caller(slotwise, monkeypatch):
    monkeypatch.setenv("LOGNAME", "al")
    job = bsub(slotwise, "-H", "-J", "part[1-4]", "true")
    slotwise("bkill", "-J", "[1]", code=255)
    assert slotwise("bkill", "-J", "part[2]").out == f"Job <{job}[2]> is being terminated\n"
    listed = slotwise("bjobs", "-u", "al", "-J", "part[1-3]", "-noheader", "-o", "name").out
    assert listed.split() == ["part[1]", "part[3]"]


def test_bjobs_of_a_host_leaves_out_the_elements_that_are_not_there(slotwise):
    job = bsub(slotwise, "-J", "spread[1-3]%1", "sleep 600")

    def on_the_host():
        return slotwise("bjobs", "-m", "bot1", "-J", "spread", "-noheader", "-o", "name").out

    assert wait_until(on_the_host) == "spread[1]\n"
    slotwise("bkill", job)
