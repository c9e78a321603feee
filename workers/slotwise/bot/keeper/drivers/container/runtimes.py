"""The command lines of podman and Apptainer.

Both are told to change only the files that a process sees. Its network, devices and view of other
processes stay those of the host or the sandbox, which could not mount a new /proc in any case.
"""

import os
import re
import subprocess
import tempfile
from contextlib import suppress

from slotwise.bot.keeper.drivers.container.launch import Launch
from slotwise.bot.keeper.errors import MAX_PATH_SHOWN, StartError
from slotwise.common.errors import quoted
from slotwise.common.images import APPTAINER, PODMAN, SIF_SERVERS, full_reference

_MAX_CAUSE_LENGTH = 800
_SIF_ROOT = re.compile(r"(\d+)-\d+ *\|FS \(Squashfs/\*System")

_CONTAINERS_CONF = """
[containers]
keyring = false
default_sysctls = []
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
lock_type = "file"
"""


class Site:
    """Who makes a container, and where. It is made before the process changes namespaces."""

    MEMORY = "/dev/shm"

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self.program, self.reference = launch.program, full_reference(launch.image)
        self.uid, self.gid = os.geteuid(), os.getegid()
        self.user = "".join(filter(str.isprintable, launch.env.get("USER", "task")))
        self.user = self.user.replace(":", "_")
        self.has_gpus = bool(launch.env.get("CUDA_VISIBLE_DEVICES"))
        self.folder = tempfile.mkdtemp(prefix=".container-", dir=launch.tmp_dir)
        """It holds all that belongs to this container alone, and goes when `TMPDIR` does."""
        home = launch.env.get("HOME", "")
        has_home = os.path.isdir(home) and os.stat(home).st_uid == self.uid
        self.home = home if has_home else launch.tmp_dir
        self.shared = sorted({self.home, launch.tmp_dir, os.getcwd()} - {"/"})
        """The host's folders that the container has too."""
        caches = launch.runtime_env.get("XDG_CACHE_HOME") or f"{self.home}/.cache"
        self.cache = f"{caches}/slotwise/images/{launch.runtime}"
        os.makedirs(self.cache, 0o700, exist_ok=True)
        self.env = launch.runtime_env | {"HOME": self.home, "TMPDIR": self.folder}

    def pull(self, command: list[str]) -> str:
        """Returns the command's output."""
        done = subprocess.run(command, env=self.env, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            raise self.failure("pull", done.stderr)
        return os.fsdecode(done.stdout)

    def failure(self, action: str, log: bytes) -> StartError:
        image = quoted(self._launch.image, MAX_PATH_SHOWN)
        cause = " ".join(log.decode(errors="replace").split())[-_MAX_CAUSE_LENGTH:]
        return StartError(f"{self._launch.runtime} cannot {action} the image {image}: {cause}")


class Podman:
    """It runs as under `podman unshare`, but with one id, so it needs no entry in /etc/subuid."""

    needs_root = True

    def __init__(self, site: Site) -> None:
        self._site = site

    def prepare(self, holder: list[str]) -> list[str]:
        """Pulls the image, and returns the command that runs the holder in it."""
        site = self._site
        with open(f"{site.folder}/containers.conf", "w") as file:
            file.write(_CONTAINERS_CONF)
        site.env |= {
            "_CONTAINERS_USERNS_CONFIGURED": "done",
            "_CONTAINERS_ROOTLESS_UID": str(site.uid or 1),
            "_CONTAINERS_ROOTLESS_GID": str(site.gid or 1),
            "CONTAINERS_CONF": file.name,
            "XDG_DATA_HOME": site.cache,
            "XDG_RUNTIME_DIR": f"{Site.MEMORY}/.podman",
        }
        os.mkdir(site.env["XDG_RUNTIME_DIR"], 0o700)
        images = f"{site.cache}/store"
        pulling = [*self._podman(images, "pull"), "pull", "--quiet", "--", site.reference]
        image_id = site.pull(pulling).split()[-1]
        # The container is recorded in a store of its own, so the cache never hears of it.
        podman = self._podman(f"{site.folder}/store", "run")
        return [
            *(*podman, f"--storage-opt=overlay.imagestore={images}", "run", "--interactive"),
            *(f"--{kind}=host" for kind in ("network", "pid", "ipc", "uts", "cgroupns")),
            *("--cgroups=no-conmon", "--log-driver=none", "--pull=never", "--no-healthcheck"),
            *("--user=0:0", "--workdir=/", "--image-volume=ignore", "--ulimit=host"),
            *("--security-opt=unmask=ALL", "--security-opt=label=disable"),
            *("--security-opt=seccomp=unconfined", "--security-opt=apparmor=unconfined"),
            *map(_mount_option, ("/dev", "/proc", "/sys", *site.shared)),
            *(["--device=nvidia.com/gpu=all"] if site.has_gpus else []),
            *(f"--entrypoint={holder[0]}", image_id, *holder[1:]),
        ]

    def _podman(self, store: str, purpose: str) -> list[str]:
        state = f"{self._site.env['XDG_RUNTIME_DIR']}/{purpose}"
        return [
            *(self._site.program, f"--root={store}", f"--runroot={state}", f"--tmpdir={state}/tmp"),
            *("--storage-driver=overlay", "--storage-opt=overlay.ignore_chown_errors=true"),
        ]


class Apptainer:
    """It unpacks the image, as mounting one would need a helper process for the whole attempt."""

    needs_root = False

    def __init__(self, site: Site) -> None:
        self._site = site

    def prepare(self, holder: list[str]) -> list[str]:
        """Pulls the image, and returns the command that runs the holder in it."""
        site = self._site
        site.env |= {
            "APPTAINER_CACHEDIR": site.cache,
            "APPTAINER_CONFIGDIR": f"{site.folder}/config",
            "APPTAINER_TMPDIR": site.folder,
        }
        root, apptainer = f"{site.folder}/root", [site.program, "--silent"]
        if site.reference.startswith(SIF_SERVERS):
            site.pull([*apptainer, "pull", "--", f"{root}.sif", site.reference])
            self._unpack(f"{root}.sif", root)
        elif os.path.isfile(site.reference):
            self._unpack(os.path.abspath(site.reference), root)
        else:
            site.pull([*apptainer, "build", "--sandbox", "--fix-perms", "--", root, site.reference])
        # Apptainer makes no places to mount on in a writable image, and says so if one is unfit.
        for path in site.shared:
            with suppress(OSError):
                os.makedirs(root + path)
        if site.has_gpus:
            with suppress(OSError):
                os.makedirs(f"{root}/usr/bin", exist_ok=True)
                os.mknod(f"{root}/usr/bin/nvidia-smi")
        return [
            *(*apptainer, "exec", "--userns", "--writable", "--cleanenv", "--no-eval", "--cwd=/"),
            "--no-mount=home,cwd,tmp,hostfs",
            *map(_mount_option, site.shared),
            *(["--nv"] if site.has_gpus else []),
            *(root, *holder),
        ]

    def _unpack(self, sif: str, root: str) -> None:
        """Apptainer would run `unsquashfs` with a new /proc, which a sandbox can't mount."""
        site = self._site
        if not (found := _SIF_ROOT.search(site.pull([site.program, "sif", "list", sif]))):
            raise site.failure("pull", b"it has no root file system, or an encrypted one")
        prefix = os.path.dirname(os.path.dirname(site.program))
        site.env["PATH"] += f":{prefix}/libexec/apptainer/bin:{prefix}/bin"
        # An image may hold devices, which only root could make.
        options = ["-quiet", "-no-xattrs", "-no-exit-code", "-offset", found[1], "-dest", root]
        site.pull(["unsquashfs", *options, sif])


RUNTIMES: dict[str, type[Podman | Apptainer]] = {PODMAN: Podman, APPTAINER: Apptainer}


def _mount_option(path: str) -> str:
    """Both runtimes read it as a line of CSV."""
    path = path.replace('"', '""')
    return f'--mount=type=bind,"source={path}","destination={path}"'
