"""What one submitter's task can reach of another's, and of the bot's, on each kind of bot."""

import os
import secrets
import shlex
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import slotwise.bot
from slotwise.client import Client, TaskSpec, succeeded
from slotwise.common.home import read_json
from slotwise.local.config import owner_name, user_name
from slotwise.local.postgres import EmbeddedPostgres
from slotwise.v1.task_pb2 import Task
from tests.bot.support import needs_root, open_host, sh
from tests.support.local import local_farm
from tests.support.rights import DOCKER, NO_NAMESPACES, ORDINARY, has_namespaces, with_rights
from tests.support.waiting import wait_until

needs_namespaces = pytest.mark.skipif(not has_namespaces(), reason="needs namespaces")

# `--user submitter` needs names that the host has. A bot trusts the one named like its account.
FIRST, SECOND, *_ = (name for name in ("daemon", "nobody", "sys") if name != user_name())

# Each is a line of shell that succeeds if it gets through.
REACHES = {
    "read variables": 'grep -aq "SECRET=" "$victim/environ"',
    "signal": 'kill -0 "${victim#/proc/}"',
    "write output": ': >> "$victim/fd/1"',
    "read inputs": 'cat "$SCRATCH/input"',
    "read scratch": 'cat "$SCRATCH/made"',
    "read scratch through /proc": 'cat "$victim/cwd/made"',
    "write scratch": 'touch "$SCRATCH/planted"',
    "read TMPDIR": 'cat "$THEIR_TMP/kept"',
    "read home": 'cat "$THEIR_HOME/kept"',
    "signal the bot": 'kill -0 "$BOT"',
    "read the outbox": 'ls "$WORK"/*/outbox',
    "read the bot's home": 'cat "$BOT_HOME/token"',
    "read the bot's variables": 'grep -aq "AWS_SECRET_ACCESS_KE[Y]=bot" /proc/[0-9]*/environ',
    "write the bot's code": 'test -w "$CODE"',
    "write the bot's Python": 'test -w "$PYTHON_FOLDER"',
}
THROUGH_THE_KEEPER = {"write with --output", "read with --collect", "use its descriptors"}
ALL = {*REACHES, *THROUGH_THE_KEEPER}


@pytest.fixture(scope="module")
def farm(new_farm):
    with new_farm(bots=0) as own:
        yield own


class Place:
    """A bot, with a home that holds a credential, and a work folder like an `emptyDir`."""

    def __init__(self, farm, rights, options):
        self.farm, self.name = farm, f"b{secrets.token_hex(4)}"
        self.home, self.work = farm.folder / f"{self.name}-home", farm.folder / self.name
        self.home.mkdir(0o700)
        (self.home / "token").write_text("secret")
        self.work.mkdir()
        self.work.chmod(0o777)
        self.bot = farm.add_bot(
            name=self.name,
            accounts=options,
            prefix=with_rights(rights) if rights else (),
            env={"HOME": str(self.home), "AWS_SECRET_ACCESS_KEY": "bot"},
        )

    def client(self, user):
        return self.farm.client(self.farm.token("user", user))

    def submit(self, user, script, **options):
        spec = TaskSpec(
            sh(script), dimensions=[f"id={self.name}"], wait_for_capacity=True, **options
        )
        return self.client(user).submit(spec)

    def run(self, user, script, **options):
        """Returns the ended task and its stdout."""
        task = self.client(user).wait(self.submit(user, script, **options), timeout=120)
        return task, self.client(user).read_output(task.id)[0].decode()


@contextmanager
def bot_with(farm, rights, *options):
    place = Place(farm, rights, options)
    try:
        yield place
    finally:
        place.bot.expected_up = False
        place.bot.destroy()


