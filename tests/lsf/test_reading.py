"""What bsub makes of its options and scripts, short of submitting them."""

import io
from datetime import datetime

import pytest

from slotwise.client import InputError
from slotwise.compat.lsf.conditions import dependencies, parse_condition
from slotwise.compat.lsf.environment import job_environment
from slotwise.compat.lsf.resources import with_scopes
from slotwise.compat.lsf.submission import read_job
from slotwise.compat.lsf.timing import begin_time
from slotwise.farmfile.load import load_farm
from slotwise.v1.task_pb2 import Dependency


@pytest.fixture
def job(offline, monkeypatch):
    def job(*words, script="true"):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(script.encode())))
        task, job.options, job.remarks = read_job(words)
        return task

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
    assert (task.name, task.array, job.options["-q"]) == ("sim", "1-9:2%2", ["normal"])
    assert (task.time_limit.seconds, task.exclusive) == (5400, False)
    (needs,) = task.slices
    assert (needs.slots, needs.max_slots) == (2, 4)
    assert needs.request == "span[hosts=1] select[type=='a # b']"
    assert task.stdout_file == task.stderr_file
    assert (task.stdout_file.path, task.stdout_file.append) == ("run#1.%J.%I", False)
    assert task.command[0] == "/bin/bash" and "\r" not in task.script


def test_rn_forbids_a_rerun(job):
    assert job("-rn").no_rerun and job(script="#BSUB -rn\ntrue").no_rerun
    assert not job().no_rerun


def test_the_command_line_overrides_the_script(job):
    task = job("-q", "fast", "-R", "span[ptile=1]", "-o", "log", "-x", script=SCRIPT)
    assert (job.options["-q"], task.slices[0].request, task.exclusive) == (
        ["fast"],
        "span[ptile=1]",
        True,
    )
    assert (task.stdout_file.path, task.stdout_file.append) == ("log", True)


@pytest.mark.parametrize("line", ["#bsub -x", "# BSUB -x"])
def test_a_line_that_only_looks_like_options_is_pointed_out(job, line):
    assert not job(script=f"{line}\ntrue").exclusive
    assert "line 1 is taken as a comment" in job.remarks[0]


def test_a_variable_that_only_lsf_sets_is_pointed_out(job):
    job(script="# $LS_JOBPID\nmpirun -hostfile ${LSB_AFFINITY_HOSTFILE} ./a $LSB_JOBID")
    assert job.remarks == ["the job reads $LSB_AFFINITY_HOSTFILE, which Slotwise does not set"]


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
        (["-XF"], "does not support the option '-XF'"),
        (["-U", "r"], "does not support the option '-U'"),
        (["-core_isolation", "1"], "does not support the option '-core_isolation'"),
        (["-app", "x"], "does not support the option '-app'"),
        (["-gpu", "num=1:gmem=8G"], "does not support 'gmem=8G'"),
        (["-nnodes", "2", "-n", "3"], "must be a multiple"),
        (["-W", "1:00:00"], "-W takes minutes"),
        (["-n", "many"], "-n: 'many'"),
        (["-J", "a[1-"], "-J: "),
        (["-L", "/bin/csh"], "-L takes one of"),
        (["-b", "2:30:8:00"], "-b takes"),
        (["-Q", "EXCLUDE(1)"], "-Q takes"),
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
        ("\n#BSUB -k x\ntrue", "line 2: bsub does not support the option '-k'"),
        ("#BSUB -J my job\ntrue", "line 1: 'job' is not an option"),
        ('#BSUB -J "a\ntrue', "line 1: this #BSUB line has no closing quotation"),
        ("#BSUB -n 1\n", "No command is specified"),
    ],
)
def test_a_bad_script_is_refused_with_its_line(job, script, cause):
    with pytest.raises(InputError) as raised:
        job(script=script)
    assert cause in str(raised.value)


def test_and_binds_tighter_than_or():
    assert parse_condition(
        '(done(12) && ended("a b*"))&&exit( 3[1-2] ) || build && started(7)'
    ) == (
        "||",
        [
            (
                "&&",
                [
                    ("&&", [(Dependency.SUCCESS, "12"), (Dependency.ANY, '"a b*"')]),
                    (Dependency.FAILURE, "3[1-2]"),
                ],
            ),
            ("&&", [(Dependency.SUCCESS, "build"), (Dependency.STARTED, "7")]),
        ],
    )


def test_alternatives_become_groups_that_must_each_be_met():
    after = dependencies(None, parse_condition("(1 && 2 || 3) && 4[*]"))
    assert [(one.id, one.group, one.paired) for one in after] == [
        *(("1", 1, False), ("3", 1, False), ("2", 2, False), ("3", 2, False), ("4", 0, True))
    ]
    with pytest.raises(InputError, match="over 10,000 dependencies"):
        dependencies(None, parse_condition("1[1-100] || 2[1-100]"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("(" * 40 + "1" + ")" * 40, "cannot read"),
        ("!done(1)", "support !"),
        ("post_done(1)", "support 'post_done'"),
        ("exit(1, != 2)", "exit code"),
        ("done(1) done(2)", "cannot read"),
        ("done(1) &&", "cannot read"),
        ("done()", "cannot read"),
    ],
)
def test_a_condition_that_cannot_be_honoured_is_refused(text, cause):
    with pytest.raises(InputError) as raised:
        parse_condition(text)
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
    assert job_environment([setting], "s3cret", []) == expected


