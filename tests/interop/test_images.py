"""Tasks in an image, through the real podman and Apptainer, on each kind of bot."""

import json
import os
import secrets
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from slotwise.client import Task, TaskSpec, Terminal, succeeded
from tests.bot.support import needs_root, sh
from tests.interop.tiny_image import docker_archive, registry
from tests.relays.support import inside
from tests.support.rights import ORDINARY, with_rights
from tests.support.shell import REPOSITORY, missing
from tests.support.waiting import wait_until

APPTAINER_FOLDER = REPOSITORY / ".tools/apptainer/bin"
RUNTIMES = ["podman", "apptainer"]
SUBMITTER = "ada"


@pytest.fixture(scope="module")
def farm(new_farm):
    with new_farm(bots=0) as own:
        yield own


@pytest.fixture(autouse=True)
def _beside_the_image(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("tiny.tar").write_bytes(docker_archive())


class Host:
    def __init__(self, farm, runtime, prefix, **env):
        self.runtime, self.name = runtime, f"b{secrets.token_hex(4)}"
        self.folder = farm.folder / self.name
        self.client = farm.client(farm.token("user", SUBMITTER))
        programs = APPTAINER_FOLDER
        if runtime == "apptainer" and not prefix:
            # Submitters' accounts may be unable to enter the clone.
            programs = farm.folder / "apptainer/bin"
            copy = 'cp -a "$0/." "$1" && chmod -R a+rX "$1"'
            subprocess.run([*sh(copy), APPTAINER_FOLDER.parent, programs.parent], check=True)
        path = f"{env.pop('PATH', os.environ['PATH'])}:{programs}"
        shutil.which(runtime, path=path) or missing(runtime)
        self.bot = farm.add_bot(
            *("--dimension", f"container_runtime={runtime}", "--resource", "gpu=1"),
            name=self.name,
            accounts=(),
            prefix=prefix,
            env={"PATH": path, "OF_THE_BOT": "1", **env},
        )

    def submit(self, command, image="docker-archive:tiny.tar", inputs=("tiny.tar",), **options):
        command = sh(command) if isinstance(command, str) else command
        where = {"dimensions": [f"id={self.name}"], "wait_for_capacity": True}
        return self.client.submit(TaskSpec(command, image=image, inputs=inputs, **where, **options))

    def end(self, task_id):
        return self.client.wait(task_id, timeout=120)

    def lines(self, task_id):
        return self.client.read_output(task_id)[0].decode().splitlines()

    def wait_for(self, task_id, line):
        def has_it():
            task = self.client.get(task_id)
            assert task.state in (Task.PENDING, Task.RUNNING), task
            return line in self.lines(task_id)

        wait_until(has_it)

    def of_each_process(self, read):
        """What `read` gives for each of the bot's processes that does not end meanwhile."""
        found = []
        for process in psutil.Process(self.bot.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                found.append(read(process))
        return found

    def programs(self):
        """The names of the bot's processes, other than its keepers."""
        names = self.of_each_process(psutil.Process.name)
        return sorted(name for name in names if not name.startswith("python"))


@contextmanager
def open_host(farm, runtime, prefix, **env):
    host = Host(farm, runtime, prefix, **env)
    try:
        yield host
    finally:
        host.bot.expected_up = False
        host.bot.destroy()


@pytest.fixture(
    scope="module",
    params=[
        *(pytest.param((one, with_rights(ORDINARY)), id=f"{one}-sandbox") for one in RUNTIMES),
        *(pytest.param((one, ()), id=f"{one}-account", marks=needs_root) for one in RUNTIMES),
    ],
)
def host(farm, request):
    with open_host(farm, *request.param) as opened:
        yield opened


def test_it_has_the_images_files_and_a_processs_world_and_rights(host):
    Path("in").write_text("given")
    common = f"""
        id -u; id -g; grep -E '^Cap(Prm|Eff)' /proc/self/status; umask; echo $USER $OMP_NUM_THREADS
        test -r {host.folder}/*/outbox || kill -0 {host.bot.pid} 2>/dev/null || echo apart
    """
    script = f"""{common}
        cat /etc/made-for; test -e /usr/bin/env || echo no-host-files; /opt/id -u
        echo ${{PATH%%:*}} $A $B ${{OF_THE_BOT-none}} $SLOTWISE_TASK_ID
        touch /opt/written "$HOME/kept" "$TMPDIR/file" && echo "$TMPDIR"
        cp in out; echo trouble >/dev/stderr; exit 3
    """
    options = {"inputs": ["in", "tiny.tar"], "collect": ["out"], "env": {"B": "task"}}
    task, process = host.end(host.submit(script, **options)), host.end(host.submit(common, ""))
    assert (task.state, task.exit_code) == (Task.FAILED, 3), task
    *lines, tmp_dir = host.lines(task.id)
    expected = host.lines(process.id)
    assert expected[-1] == "apart"
    own = ["tests", "no-host-files", expected[0], f"/bin image task none {task.id}"]
    assert lines == expected + own
    assert host.client.read_output(task.id)[1] == b"trouble\n"
    host.client.fetch(task.id, "fetched")
    assert Path("fetched/out").read_text() == "given"

    assert not (task.attempts[0].notices or host.programs() or os.path.exists(tmp_dir))
    assert list(host.folder.glob("*/submitters/*/home/kept"))
    assert not [path for path in host.folder.rglob("*") if path.name in ("written", "file")]


def test_signals_suspension_exec_and_cancel(host):
    script = """
        trap 'echo warned' USR1; trap 'echo ending; exit 0' TERM
        echo first >/opt/shared; sleep 1000 & echo ready; while :; do wait; done
    """
    client, task_id = host.client, host.submit(script)
    host.wait_for(task_id, "ready")
    client.signal(task_id, "USR1", first_process_only=True)
    host.wait_for(task_id, "warned")
    # Nothing of the runtime's is there to repeat a signal, or to count as the task's memory.
    assert len(host.programs()) == 2 and set(host.programs()) <= {"sh", "sleep", "exe"}

    assert inside(client, task_id, "cat /opt/shared; echo $A; exit 4") == (
        b"first\nimage\n",
        b"",
        4,
    )
    on_terminal = inside(client, task_id, "stty size >/dev/tty", terminal=Terminal(11, 22, "vt100"))
    assert on_terminal == (b"11 22\r\n", b"", 0)

    def stopped():
        return host.of_each_process(psutil.Process.status).count(psutil.STATUS_STOPPED)

    client.suspend(task_id)
    wait_until(lambda: stopped() == 2)
    client.resume(task_id)
    wait_until(lambda: not stopped())
    client.cancel(task_id)
    assert host.end(task_id).state == Task.CANCELLED
    assert host.lines(task_id) == ["ready", "warned", "ending"]
    assert not host.programs()


def test_its_memory_limit_holds(host):
    task = host.end(host.submit("echo ready; exec tail /dev/zero", mem_limit="200M"))
    assert task.attempts[0].killed_by_mem_limit and host.lines(task.id) == ["ready"], task


def test_a_failure_to_start_gives_its_reason(host):
    task = host.end(host.submit("true", "docker-archive:absent.tar"))
    assert task.state == Task.FAILED and not task.HasField("exit_code")
    assert f"{host.runtime} cannot pull the image 'docker-archive:absent.tar'" in task.message
    assert "no such file" in task.message
    task = host.end(host.submit(["python3"]))
    assert task.message == "in the image, cannot run 'python3': No such file or directory"


def test_a_pull_can_be_cancelled(host):
    """Opening a pipe that nobody writes to never ends."""
    assert succeeded(host.end(host.submit('mkfifo "$HOME/pipe"', "")))
    [pipe] = host.folder.glob("*/submitters/*/home/pipe")
    task_id = host.submit("true", f"docker-archive:{pipe}")
    wait_until(lambda: host.runtime in host.programs())
    host.client.cancel(task_id)
    assert host.end(task_id).state == Task.CANCELLED
    assert not host.programs()


# It runs a bot whose `/run/cdi` is a copy of the folder $0.
WITH_CDI = 'mount -t tmpfs tmpfs /run && cp -r "$0" /run/cdi && exec "$@"'


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_registry_a_gpu_and_a_sif_file(farm, runtime, tmp_path):
    """A script stands in for NVIDIA's driver, where each runtime looks for that."""
    (cdi := tmp_path / "cdi").mkdir()
    (cdi / "nvidia-smi").write_text("#!/bin/sh\necho GPU $CUDA_VISIBLE_DEVICES\n")
    (cdi / "nvidia-smi").chmod(0o755)
    mount = {"hostPath": "/run/cdi/nvidia-smi", "containerPath": "/usr/bin/nvidia-smi"}
    device = {"name": "all", "containerEdits": {"mounts": [mount | {"options": ["bind"]}]}}
    spec = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [device]}
    (cdi / "nvidia.json").write_text(json.dumps(spec))
    prefix = [
        "unshare",
        "--map-root-user",
        "--mount",
        *sh(WITH_CDI),
        str(cdi),
        *with_rights(ORDINARY),
    ]
    env = {
        "PATH": f"/run/cdi:{os.environ['PATH']}",
        "CONTAINERS_REGISTRIES_CONF": "/run/cdi/registries.conf",
    }
    with registry() as address:
        settings = f'[[registry]]\nlocation = "{address}"\ninsecure = true\n'
        (cdi / "registries.conf").write_text(settings)
        with open_host(farm, runtime, prefix, **env) as host:
            options = {"inputs": [], "request": "rusage[gpu=1]"}
            task = host.end(host.submit(["/usr/bin/nvidia-smi"], f"{address}/tiny:1", **options))
            assert host.lines(task.id) == ["GPU 0"], task.message
            task = host.end(host.submit("true", f"{address}/tiny:2"))
            assert "there is no such tag" in task.message

            if runtime == "podman":
                task_id = host.submit("true", "tiny.sif")
                wait_until(lambda: "container_runtime=apptainer" in farm.cli("why", task_id).stdout)
                assert not host.client.get(task_id).attempts
            else:
                build = [
                    "apptainer",
                    "build",
                    "--disable-cache",
                    "tiny.sif",
                    "docker-archive:tiny.tar",
                ]
                env = {
                    "PATH": f"{APPTAINER_FOLDER}:/usr/bin",
                    "HOME": tmp_path,
                    "APPTAINER_CONFIGDIR": tmp_path,
                }
                subprocess.run(build, env=env, check=True)
                task = host.end(host.submit("cat /etc/made-for", "tiny.sif", ["tiny.sif"]))
                assert host.lines(task.id) == ["tests"], task.message