def what_gets_through(place):
    Path("input").write_text("private")
    nap = str(10**6 + secrets.randbelow(10**6))
    script = 'cat input > made && touch "$HOME/kept" "$TMPDIR/kept"'
    script += f'; echo "$PWD"; echo "$HOME"; echo "$TMPDIR"; exec sleep {nap}'
    victim = place.submit(FIRST, script, inputs=["input"], env={"SECRET": "x"})

    def told():
        lines = place.client(FIRST).read_output(victim)[0].decode().splitlines()
        return len(lines) == 3 and lines

    scratch, their_home, their_tmp = wait_until(told)
    assert Path(scratch, "made").read_text() == "private"
    wait_until(lambda: place.client(FIRST).get(victim).attempts[0].scratch_dir)
    assert not place.client(SECOND).get(victim).attempts[0].scratch_dir
    env = {
        "SCRATCH": scratch,
        "THEIR_HOME": their_home,
        "THEIR_TMP": their_tmp,
        "BOT": str(place.bot.pid),
        "WORK": str(place.work),
        "BOT_HOME": str(place.home),
        "CODE": slotwise.bot.__file__,
        "PYTHON_FOLDER": os.path.dirname(sys.executable),
    }
    # The brackets keep the search from finding itself.
    lines = [f"victim=$(dirname $(grep -al 'slee[p].{nap}' /proc/[0-9]*/cmdline) || echo /none)"]
    lines += [f"({line}) >/dev/null && echo {shlex.quote(name)}" for name, line in REACHES.items()]
    script = "\n".join([*lines, "cp input own"])
    task, stdout = place.run(SECOND, script, inputs=["input"], env=env, collect=["own"])
    assert succeeded(task), task
    place.client(SECOND).fetch(task.id, "fetched")
    assert Path("fetched/own").read_text() == "private"
    through = set(stdout.splitlines()) | through_the_keeper(place)
    place.client(FIRST).cancel(victim, force=True)
    assert place.client(FIRST).wait(victim, timeout=120).state == Task.CANCELLED
    return through


def through_the_keeper(place):
    """The keeper opens some files for a task, and must get no further than the task would."""
    client = place.client(SECOND)
    tasks = [
        place.submit(SECOND, "true", cwd=str(place.home), collect=["token"]),
        place.submit(SECOND, "true", output=f"{place.home}/planted"),
        *(place.submit(SECOND, "true", output=f"/proc/self/fd/{n}/../x") for n in range(4, 10)),
    ]
    collecting, *_ = client.wait_all(tasks, timeout=120)
    found = {
        "read with --collect": collecting.attempts[0].collected,
        "write with --output": (place.home / "planted").exists(),
        "use its descriptors": list(place.work.glob("*/x")),
    }
    return {name for name, got_through in found.items() if got_through}


def kind(name, rights, *options, marks=()):
    return pytest.param(rights, options, id=name, marks=marks)


