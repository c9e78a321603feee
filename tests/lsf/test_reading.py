"""What bsub makes of its options and scripts, short of submitting them."""

import io
import os
import subprocess

import pytest

from slotwise.client import InputError
from slotwise.compat.lsf.bsub import read_job
from slotwise.compat.lsf.conditions import parse_conditions
from slotwise.compat.lsf.environment import job_environment
from slotwise.compat.lsf.scripts import script_command
from slotwise.v1.task_pb2 import Dependency


@pytest.fixture
def job(offline, monkeypatch):
    def job(*words, script="true"):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(script.encode())))
        return read_job(words)[0]

    return job


SCRIPT = """#!/bin/bash
#BSUB -J "sim[1-9:2]%2"   # it's an array
#BSUB -q normal -n 2,4
##BSUB -x
#BSUB -R"span[hosts=1]"
#BSUB -W 1:30
#BSUB -oo run#1.%J.%I
cat > inner <<'END'
#BSUB -q other
END
#BSUB -R "select[type=='a # b']"
"""


@pytest.mark.parametrize("script", [SCRIPT, "\ufeff" + SCRIPT.replace("\n", "\r\n"), "\n" + SCRIPT])
def test_a_scripts_options_are_read(job, script):
    task = job(script=script)
    assert (task.name, task.array, task.queue) == ("sim", "1-9:2%2", "normal")
    assert (task.time_limit.seconds, task.exclusive) == (5400, False)
    (needs,) = task.slices
    assert (needs.slots, needs.max_slots) == (2, 4)
    assert needs.request == "span[hosts=1] select[type=='a # b']"
    assert task.stdout_file == task.stderr_file
    assert (task.stdout_file.path, task.stdout_file.append) == ("run#1.%J.%I", False)
    assert task.command[0] == "/bin/bash" and "\r" not in task.env["SLOTWISE_SCRIPT_0"]


def test_rn_forbids_a_rerun(job):
    assert job("-rn").no_rerun and job(script="#BSUB -rn\ntrue").no_rerun
    assert not job().no_rerun


def test_the_command_line_overrides_the_script(job):
    task = job("-q", "fast", "-R", "span[ptile=1]", "-o", "log", "-x", script=SCRIPT)
    assert (task.queue, task.slices[0].request, task.exclusive) == ("fast", "span[ptile=1]", True)
    assert (task.stdout_file.path, task.stdout_file.append) == ("log", True)


@pytest.mark.parametrize("line", ["#bsub -x", "# BSUB -x"])
def test_a_line_that_only_looks_like_options_is_pointed_out(job, capsysbinary, line):
    assert not job(script=f"{line}\ntrue").exclusive
    assert b"line 1 is taken as a comment" in capsysbinary.readouterr().err


def test_a_variable_that_only_lsf_sets_is_pointed_out(job, capsysbinary):
    job(script="# $LS_JOBPID\ncd $LS_SUBCWD\nmpirun -hostfile ${LSB_DJOB_HOSTFILE} ./a $LSB_JOBID")
    said = capsysbinary.readouterr().err
    assert said == b"The job reads $LSB_DJOB_HOSTFILE, which Slotwise does not set.\n"


@pytest.mark.parametrize(("given", "mebibytes"), [("4000", 4000), ("2GB", 2048), ("512M!", 512)])
def test_memory_limits(job, given, mebibytes):
    assert job("-M", given).mem_limit_mib == mebibytes


def test_a_sites_unit_applies_to_bare_amounts_of_memory(job, monkeypatch):
    monkeypatch.setenv("LSF_UNIT_FOR_LIMITS", "GB")
    task = job("-M", "4", "-R", "mem>8 rusage[mem=16/host:swp=10M:tmp=5]")
    assert task.mem_limit_mib == 4096
    assert task.slices[0].request == "mem>8GB rusage[mem=16GB/host:swp=10M:tmp=5]"


