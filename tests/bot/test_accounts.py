"""Reserved ids, and what a bot does about submitters with no farm around it."""

import json
import os
from contextlib import asynccontextmanager

import pytest

from slotwise.bot.keeper.files.removal import remove_tree
from slotwise.bot.keeper_control import supply
from slotwise.bot.running import sandbox_plan
from slotwise.bot.running.accounts import HostAccounts
from slotwise.bot.running.reserved_ids import ReservedIds
from slotwise.bot.running.startup import open_runner
from slotwise.bot.settings import BotSettings
from slotwise.common.channels import open_async_channel
from slotwise.local.config import user_name
from slotwise.remoteworkers.worker_pb2 import Worker
from slotwise.v1.task_pb2 import Attempt
from tests.bot.support import TOKEN, Host, needs_root, sh
from tests.support.rights import has_namespaces
from tests.support.waiting import eventually

needs_namespaces = pytest.mark.skipif(not has_namespaces(), reason="needs namespaces")


@asynccontextmanager
async def host_with(work_dir, **options):
    settings = BotSettings("127.0.0.1:0", TOKEN, "host", work_dir=work_dir, **options)
    async with open_async_channel(settings.server) as api, open_runner(settings, api) as runner:
        yield Host(runner)


def test_an_id_stays_with_its_first_holder(tmp_path):
    ids, names = range(1_900_000_000, 1_900_000_004), ["ann", "Ann", "bob", "a/../b"]
    given = {name: ReservedIds(ids, tmp_path).of(name) for name in names}
    assert sorted(given.values()) == list(ids)
    later = ReservedIds(ids, tmp_path)
    with pytest.raises(OSError, match="all 4 of its accounts are taken"):
        later.of("eve")
    assert {name: later.of(name) for name in reversed(names)} == given


def test_an_id_that_the_host_uses_is_not_given(tmp_path):
    with pytest.raises(OSError, match="are taken"):
        ReservedIds(range(1), tmp_path).of("ann")


@needs_root
async def test_a_submitter_has_the_same_account_on_every_host(open_folder):
    seen = []
    for work_dir, order in (("one", ["ann", "root"]), ("two", ["root", "ann"])):
        async with host_with(open_folder / work_dir) as host:
            script = sh('touch "$HOME/x" && echo "$USER" $(id -u) $(id -G)')
            seen.append({user: (await host.run(script, user=user)).stdout for user in order})
    assert seen[0] == seen[1]
    ann, root = (seen[0][user].split() for user in ("ann", "root"))
    assert ann == [b"ann", ann[1], ann[1]]
    assert len({ann[1], root[1], b"0"}) == 3


@needs_root
@needs_namespaces
async def test_a_reserved_account_is_in_its_sandboxs_list_of_users(open_folder):
    script = """
        whoami; id -gn; id -u root
        [ "$(getent passwd $(id -u) | cut -d: -f6)" = "$HOME" ] && echo home
        [ -w /etc/passwd ] || [ -w /etc/group ] || echo closed
        grep -c ^ann-x: /etc/passwd
    """
    async with host_with(open_folder, user="root") as host:
        ann = await host.run(sh(script), user="ann-x")
        namesake = await host.run(sh(script), user="daemon")
    assert ann.stdout.decode().split() == ["ann-x", "ann-x", "0", "home", "closed", "1"]
    assert namesake.stdout.decode().split() == ["daemon", "daemon", "0", "home", "closed", "0"]


@needs_namespaces
async def test_a_sandbox_is_reused_for_its_own_submitter_only(open_folder, monkeypatch):
    monkeypatch.setattr(supply, "_MAX_IDLE_IN_OTHER_SANDBOXES", 3)
    # The notes are empty, since a sandbox that holds data is not reused.
    script = sh("ls /tmp /dev/shm | sed -n s/^note-//p; touch /tmp/note-$0 /dev/shm/note-$0")
    async with host_with(open_folder, user=user_name()) as host:
        seen = [
            (await host.run([*script, user], user=user)).stdout.split()
            for user in ("ann", "bob", "ann", "cy", "di", "bob")
        ]
    # By the end, bob's keeper has made room for others.
    assert seen == [[], [], [b"ann"] * 2, [], [], []]


@needs_namespaces
async def test_a_sandbox_hides_the_joining_file_and_named_paths(open_folder, monkeypatch):
    # A sandbox would hide the whole folder for being in /tmp.
    monkeypatch.setattr(sandbox_plan, "_TEMPORARY", ())
    monkeypatch.setattr(sandbox_plan, "_own_temporary", list)
    for name in ("bot.env", "ca.pem", "named"):
        (open_folder / name).write_text(f"{name} ")
        (open_folder / name).chmod(0o644)
    options = {"tls_ca": open_folder / "ca.pem", "hidden": (open_folder / "named",)}
    async with host_with(open_folder / "work", user=user_name(), **options) as host:
        here = await host.run(sh("cat bot.env ca.pem named"), user="ann", cwd=str(open_folder))
        hidden = await host.run(["pwd"], user="ann", submit_dir=str(open_folder / "work"))
    assert here.stdout == b"ca.pem "
    assert hidden.stdout.decode().strip() == hidden.result.scratch_dir != ""


@needs_namespaces
async def test_a_sandboxs_tmpdir_is_on_the_bots_disk_with_a_short_path(open_folder):
    async with host_with(open_folder, user=user_name()) as host:
        ran = await host.run(sh('touch "$TMPDIR/x" && stat -c "%d %n" "$TMPDIR"'), user="ann")
    device, path = ran.stdout.split()
    assert int(device) == open_folder.stat().st_dev
    assert len(path) < 64
    assert not list(open_folder.glob("*/submitters/*/scratch/*"))


@needs_namespaces
async def test_a_keeper_in_a_sandbox_writes_its_result_down(open_folder):
    async with host_with(open_folder, user=user_name()) as host:
        attempt, done = host.start(sh("echo on; exec sleep 1000"), user="ann")
        await eventually(lambda: attempt.output.unsent_bytes)
        done.cancel()
        outbox = host.runner.work_dir.outbox.path
    (record,) = await eventually(lambda: list(outbox.glob("*.json")))
    assert json.loads(record.read_text())["ended"]["exit_code"] in (128 + 9, 128 + 15)


async def test_a_second_submitters_task_that_was_placed_early_is_handed_back(tmp_path, monkeypatch):
    async def refuse(*_):
        raise OSError("no namespaces")

    monkeypatch.setattr(HostAccounts, "_try_sandbox", refuse)
    worker = Worker(devices=[{}])
    async with host_with(tmp_path, user=user_name()) as host:
        host.runner.accounts.advertise_in(worker)
        states = [(await host.run(["true"], user=user)).result.state for user in ("ann", "bob")]
    assert states == [Attempt.SUCCEEDED, Attempt.SETUP_FAILED]
    assert [one.value for one in worker.devices[0].properties] == ["ann"]


def test_removing_a_scratch_directory_follows_no_link(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    (outside := tmp_path / "outside").mkdir(0o500)
    (closed := tmp_path / "scratch/closed").mkdir(parents=True)
    (closed / "link").symlink_to(outside)
    closed.chmod(0)
    remove_tree(str(closed.parent))
    assert os.listdir(tmp_path) == ["outside"]
    assert outside.stat().st_mode & 0o777 == 0o500