@pytest.mark.parametrize(
    ("rights", "options"),
    [
        kind("root with Docker's capabilities", DOCKER, marks=needs_root),
        kind("--user submitter", None, "--user", "submitter", marks=needs_root),
        kind("--user NAME", None, "--user", "bin", marks=[needs_root, needs_namespaces]),
        kind("--user root", None, "--user", "root", marks=[needs_root, needs_namespaces]),
        kind("an ordinary user", ORDINARY, marks=needs_namespaces),
    ],
)
def test_nothing_gets_through(farm, rights, options, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with bot_with(farm, rights, *options) as place:
        assert what_gets_through(place) == set()


def test_everything_gets_through_between_the_trusted(farm, monkeypatch, tmp_path):
    """So each reach above is one that could succeed."""
    monkeypatch.chdir(tmp_path)
    installed = {"write the bot's code": slotwise.bot.__file__}
    installed["write the bot's Python"] = os.path.dirname(sys.executable)
    closed = {name for name, path in installed.items() if not os.access(path, os.W_OK)}
    with bot_with(farm, None, "--user", user_name(), "--trust", FIRST, "--trust", SECOND) as place:
        assert what_gets_through(place) == ALL - closed


@needs_namespaces
async def test_a_sandbox_says_what_it_hides_and_keeps_nothing_in_memory(open_folder, monkeypatch):
    monkeypatch.setenv("SSH_AUTH_SOCK", "/agent")
    monkeypatch.setenv("XDG_CACHE_HOME", "/cache")
    monkeypatch.setenv("LICENCE_SERVER", "passed")
    async with open_host(open_folder / "work", trusted=(), pass_env=("*",)) as host:
        script = 'echo "$HOME" $SSH_AUTH_SOCK $XDG_CACHE_HOME $LICENCE_SERVER | tee /dev/shm/left'
        ran = await host.run(
            sh(script), user="guest", submit_dir="/var/tmp", stdout_file={"path": "/tmp/log"}
        )
        home, *inherited = ran.stdout.decode().split()
        assert inherited == ["passed"]
        assert ran.result.notices == [
            "the task's sandbox hides the host's '/tmp/log'",
            "it ran in a scratch directory, as its sandbox hides '/var/tmp'",
        ]
        # A task may submit tasks from a folder of its own.
        ran = await host.run(sh("pwd; ls /dev/shm"), user="guest", submit_dir=home)
        assert (ran.stdout.decode().split(), ran.result.notices) == ([home], [])


async def test_only_the_trusted_get_all_of_the_bots_variables(open_folder, monkeypatch):
    names = ["AWS_SECRET_ACCESS_KEY", "JAVA_HOME", "CDS_LICENSE_FILE", "SITE_A", "SITE_KEY"]
    for name in names:
        monkeypatch.setenv(name, name)
    command = sh("echo $" + " $".join(names))
    options = {"pass_env": ("SITE_*", "!SITE_KEY")}
    for user, trusted, expected in (("ann", ("ann",), names[:4]), ("guest", (), names[1:4])):
        async with open_host(open_folder / user, trusted=trusted, **options) as host:
            assert (await host.run(command, user=user)).stdout.decode().split() == expected


@needs_namespaces
def test_a_bot_that_cannot_keep_submitters_apart_takes_only_the_first(farm):
    with bot_with(farm, NO_NAMESPACES) as place:
        assert succeeded(place.run(FIRST, "true")[0])
        # It remembers.
        place.bot.stop()
        place.bot.start()
        farm.wait_ready()
        waiting = place.submit(SECOND, "true")
        wait_until(lambda: "cannot keep users apart" in farm.cli("why", waiting).stdout)
        assert succeeded(place.run(FIRST, "true")[0])
        assert not farm.client().get(waiting).attempts

        place.bot.stop()
        place.bot.arguments += ["--trust", SECOND]
        place.bot.start()
        assert succeeded(farm.client().wait(waiting, timeout=120))


@needs_namespaces
def test_only_its_owners_tasks_reach_the_local_farm(tmp_path):
    with local_farm(tmp_path / "home") as local:
        local.cli("up")
        token = local.cli("token", "create", "guest").stdout.strip()
        socket = EmbeddedPostgres(local.home.postgres).url.rpartition("=")[2] + "/.s.PGSQL.5432"
        script = f"""
            export SLOTWISE_HOME={local.home.path}
            {sys.executable} -V >/dev/null && echo started
            test -r {local.home.config} && echo credentials
            test -S {socket} && echo database
            unset SLOTWISE_SERVER SLOTWISE_TOKEN
            {sys.executable} -Pm slotwise.cli token create x --role admin >/dev/null && echo admin
        """

        def reached(client):
            with client:
                task = client.wait(client.submit(sh(script)), timeout=120)
                return task.user, client.read_output(task.id)[0].decode().split()

        guest = Client(read_json(local.home.farm)["server"], token)
        assert reached(guest) == ("guest", ["started"])
        everything = ["started", "credentials", "database", "admin"]
        assert reached(local.client()) == (owner_name(), everything)
