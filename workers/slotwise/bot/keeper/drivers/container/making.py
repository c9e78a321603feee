"""Having a runtime make a container, and keeping only its namespaces."""

import os
import signal
import subprocess
from contextlib import suppress

from slotwise.bot.keeper.drivers.container.launch import Launch
from slotwise.bot.keeper.drivers.container.runtimes import RUNTIMES, Site
from slotwise.bot.keeper.errors import StartError
from slotwise.bot.keeper.namespaces import (
    CLONE_NEWCGROUP,
    CLONE_NEWNS,
    MS_BIND,
    MS_RDONLY,
    mount,
    unshare_as,
)
from slotwise.bot.keeper.tree import PR_SET_CHILD_SUBREAPER, descendants, prctl

_HOLDER = ["/bin/sh", "-c", "echo $$; read line"]
"""It says that the container is ready, and keeps it so."""


def make_container(launch: Launch) -> tuple[bytes, list[int]]:
    """Returns the image's variables, and descriptors of the user and the mount namespace.

    It takes the calling process into namespaces of its own, and leaves no other process running.
    """
    site = Site(launch)
    runtime = RUNTIMES[launch.runtime](site)
    ids = (0, 0) if runtime.needs_root else (site.uid, site.gid)
    unshare_as(*ids, CLONE_NEWNS | CLONE_NEWCGROUP)
    _arrange_mounts(site)
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    try:
        command = runtime.prepare(_HOLDER)
        with open(f"{site.folder}/log", "w+b") as log:
            running = subprocess.Popen(
                command, env=site.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            )
            assert running.stdout
            if not (holder := running.stdout.readline().strip()).isdigit():
                running.communicate()
                log.seek(0)
                raise site.failure("start", log.read())
        with open(f"/proc/{int(holder)}/environ", "rb") as file:
            paths = ("/proc/self/ns/user", f"/proc/{int(holder)}/ns/mnt")
            return file.read(), [os.open(path, os.O_RDONLY) for path in paths]
    except OSError as error:
        raise StartError(f"cannot set the container up with {launch.runtime}: {error}") from None
    finally:
        _kill_descendants()


def _arrange_mounts(site: Site) -> None:
    # The runtime's locks and sockets go here, and so vanish with the container.
    mount("tmpfs", Site.MEMORY, "tmpfs", options="mode=1777")
    # The runtimes look their user up, and a reserved id has no entry.
    entries = {
        "passwd": f"{site.user}:x:{site.uid}:{site.gid}::{site.home}:/bin/sh",
        "group": f"{site.user}:x:{site.gid}:",
    }
    for name, entry in entries.items():
        with open(f"/etc/{name}") as hosts, open(f"{site.folder}/{name}", "w") as ours:
            ours.write(f"{entry}\n{hosts.read()}")
        mount(ours.name, hosts.name, flags=MS_BIND)
    # The runtime wants to see cgroups, even in a sandbox, but any that it made would stay behind.
    # The kernel mounts no file system right on top of itself, so another goes in between.
    mount("tmpfs", "/sys/fs/cgroup", "tmpfs")
    mount("cgroup2", "/sys/fs/cgroup", "cgroup2", MS_RDONLY)


def _kill_descendants() -> None:
    """If the runtime ended by itself, it would take the container's files apart."""
    with suppress(ChildProcessError):
        while True:
            for pid in descendants(os.getpid(), mark=0):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            os.wait()
