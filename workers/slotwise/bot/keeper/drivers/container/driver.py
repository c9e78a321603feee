"""The driver that starts each process through a launcher, which takes it into the container."""

import marshal
import os
import socket
import sys
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

import slotwise
from slotwise.bot.keeper import wire
from slotwise.bot.keeper.drivers.container.launch import Launch
from slotwise.bot.keeper.drivers.interface import Driver, ProcessSpec
from slotwise.bot.keeper.errors import StartError
from slotwise.common.images import runtimes_for

if TYPE_CHECKING:
    from slotwise.v1.task_pb2 import Task

_PROGRAM = (
    "import sys; sys.path += sys.argv[2:]; "
    "from slotwise.bot.keeper.drivers.container.launcher import main; main(int(sys.argv[1]))"
)
_PASSED_TO_RUNTIME = (
    "HOME",
    "USER",
    "XDG_CACHE_HOME",
    "REGISTRY_AUTH_FILE",
    "APPTAINER_DOCKER_USERNAME",
    "APPTAINER_DOCKER_PASSWORD",
)
_MAX_FAILURE_BYTES = 4096


class ContainerDriver:
    """The container lasts while this holds the shelf, or while a process is in it."""

    def __init__(self, task: "Task", settings: wire.KeeperSettings, processes: Driver) -> None:
        self._task = task
        self._settings = settings
        self._processes = processes
        self._held = ExitStack()
        self._first: Launch | None = None
        self._failures: int | None = None

    def spawn(self, process: ProcessSpec) -> int:
        if self._first:
            launch = self._first._replace(failures=wire.STDERR)
        else:
            launch = self._first = self._open(process)
        launch = launch._replace(command=process.command, env=process.env)
        roots = [os.path.dirname(path) for path in slotwise.__path__]
        with open(os.memfd_create("launch"), "w+b", buffering=0) as file:
            marshal.dump(tuple(launch), file)
            file.seek(0)
            python = [sys.executable, "-I", "-S", "-X", "utf8", "-c", _PROGRAM]
            # A fork would show the task this keeper's memory, which may have served others. The
            # launcher takes on the identity itself, since that user may be unable to read Python.
            launcher = process._replace(
                command=[*python, str(file.fileno()), *roots],
                env=self._settings.command_env,
                identity=None,
            )
            # Only launchers are started while these are open, and they pass none of them on.
            for descriptor in (file.fileno(), *launch.shelf, launch.lock, launch.failures):
                os.set_inheritable(descriptor, True)
            return self._processes.spawn(launcher)

    def start_failure(self) -> str:
        if self._failures is not None:
            with suppress(BlockingIOError):
                return os.read(self._failures, _MAX_FAILURE_BYTES).decode(errors="replace").strip()
        return ""

    def close(self) -> bool:
        self._held.close()
        return self._processes.close()

    def _open(self, process: ProcessSpec) -> Launch:
        image, installed = self._task.image, self._settings.container_runtimes
        runtime = next((name for name in runtimes_for(image) if name in installed), None)
        if not runtime:
            raise StartError("this host has no runtime for the image", wire.SETUP_FAILED)
        into, out_of = (end.detach() for end in socket.socketpair(type=socket.SOCK_DGRAM))
        self._failures, failures = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        lock = os.memfd_create("lock")
        for descriptor in (into, out_of, self._failures, failures, lock):
            self._held.callback(os.close, descriptor)
        passed = {name: process.env[name] for name in _PASSED_TO_RUNTIME if name in process.env}
        identity = process.identity
        return Launch(
            image=image,
            runtime=runtime,
            program=installed[runtime],
            runtime_env=self._settings.command_env | passed,
            command=[],
            env={},
            ids=(identity.uid, identity.gid, identity.groups) if identity else None,
            tmp_dir=process.env["TMPDIR"],
            shelf=(into, out_of),
            lock=lock,
            # Where the host only stands by, the first process is not the task's command.
            failures=failures if self._task.command else wire.STDERR,
        )
