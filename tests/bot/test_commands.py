"""What a command sees, and what is said of it afterwards."""

import os
import random
import shutil
import signal
from pathlib import Path

import pytest

from slotwise.bot.attempt import StopRequest
from slotwise.bot.files import workdir
from slotwise.bot.output import OutputBudget
from slotwise.common.errors import InputError
from slotwise.compat.lsf.environment import add_lsf_variables
from slotwise.v1.scheduling_pb2 import Placement
from slotwise.v1.task_pb2 import Attempt, File, StreamFile, Task
from tests.bot.support import (
    TOKEN,
    needs_root,
    open_host,
    python,
    sh,
    take,
    until_exists,
)
from tests.support.waiting import eventually


async def environment(host, **options):
    ran = await host.run(["env", "-0"], **options)
    return dict(entry.split("=", 1) for entry in ran.stdout.decode().split("\0") if entry)


def two_hosts(rank):
    placement = Placement(rank=rank, annotations={"PLUGIN_NOTE": "x"})
    placement.allocation.hosts.add(host="b", resources={"slots": 2})
    second = placement.allocation.hosts.add(host="a", resources={"slots": 1})
    second.devices["gpu"].numbers.extend([0, 2])
    return placement


async def test_streams_come_back_byte_for_byte_with_the_exit_code(host, tmp_path):
    data = random.Random(1).randbytes(3_000_000)
    (tmp_path / "data").write_bytes(data)
    ran = await host.run(sh(r"cat data; printf 'e\0\377' >&2; exit 7"), cwd=str(tmp_path))
    assert (ran.stdout, ran.stderr) == (data, b"e\0\xff")
    assert (ran.result.state, ran.result.exit_code) == (Attempt.FAILED, 7)


async def test_a_signal_gives_128_plus_its_number(host):
    result = (await host.run(sh("kill -USR1 $$"))).result
    assert result.exit_code == 128 + signal.SIGUSR1
    assert "SIGUSR1" in result.message


@pytest.mark.parametrize(
    ("command", "fields", "reason"),
    [
        (["no-such-program"], {}, "cannot run 'no-such-program': No such file"),
        (["/etc/passwd"], {}, "Permission denied"),
        ([""], {}, "cannot run"),
        (["true"], {"cwd": "/no/such"}, "cannot enter the directory '/no/such'"),
        (["true"], {"stdout_file": StreamFile(path="/no/such/out")}, "'/no/such/out'"),
        (["true", "x" * 200_000], {}, "Argument list too long"),
    ],
)
async def test_a_command_that_cannot_start_fails_with_the_reason(host, command, fields, reason):
    result = (await host.run(command, **fields)).result
    assert result.state == Attempt.FAILED
    assert not result.HasField("exit_code")
    assert reason in result.message
    assert (await host.run(["true"])).result.state == Attempt.SUCCEEDED


@pytest.mark.parametrize("program", ["./tool", "tool"])
@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (b"#! /no/python3 -u\n", "the interpreter '/no/python3', which this host lacks"),
        (b"#!/etc/passwd\n", "the interpreter '/etc/passwd', which cannot be run"),
        (b"#!/bin/sh\r\n", "'/bin/sh' with a carriage return"),
        (b"echo hi\n", "it has no #! line"),
    ],
)
async def test_a_script_that_cannot_start_names_its_interpreter(
    host, tmp_path, program, text, reason
):
    (tmp_path / "tool").write_bytes(text)
    (tmp_path / "tool").chmod(0o755)
    ran = await host.run([program], cwd=str(tmp_path), env={"PATH": f"/no/such:{tmp_path}"})
    assert ran.result.state == Attempt.FAILED
    assert reason in ran.result.message


async def test_the_program_is_found_on_the_tasks_own_path(host, tmp_path):
    (tmp_path / "tool").write_text("#!/bin/sh\necho mine\n")
    (tmp_path / "tool").chmod(0o755)
    assert (await host.run(["tool"], env={"PATH": str(tmp_path)})).stdout == b"mine\n"
    assert "cannot run" in (await host.run(["tool"])).result.message


async def test_a_command_inherits_no_input_descriptor_or_signal_setting(host):
    assert (await host.run(["readlink", "/proc/self/fd/0"])).stdout == b"/dev/null\n"
    assert (await host.run(["ls", "/proc/self/fd"])).stdout.split() == [b"0", b"1", b"2", b"3"]
    masks = await host.run(["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"])
    standard_signals = 2**31 - 1
    assert [int(word, 16) & standard_signals for word in masks.stdout.split()[1::2]] == [0, 0]