@pytest.mark.parametrize(
    ("conf", "mebibytes", "request_text"),
    [("# a\r\nLSF_UNIT_FOR_LIMITS = 'gb'\r\n", 2048 * 1024, "mem>8GB"), ("A=1", 2, "mem>8")],
)
def test_the_unit_is_that_of_lsf_conf(job, monkeypatch, tmp_path, conf, mebibytes, request_text):
    (tmp_path / "lsf.conf").write_text(conf)
    monkeypatch.setenv("LSF_ENVDIR", str(tmp_path))
    task = job("-M", "2048", "-R", "mem>8")
    assert (task.mem_limit_mib, task.slices[0].request) == (mebibytes, request_text)


def test_a_file_is_a_script_unless_it_can_run_from_its_own_path(job, tmp_path):
    (path := tmp_path / "job.sh").write_text("#!/bin/bash -e\n#BSUB -n 3\necho $1\n")
    task = job("job.sh", "a b")
    assert task.command == ["/bin/bash", "-e", "{script}", "a b"] and task.slices[0].slots == 3
    path.chmod(0o700)
    task = job("./job.sh", "a b")
    assert task.command == ["/bin/sh", "-c", "./job.sh 'a b'"] and task.slices[0].slots == 3


@pytest.mark.parametrize("rest", [b"# r\xe9sum\xe9\n", b"exit\n\0\xff", b"#" * 2**20], ids=len)
def test_a_program_keeps_its_options_whatever_else_it_holds(job, tmp_path, rest):
    (path := tmp_path / "job.sh").write_bytes(b"#!/bin/sh\n#BSUB -n 3\n" + rest)
    path.chmod(0o700)
    task = job("job.sh", "a")
    assert task.command[2] == f"{path} a" and task.slices[0].slots == 3


@pytest.mark.parametrize("text", ["\ufeff#!/bin/bash\ntrue\n", "#!/bin/bash\r\ntrue\r\n"])
def test_a_program_saved_on_windows_runs_from_a_clean_copy(job, tmp_path, text):
    (path := tmp_path / "job.sh").write_bytes(text.encode())
    path.chmod(0o700)
    task = job("./job.sh")
    assert (task.command, task.script) == (["/bin/bash", "{script}"], "#!/bin/bash\ntrue\n")


def test_a_value_may_be_joined_to_a_long_name(job):
    job("-envnone", "-cwd/tmp", "-oout")
    assert job.options == {"-env": ["none"], "-cwd": ["/tmp"], "-o": ["out"]}


def test_a_variable_gives_the_default_project(job, monkeypatch):
    monkeypatch.setenv("LSB_DEFAULTPROJECT", "usual")
    assert (job().project, job(script="#BSUB -P own\ntrue").project) == ("usual", "own")


def test_the_run_limit_brings_sigusr2_and_ten_minutes_later_the_end(job):
    warning = job("-W", "5").warning_signal
    assert (warning.name, warning.before.seconds, warning.overtime.seconds) == ("USR2", 0, 600)
    warning = job("-W", "5", "-wa", "URG", "-wt", "2").warning_signal
    assert (warning.name, warning.before.seconds, warning.overtime.seconds) == ("URG", 120, 0)


def test_hosts_priority_cpu_time_and_a_quoted_request(job):
    task = job("-nnodes", "2", "-sp", "90", "-c", "1:00", "-R", "'rusage[vcs=1]'")
    assert (task.slices[0].slots, task.slices[0].request) == (2, "rusage[vcs=1] span[ptile=1]")
    assert (task.exclusive, task.priority, task.cpu_limit.seconds) == (True, 110, 3600)
    assert job("-nnodes", "2", "-n", "6").slices[0].request == "span[ptile=3]"


def test_memory_is_for_each_host_unless_the_farm_file_or_the_request_says():
    request = "select[mem=5] rusage[mem=1.5GB:tmp=10, swp=2/task:vcs=1]"
    per_host = "select[mem=5] rusage[mem=1.5GB/host:tmp=10/host, swp=2/task:vcs=1]"
    assert with_scopes(request, load_farm("")) == per_host
    farm = load_farm("resources: {mem: {per: slot}}")
    assert with_scopes(request, farm) == per_host.replace("GB/host", "GB")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("8:5", "08:05"),
        ("31:8:00", datetime(2030, 5, 31, 8)),
        ("2:29:8:00", datetime(2032, 2, 29, 8)),
        ("2020:1:2:3:04", datetime(2020, 1, 2, 3, 4)),
    ],
)
def test_a_begin_time_is_the_next_that_fits(text, expected):
    assert begin_time(text, datetime(2030, 4, 10)) == expected
