"""Slurm's notations, and the layout of jobs and steps, with no farm."""

import subprocess
from datetime import datetime

import pytest

from slotwise.common.errors import InputError
from slotwise.compat.slurm import hostlists, times
from slotwise.compat.slurm.filenames import batch_template
from slotwise.compat.slurm.jobs import read_states
from slotwise.compat.slurm.resources import read_needs
from slotwise.compat.slurm.sbatch import _before_script, sbatch
from slotwise.compat.slurm.steps.layout import Node, lay_out, read_request
from slotwise.compat.slurm.syntax import SBATCH, SRUN, options_from_variables


def test_every_form_of_time():
    minutes = {"90": 90, "1:30": 2, "1:30:00": 90, "2-3": 3060, "1-0:30": 1470, "0-0:0:1": 1}
    assert {text: times.parse_limit(text) / 60 for text in minutes} == minutes
    assert {times.parse_limit(text) for text in ("0", "unlimited", "INFINITE", "-1")} == {None}
    now = datetime(2030, 5, 17, 14, 0)
    moments = {
        "now+90": "05-17T14:01",
        "now+2hours": "05-17T16:00",
        "13:00": "05-18T13:00",
        "4:30PM": "05-17T16:30",
        "noon": "05-18T12:00",
        "tomorrow": "05-18T00:00",
        "2030-06-01T08:15:00": "06-01T08:15",
        "06/02/30-09:00": "06-02T09:00",
        "0603": "06-03T00:00",
    }
    assert {text: f"{times.parse_moment(text, now):%m-%dT%H:%M}" for text in moments} == moments
    for text in ("", "soon", "25:00", "2030-13-01", "now+1eon"):
        with pytest.raises(InputError):
            times.parse_moment(text, now)


def test_every_state_of_slurms_can_be_asked_for():
    codes = "BF,CA,CD,CF,CG,DL,F,NF,OOM,PD,PR,R,RD,RF,RH,RQ,RS,RV,SI,SE,SO,ST,S,TO"
    assert read_states({"-t": [codes]}, "-t") == read_states({"-t": ["all"]}, "-t")


def test_variables_set_flags(monkeypatch):
    monkeypatch.setattr("os.environ", {"X_EXCLUSIVE": "1", "X_WAIT": "yes", "X_REQUEUE": "0"})
    assert list(options_from_variables(SBATCH, "X_")) == ["--exclusive", "--wait"]
    assert list(options_from_variables(SRUN, "X_")) == ["--exclusive"]


def test_a_script_with_only_another_schedulers_options_is_refused(offline, tmp_path):
    (tmp_path / "job").write_text("#!/bin/sh\n#PBS -l mem=4gb\ntrue\n")
    with pytest.raises(InputError, match="#PBS lines are not supported"):
        sbatch(["job"])


@pytest.mark.parametrize(("export", "wanted"), [("", "mine added"), ("NONE", "profile added")])
def test_the_submitters_variables_outrank_the_profile(tmp_path, export, wanted):
    (tmp_path / ".bash_profile").write_text("export A=profile B=added")
    login = _before_script({"--get-user-env": [""], "--export": [export]})
    env = {"HOME": str(tmp_path), "A": "mine"}
    output = subprocess.check_output([*login, "/bin/sh", "-c", "echo $A $B"], env=env, text=True)
    assert output.splitlines()[-1] == wanted


def test_a_job_that_exports_nothing_still_finds_srun(tmp_path, monkeypatch):
    (link := tmp_path / "srun").touch(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    command = [*_before_script({"--export": ["NONE"]}), "/bin/sh", "-c", "command -v srun"]
    assert subprocess.check_output(command, env={"PATH": "/none"}, text=True) == f"{link}\n"


def test_host_lists_go_both_ways():
    for text in ("a", "n[08-11,3],b", "n[9-10],m1"):
        assert hostlists.compress_hosts(hostlists.expand_hosts(text)) == text
    with pytest.raises(InputError, match="at most"):
        hostlists.expand_hosts("a[1-1000]b[1-1000]")


def test_a_pattern_keeps_what_is_not_slurms():
    assert batch_template("%4j-%I-%%", is_array=False) == "%{number:4}-%{percent}I-%{percent}"
    assert batch_template(r"a\%j", is_array=False) == "a%{percent}j"


@pytest.mark.parametrize(
    ("line", "slots", "wanted"),
    [
        ("-c4 --mem 16G", "4", "rusage[mem=16384M/host] span[hosts=1]"),
        ("-n6 -c2 --mem-per-cpu 100", "12", "rusage[mem=100M/task] span[block=2]"),
        ("-N2 --ntasks-per-node 3 -c2", "12", "span[ptile=6]"),
        ("-N3 -n4", "6", "span[ptile=2]"),
        ("-N1-2 -n4", "4", "{span[hosts=1]} || {span[ptile=2]}"),
        ("-N2 -G 4 --cpus-per-gpu 3", "12", "rusage[gpu=2/host] span[ptile=6]"),
        ("-n4 --gpus-per-task 1", "4", "rusage[gpu=1/task] span[block=1]"),
        ("-n4 -G 1", "4", "rusage[gpu=1/host] span[hosts=1]"),
        ("--gres gpu -L vcs:2", "1", "rusage[vcs=2/job:gpu=1/host] span[hosts=1]"),
        ("-w a -x b", "1", 'select[hname!="b" && (hname=="a")] span[hosts=1]'),
    ],
)
def test_options_become_a_request(line, slots, wanted):
    placement = read_needs(SBATCH.parse(line.split())[0]).placement
    assert (placement.slots, placement.request) == (slots, wanted)


@pytest.mark.parametrize(
    "line",
    ["-n0", "-N2-1", "--mem lots", "-C [a*2]", "--gres gpu:a:b", "--reservation r", "--bb x"],
)
def test_what_cannot_be_honoured_is_refused(line):
    with pytest.raises(InputError):
        read_needs(SBATCH.parse(line.split())[0])


@pytest.mark.parametrize(
    ("line", "tasks"),
    [
        ("", [[0], [1]]),
        ("-n5", [[0, 1, 2], [3, 4]]),
        ("-n4 -m cyclic", [[0, 2], [1, 3]]),
        ("-n3 -c2", [[0, 1], [2]]),
        ("-n7", []),
        ("-n3 --gpus-per-task 1", []),
        ("-N1 -n8 -O", [list(range(8))]),
    ],
)
def test_a_step_is_dealt_over_the_nodes(line, tasks):
    nodes = [Node(0, "a", range(4), range(1)), Node(1, "b", range(2), range(1))]
    request = read_request(SRUN.parse(line.split())[0], {}, nodes)
    assert [share.tasks for share in lay_out(request, nodes)] == tasks


def test_a_job_for_a_huge_number_of_nodes_is_refused_before_they_are_listed():
    with pytest.raises(InputError, match="at most 100,000 nodes"):
        read_needs(SBATCH.parse(["-n", "999999999", "--ntasks-per-node=1"])[0])