async def test_credentials_are_stripped(tmp_path, monkeypatch):
    secrets = {"SLOTWISE_TOKEN": TOKEN, "SLOTWISE_DATABASE_URL": "u", "PGPASSWORD": "p"}
    for name, value in (secrets | {"HEADER": f"Bearer {TOKEN}", "EDITOR": "ed"}).items():
        monkeypatch.setenv(name, value)
    async with open_host(tmp_path) as host:
        env = await environment(host)
        keepers = await host.run(sh("cat /proc/$PPID/environ"))
    assert env["EDITOR"] == "ed"
    assert env.keys() & {*secrets, "HEADER"} == {"SLOTWISE_TOKEN"}
    assert TOKEN not in env["SLOTWISE_TOKEN"]
    assert b"EDITOR" in keepers.stdout
    assert TOKEN.encode() not in keepers.stdout


async def test_the_bots_variables_outrank_the_submitters(host):
    given = {"SLOTWISE_RANK": "9", "CUDA_VISIBLE_DEVICES": "7", "LSB_JOBID": "1", "MINE": "é"}
    from_bsub = Task(array="7")
    add_lsf_variables(from_bsub, is_interactive=False)
    fields = {"env": given, "name": "sweep", "queue": "short"}
    fields["env_templates"] = from_bsub.env_templates
    fields["submit_dir"] = "/where/it/came/from"
    env = await environment(host, task_id="12[7]", placement=two_hosts(1), **fields)
    expected = {
        "MINE": "é",
        "PLUGIN_NOTE": "x",
        "SLOTWISE_TASK_ID": "12[7]",
        "SLOTWISE_ATTEMPT": "1",
        "SLOTWISE_ARRAY_INDEX": "7",
        "SLOTWISE_SLOTS": "3",
        "SLOTWISE_RANK": "1",
        "SLOTWISE_HOSTS": "b,a",
        "SLOTWISE_HOST_SLOTS": "2,1",
        "CUDA_VISIBLE_DEVICES": "0,2",
        "LSB_JOBID": "12",
        "LSB_JOBINDEX": "7",
        "LSB_JOBNAME": "sweep[7]",
        "LSB_QUEUE": "short",
        "LSB_DJOB_NUMPROC": "3",
        "LSB_MCPU_HOSTS": "b 2 a 1",
        "LSB_HOSTS": "b b a",
        "LSB_MAX_NUM_PROCESSORS": "3",
        "LS_SUBCWD": "/where/it/came/from",
    }
    assert {name: env[name] for name in expected} == expected