@pytest.mark.parametrize(
    ("given", "amount"),
    [("num=2", "2/host"), ("-", "1/host"), ("num=1/task:mode=exclusive_process", "1/task")],
)
def test_gpus_become_part_of_the_request(job, given, amount):
    assert job("-gpu", given).slices[0].request == f"rusage[gpu={amount}]"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["-Is"], "does not support the option '-Is'"),
        (["-We", "10"], "does not support the option '-We'"),
        (["-outdir", "x"], "does not support the option '-outdir'"),
        (["-app", "x"], "does not support the option '-app'"),
        (["-gpu", "num=1:gmodel=V100"], "does not support 'gmodel=v100'"),
        (["-q", "a b"], "-q takes one queue"),
        (["-W", "1:00:00"], "-W takes minutes"),
        (["-n", "many"], "-n: 'many'"),
        (["-J", "a[1-"], "-J: "),
        (["-o", "a", "-oo", "b"], "not both"),
        (["-q"], "-q needs a value"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(job, words, cause):
    with pytest.raises(InputError) as raised:
        job(*words)
    assert cause in str(raised.value)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("\n#BSUB -N\ntrue", "line 2: bsub does not support the option '-N'"),
        ("#BSUB -J my job\ntrue", "line 1: 'job' is not an option"),
        ('#BSUB -J "a\ntrue', "line 1: this #BSUB line has no closing quotation"),
        ("#BSUB -n 1\n", "No command is specified"),
    ],
)
def test_a_bad_script_is_refused_with_its_line(job, script, cause):
    with pytest.raises(InputError) as raised:
        job(script=script)
    assert cause in str(raised.value)


def test_conditions():
    assert parse_conditions('(done(12) && ended("a b*"))&&exit( 3[1-2] ) && build && 7') == [
        (Dependency.SUCCESS, "12"),
        (Dependency.ANY, '"a b*"'),
        (Dependency.FAILURE, "3[1-2]"),
        (Dependency.SUCCESS, "build"),
        (Dependency.SUCCESS, "7"),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("done(1) || done(2)", "support ||"),
        ("!done(1)", "support !"),
        ("started(1)", "support 'started'"),
        ("exit(1, != 2)", "exit code"),
        ("done(1) done(2)", "cannot read"),
        ("done(1) &&", "cannot read"),
        ("done()", "cannot read"),
    ],
)
def test_a_condition_that_cannot_be_honoured_is_refused(text, cause):
    with pytest.raises(InputError) as raised:
        parse_conditions(text)
    assert cause in str(raised.value)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("all", {"A": "1", "B": "2"}),
        ("none", {}),
        ("all, ~A, C=$B:/x", {"B": "2", "C": "2:/x"}),
        ("A, UNSET, C='x, y', D=", {"A": "1", "C": "x, y", "D": ""}),
    ],
)
def test_the_environment_is_chosen_and_never_has_the_token(monkeypatch, setting, expected):
    secrets = {"SLOTWISE_TOKEN": "s3cret", "COPY": "Bearer s3cret", "SLOTWISE_DATABASE_URL": "x"}
    monkeypatch.setattr(
        "os.environ", {"A": "1", "B": "2", "HOME": "/h", "LSB_JOBID": "9", **secrets}
    )
    assert job_environment(setting, "s3cret") == expected


@pytest.mark.parametrize(
    "script",
    [
        "cat; echo ok",
        "#!/bin/sh -e\ncat; echo ok",
        "#!/usr/bin/env python3\nprint('ok')",
        "# é\n" * 50_000 + "echo ok",
        "#!/bin/bash\nshopt -s extglob\ncase ok in +(o)k) echo 'ok';; esac # \"$(`",
        "env | grep SLOTWISE_SCRIPT_ || echo ok",
        "#!/bin/sh -e\nenv | grep SLOTWISE_SCRIPT_ || echo ok",
    ],
    ids=["plain", "an argument", "no shell", "long", "quotes", "unset", "unset for a file"],
)
def test_a_script_runs_under_its_own_interpreter(script):
    command, env = script_command(script)
    assert subprocess.check_output(command, env={**os.environ, **env}, input=b"") == b"ok\n"
