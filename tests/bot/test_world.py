"""What a command inherits: its variables, temporary folder, umask and cores."""

import os
import stat
from contextlib import suppress
from pathlib import Path

import pytest

from slotwise.bot.running.temporary import TemporaryFolders
from slotwise.v1.task_pb2 import Attempt, StreamFile
from tests.bot.support import (
    kill_and_wait,
    needs_root,
    numbers_in,
    open_host,
    placed,
    python,
    sh,
    until_exists,
)
from tests.support.waiting import eventually

SHOW_CORES = "import os; print(*sorted(os.sched_getaffinity(0)))"


async def said(host, script, /, **options):
    return (await host.run(sh(script), **options)).stdout.decode().strip()


async def test_the_submitters_variables_apply_only_on_the_submitters_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("LC_ALL", "C")
    inode = tmp_path.stat().st_ino
    here = {"submit_dir": str(tmp_path), "submit_dir_stamp": {"inode": inode}}
    async with open_host(tmp_path / "work") as host:
        for fields, expected in (
            (here, "venv,"),
            (here | {"cwd": "/"}, "venv,"),
            (here | {"env": {"VIRTUAL_ENV": "given"}}, "given,"),
            (here | {"submit_dir_stamp": {"inode": inode + 1}}, "{own},C"),
            ({"submit_dir": "/no/such"}, "{own},C"),
            ({"submit_dir": "/no/such", "cwd": "/"}, "{own},C"),
        ):
            seen = await said(
                host, "echo $VIRTUAL_ENV,$LC_ALL", submit_env={"VIRTUAL_ENV": "venv"}, **fields
            )
            assert seen == expected.format(own=os.environ.get("VIRTUAL_ENV", "")), fields


async def test_the_umask_covers_files_and_streams_and_ends_with_the_task(host, tmp_path):
    usual = await said(host, "umask")
    await host.run(
        ["touch", "made"], cwd=str(tmp_path), stdout_file=StreamFile(path="out"), umask=0o077
    )
    assert [stat.S_IMODE((tmp_path / one).stat().st_mode) for one in ("made", "out")] == [0o600] * 2
    assert await said(host, "umask", umask=0) == "0000"
    assert await said(host, "umask") == usual


async def test_no_stream_file_leads_to_the_bots_log(tmp_path, capfd):
    (tmp_path / "link").symlink_to("/dev/stderr")
    os.write(2, b"logged")
    async with open_host(tmp_path / "work") as host:
        ran = await host.run(
            sh("cat; echo out; echo err >&2"),
            stdin_file="/dev/stderr",
            stdout_file=StreamFile(path="/dev/stdout"),
            stderr_file=StreamFile(path="/dev/stderr"),
        )
        assert (ran.stdout, ran.stderr) == (b"out\n", b"err\n")
        for file in ({"stdin_file": "link"}, {"stdout_file": StreamFile(path="link")}):
            ran = await host.run(sh("cat; echo out"), cwd=str(tmp_path), **file)
            assert ran.result.message.endswith("it is the bot's log")
    assert capfd.readouterr().err.startswith("logged")


async def test_the_temporary_folder_is_private_and_goes_with_the_attempt(host, tmp_path):
    (tmp_path / "kept").touch()
    script = f"cd $TMPDIR; mkdir a; ln -s {tmp_path} a/link; chmod 500 a; stat -c '%a' .; pwd"
    mode, folder = (await said(host, script)).split()
    assert mode == "700"
    assert not os.path.exists(folder)
    assert (tmp_path / "kept").exists()
    assert await said(host, "echo $TMPDIR") != folder
    assert await said(host, "echo $TMPDIR", env={"TMPDIR": "/mine"}) == "/mine"


async def test_no_command_finds_a_trace_of_the_last_in_its_temporary_folder(tmp_path):
    look = 'echo "$TMPDIR" $(stat -c %a "$TMPDIR") $(ls -A "$TMPDIR")'
    folders = []
    async with open_host(tmp_path / "work") as host:
        for use, options in (
            ("true", {}),
            ("true", {"user": "another"}),
            ("true", {"user": "another", "script": "echo"}),
            ('chmod 777 "$TMPDIR"', {}),
            ('rmdir "$TMPDIR"; ln -s . "$TMPDIR"', {}),
            ('cd "$TMPDIR"; touch -r . ../$$; touch a; touch -r ../$$ .; rm ../$$', {}),
            ("true", {}),
        ):
            folder, mode, *names = (await said(host, f"{look}; {use}", **options)).split()
            assert (mode, names) == ("700", [".slotwise-script"] if "script" in options else [])
            assert not any(map(os.path.exists, folders))
            folders.append(folder)
        # The last was not touched, so its keeper has it for a moment longer.
        with suppress(FileNotFoundError):
            Path(folder, "planted").touch()
        folder, *rest = (await said(host, look)).split()
        assert rest == ["700"]
        await eventually(lambda: not os.path.exists(folder))
        folder = await said(host, "echo $TMPDIR")
    assert not os.path.exists(folder)