async def test_gpus_are_numbered_within_the_bots_own(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4, 5,GPU-ab")
    async with open_host(tmp_path) as host:
        reserved = await environment(host, placement=two_hosts(1))
        none = await environment(host, placement=two_hosts(0))
    assert (reserved["CUDA_VISIBLE_DEVICES"], none["CUDA_VISIBLE_DEVICES"]) == ("4,GPU-ab", "")


async def test_it_runs_where_it_was_submitted_or_else_in_scratch(host, tmp_path):
    here = await host.run(["pwd"], submit_dir=str(tmp_path))
    assert (here.stdout.decode().strip(), here.result.scratch_dir) == (str(tmp_path), "")
    elsewhere = await host.run(["pwd"], submit_dir="/no/such")
    assert elsewhere.stdout.decode().strip() == elsewhere.result.scratch_dir != ""
    assert not os.path.exists(elsewhere.result.scratch_dir)


async def test_scratch_with_files_is_kept_until_its_time_is_up(host, tmp_path, monkeypatch):
    monkeypatch.setattr(workdir, "_MIN_FREE_BYTES", 0)
    monkeypatch.setattr(workdir, "KEEP_SCRATCH_SECONDS", 0)
    old = await host.run(sh(f"mkdir a; ln -s {tmp_path} a/link; chmod 500 a"))
    monkeypatch.setattr(workdir, "KEEP_SCRATCH_SECONDS", 1000)
    new = await host.run(["touch", "result"])
    await host.runner.work_dir.sweep()
    assert not os.path.exists(old.result.scratch_dir)
    assert Path(new.result.scratch_dir, "result").exists()


async def test_a_running_commands_scratch_directory_is_announced(host, tmp_path):
    attempt, done = host.start(sh(until_exists(tmp_path / "go")))
    assert os.path.isdir(await eventually(lambda: attempt.output.scratch_dir))
    (tmp_path / "go").touch()
    await done


async def test_both_streams_can_go_to_one_file(host, tmp_path):
    (tmp_path / "12.7.log").write_text("stale\n")
    file = StreamFile(path="%J.%I.log")
    options = {"task_id": "12[7]", "cwd": str(tmp_path)}
    ran = await host.run(
        sh("echo out; echo err >&2"), stdout_file=file, stderr_file=file, **options
    )
    await host.run(["echo", "more"], stdout_file=StreamFile(path=file.path, append=True), **options)
    assert (tmp_path / "12.7.log").read_text() == "out\nerr\nmore\n"
    assert (ran.stdout, ran.stderr) == (b"out\nerr\n", b"")


async def test_streams_that_are_both_thrown_away_are_stored_apart(host):
    null = StreamFile(path="/dev/null")
    ran = await host.run(sh("echo out; echo err >&2"), stdout_file=null, stderr_file=null)
    assert (ran.stdout, ran.stderr) == (b"out\n", b"err\n")


async def test_a_late_rank_does_not_erase_the_output_of_another(host, tmp_path):
    for rank in 0, 1:
        await host.run(
            sh("echo out $SLOTWISE_RANK; echo err $SLOTWISE_RANK >&2"),
            placement=two_hosts(rank),
            cwd=str(tmp_path),
            stdout_file=StreamFile(path="out"),
            stderr_file=StreamFile(path="err", append=True),
        )
    written = {name: (tmp_path / name).read_text() for name in ("out", "out.1", "err")}
    assert written == {"out": "out 0\n", "out.1": "out 1\n", "err": "err 0\nerr 1\n"}


async def test_a_stream_file_that_cannot_be_written_fails_the_attempt(host):
    ran = await host.run(["echo", "hi"], stdout_file=StreamFile(path="/dev/full"))
    assert (ran.result.state, ran.result.exit_code, ran.stdout) == (Attempt.FAILED, 0, b"hi\n")
    assert "No space left" in ran.result.message


async def test_with_no_room_for_output_the_command_waits_and_loses_nothing(host):
    outbox = host.runner.work_dir.outbox.path
    outbox.rmdir()
    attempt, done = host.start(["seq", "1000000"], budget=OutputBudget(free_bytes=0))
    await eventually(lambda: attempt.output.on_room)
    assert not done.done()
    taken = bytearray()

    def take_more():
        taken.extend(b"".join(chunk.data for chunk in take(attempt.output)))
        outbox.mkdir(exist_ok=True)
        return done.done()

    await eventually(take_more)
    assert (bytes(taken) + done.result().stdout).split() == [b"%d" % n for n in range(1, 1000001)]


async def test_cpu_time_and_peak_memory_are_recorded(host):
    script = "import time\nx = b'x' * 60_000_000\nwhile time.process_time() < 0.2: pass"
    result = (await host.run(python(script))).result
    assert result.cpu_time.ToMilliseconds() >= 190
    assert 60e6 < result.peak_memory_bytes < 120e6


async def test_a_second_bot_of_one_name_cannot_share_the_folder(host, tmp_path, monkeypatch):
    monkeypatch.setattr(workdir, "_LOCK_WAIT_SECONDS", 0)
    with pytest.raises(InputError, match="already running here"):
        async with open_host(tmp_path / "work"):
            pass


@needs_root
async def test_a_task_has_only_its_users_rights(open_folder):
    (open_folder / "private").mkdir(mode=0o700)
    async with open_host(open_folder / "work", "nobody") as host:
        ids = await host.run(sh("touch f && grep -E '^(Uid|CapPrm)' /proc/self/status; id -G"))
        entering = await host.run(["true"], cwd=str(open_folder / "private"))
        writing = await host.run(["true"], stdout_file=StreamFile(path=f"{open_folder}/out"))
    uid, capabilities, groups = (line.split() for line in ids.stdout.decode().splitlines())
    assert "0" not in uid + groups
    assert int(capabilities[1], 16) == 0
    assert "Permission denied" in entering.result.message
    assert "Permission denied" in writing.result.message
    assert not (open_folder / "out").exists()


@needs_root
async def test_submitter_means_the_tasks_user_but_never_root(open_folder):
    async with open_host(open_folder, "submitter") as host:
        nobody = await host.run(sh("id -un; echo $USER"), user="nobody")
        root = await host.run(["id"], user="root")
        unknown = await host.run(["id"], user="no-such-user")
    assert nobody.stdout == b"nobody\nnobody\n"
    assert (root.stdout, unknown.stdout) == (b"", b"")
    assert "not as root" in root.result.message
    assert "no user 'no-such-user'" in unknown.result.message


@needs_root
async def test_a_work_dir_that_tasks_could_swap_is_refused(open_folder):
    shutil.chown(open_folder, "nobody")
    with pytest.raises(InputError, match="others can change"):
        async with open_host(open_folder / "work", "nobody"):
            pass


@needs_root
async def test_collecting_has_only_the_users_rights(open_folder):
    (open_folder / "secret").touch(mode=0o600)
    async with open_host(open_folder / "work", "nobody") as host:
        result = (await host.run(["true"], cwd=str(open_folder), collect=["secret"])).result
    assert (result.state, result.collected) == (Attempt.FAILED, [])
    assert "cannot collect 'secret': Permission denied" in result.message


async def test_a_stop_ends_a_download_that_waits_for_an_absent_server(host):
    attempt, done = host.start(["true"], inputs=[File(path="a", sha256="0" * 64)])
    await eventually(lambda: os.listdir(host.runner.work_dir.path / "scratch"))
    attempt.request_stop(StopRequest(Attempt.EVICTED, max_grace_seconds=0))
    assert (await done).result.state == Attempt.EVICTED
    assert os.listdir(host.runner.work_dir.path / "scratch") == []
