"""Real containers, run by podman and runc in namespaces that keep them off this machine.

They have a network with no way out, and can make no cgroup.
"""

import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.shell import REPOSITORY

CACHE = REPOSITORY / ".tools/deploy"

_DOCKERS_CAPABILITIES = (
    "AUDIT_WRITE,CHOWN,DAC_OVERRIDE,FOWNER,FSETID,KILL,MKNOD,NET_BIND_SERVICE,NET_RAW,"
    "SETFCAP,SETGID,SETPCAP,SETUID,SYS_CHROOT"
)
# All ids that are in use. With every last one, runc would not see that it is in a namespace.
_ID_MAP = "0 0 2200000000"
_SET_UP = """
    for folder in /run /dev/shm; do mount -t tmpfs tmpfs $folder; done
    for folder in $(findmnt --noheadings --list --types cgroup,cgroup2 --output TARGET); do
        mount -o remount,bind,ro $folder
    done
    ip link set lo up
    ip link add name switch up type bridge
    echo ready
    read end
"""
# As under `podman unshare`. Only then does podman ask for no cgroup.
_ROOTLESS = (
    "_CONTAINERS_USERNS_CONFIGURED=done",
    "_CONTAINERS_ROOTLESS_UID=1",
    "_CONTAINERS_ROOTLESS_GID=1",
    "XDG_RUNTIME_DIR=/run",
)
_CONTAINERS_CONF = """
[containers]
keyring = false
default_ulimits = []
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
lock_type = "file"
"""


class Engine:
    def __init__(self, pid, folder):
        self.folder = folder
        (folder / "containers.conf").write_text(_CONTAINERS_CONF)
        self.enter = ["nsenter", f"--target={pid}", "--user", "--mount", "--net"]
        self.enter += [f"--pid=/proc/{pid}/ns/pid_for_children"]
        self.podman_command = ["env", f"CONTAINERS_CONF={folder}/containers.conf", *_ROOTLESS]
        self.podman_command += [f"HOME={folder}", "podman"]
        self.podman_command += [f"--root={folder}/store", "--storage-driver=overlay"]
        self.podman_command += [f"--storage-opt=overlay.imagestore={CACHE}/store"]
        self.addresses = {}

    def call(self, *command, check=True):
        done = subprocess.run([*self.enter, *map(str, command)], capture_output=True, text=True)
        assert not (check and done.returncode), f"{command}\n{done.stdout}\n{done.stderr}"
        return done

    def podman(self, *arguments, check=True):
        return self.call(*self.podman_command, *arguments, check=check)

    def add_host(self, name):
        """Gives a container a network namespace, and a name that later containers can look up."""
        number = len(self.addresses) + 1
        self.addresses[name] = address = f"10.74.0.{number}"
        script = f"""
            ip netns add {name}
            ip link add name port{number} up master switch type veth peer name eth0 netns {name}
            ip -netns {name} address add {address}/24 dev eth0
            ip -netns {name} link set eth0 up
            ip -netns {name} link set lo up
        """
        self.call("sh", "-ec", script)

    def start(self, name, image, command, env, options=()):
        self.podman(
            *("run", "--detach", "--pull=never", f"--name={name}", f"--hostname={name}"),
            *("--cgroups=no-conmon", "--log-driver=k8s-file", f"--network=ns:/run/netns/{name}"),
            *("--cap-drop=all", f"--cap-add={_DOCKERS_CAPABILITIES}"),
            *(f"--add-host={host}:{address}" for host, address in self.addresses.items()),
            *(f"--env={key}={value}" for key, value in env.items()),
            *options,
            image,
            *command,
        )

    def exit_code(self, name):
        return int(self.podman("wait", name).stdout)

    def is_running(self, name):
        return self.podman("inspect", "--format={{.State.Running}}", name).stdout == "true\n"

    def log(self, name):
        done = self.podman("logs", name)
        return done.stdout + done.stderr


@contextmanager
def open_engine():
    """Every container ends with the first process of the namespaces."""
    command = ["unshare", "--user", "sh", "-c", 'echo; read mapped; exec "$@"', "-"]
    command += ["unshare", "--mount", "--net", "--pid", "--fork", "--mount-proc"]
    command += ["sh", "-ec", _SET_UP]
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        ) as first,
    ):
        first.stdout.readline()
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{first.pid}/{name}").write_text(_ID_MAP)
        first.stdin.write(b"\n")
        assert first.stdout.readline() == b"ready\n"
        yield Engine(first.pid, Path(folder))