async def test_a_command_cannot_change_the_next_ones_certificate(tmp_path):
    (tmp_path / "ca.pem").write_text("good")
    async with open_host(tmp_path / "work", tls_ca=tmp_path / "ca.pem") as host:
        show = "cat $SLOTWISE_TLS_CA"
        change = "chmod u+w $SLOTWISE_TLS_CA && printf evil > $SLOTWISE_TLS_CA"
        seen = [await said(host, one) for one in (show, show, f"{change} && {show}", show)]
    assert seen == ["good", "good", "evil", "good"]


async def test_attempts_of_one_task_each_get_their_own_variables(host):
    script = "echo $SLOTWISE_TASK_ID $SLOTWISE_ARRAY_INDEX $SLOTWISE_SLOTS $NAMED"
    named = {"env_templates": {"NAMED": {"text": "n%I"}}}
    for task_id, slots, options, expected in (
        ("7[1]", 1, {}, "7[1] 1 1"),
        ("7[2]", 1, {}, "7[2] 2 1"),
        ("7[3]", 2, {}, "7[3] 3 2"),
        ("8[1]", 2, named, "8[1] 1 2 n1"),
        ("8[2]", 2, named, "8[2] 2 2 n2"),
    ):
        seen = await said(host, script, task_id=task_id, placement=placed(slots), **options)
        assert seen == expected


async def test_the_temporary_folder_goes_even_if_the_keeper_is_killed(host, tmp_path):
    script = "touch $TMPDIR/file; echo $TMPDIR > folder; echo $PPID > keeper; exec sleep 600"
    _, done = host.start(sh(script), cwd=str(tmp_path))
    await kill_and_wait(*await eventually(lambda: numbers_in(tmp_path / "keeper")))
    assert (await done).result.state == Attempt.BOT_DIED
    assert not os.path.exists((tmp_path / "folder").read_text().strip())


async def test_a_bot_removes_only_its_own_leftover_folders(tmp_path, monkeypatch):
    monkeypatch.setattr("slotwise.bot.running.temporary._parent", lambda: tmp_path)
    ours, theirs = (TemporaryFolders(range(first, first + 16)) for first in (16, 32))
    left, other = Path(ours.new_path(), "a"), Path(theirs.new_path())
    left.mkdir(parents=True)
    other.mkdir()
    await TemporaryFolders(range(16, 32)).remove_leftovers()
    assert list(tmp_path.iterdir()) == [other]


@needs_root
async def test_another_user_can_use_its_temporary_folder_and_the_farms_certificate(open_folder):
    (open_folder / "ca.pem").write_text("the certificate")
    (open_folder / "ca.pem").chmod(0o600)
    async with open_host(open_folder / "work", "nobody", tls_ca=open_folder / "ca.pem") as host:
        assert await said(host, "touch $TMPDIR/a && cat $SLOTWISE_TLS_CA") == "the certificate"


async def test_threads_default_to_the_slots_on_this_host(host):
    assert await said(host, "echo $OMP_NUM_THREADS", placement=placed(slots=1)) == "1"
    assert await said(host, "echo $OMP_NUM_THREADS", placement=placed(slots=3)) == "3"
    assert await said(host, "echo $OMP_NUM_THREADS", env={"OMP_NUM_THREADS": "8"}) == "8"


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")
async def test_affinity_gives_each_task_cores_of_its_own(host, tmp_path):
    first, second, *_ = cores = sorted(os.sched_getaffinity(0))
    bound = {"slices": [{"request": "affinity[core(1)]"}]}

    async def cores_of(**options):
        ran = await host.run(python(SHOW_CORES), **options)
        return list(map(int, ran.stdout.split())), list(ran.result.notices)

    script = f"nproc > started; {until_exists('go')}"
    _, done = host.start(sh(script), cwd=str(tmp_path), **bound)
    await eventually(lambda: numbers_in(tmp_path / "started"))
    assert await cores_of(**bound) == ([second], [])
    assert await cores_of() == (cores, [])
    shared, (notice,) = await cores_of(placement=placed(slots=len(cores)), **bound)
    assert shared == cores
    assert f"its bot had {len(cores) - 1} free" in notice
    (tmp_path / "go").touch()
    await done
    assert await cores_of(**bound) == ([first], [])
