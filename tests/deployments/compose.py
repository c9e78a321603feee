"""The compose file's services, as docker-compose reads them, started as real containers."""

import json
import sys
import time
from graphlib import TopologicalSorter

from tests.interop.test_compose import compose_config
from tests.support.shell import REPOSITORY, run_script, shell_blocks, user_environment


def eventually(condition, seconds=180):
    """Each try starts programs, so it pauses longer than `wait_until` does."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(2)
    return found


class Compose:
    def __init__(self, engine):
        self.engine = engine
        make_secrets = shell_blocks("docs/deploying.md", "Docker Compose")[0]
        run_script(make_secrets, cwd=engine.folder, env=user_environment())
        self.services = json.loads(compose_config(engine.folder).stdout)["services"]
        self.secrets = self.services["tokens"]["environment"]

    def containers(self, service):
        replicas = self.services[service].get("deploy", {}).get("replicas", 1)
        return [service, *(f"{service}{number}" for number in range(2, replicas + 1))]

    def up(self):
        for service in self.services:
            for name in self.containers(service):
                self.engine.add_host(name)
        needs = {name: one.get("depends_on", {}) for name, one in self.services.items()}
        order = TopologicalSorter(needs)
        order.prepare()
        while ready := order.get_ready():
            for step in (self._start, self._settle):
                for service in ready:
                    for name in self.containers(service):
                        step(name, self.services[service])
            order.done(*ready)

    def _start(self, name, service):
        options = [f"--user={service['user']}"] if "user" in service else []
        for volume in service.get("volumes", []):
            access = "ro" if volume.get("read_only") else "rw"
            options.append(f"--volume={volume['source']}:{volume['target']}:{access}")
        options.append(f"--stop-signal={service.get('stop_signal', 'SIGTERM')}")
        image, env = service.get("image", "slotwise"), service.get("environment", {})
        self.engine.start(name, image, service["command"], env, options)

    def _settle(self, name, service):
        engine = self.engine

        def is_healthy():
            assert engine.is_running(name), engine.log(name)
            check = service["healthcheck"]["test"][1:]
            return engine.podman("exec", name, *check, check=False).returncode == 0

        if service["restart"] == "no":
            assert engine.exit_code(name) == 0, engine.log(name)
        elif "healthcheck" in service:
            eventually(is_healthy)

    def run_users(self, *arguments):
        """Runs `users.py` where the API is `localhost`, as it is to the compose file's host."""
        trust = self.volume("trust")
        return self.engine.call(
            *("nsenter", "--net=/run/netns/api", "env", "SLOTWISE_SERVER=localhost:7470"),
            *(f"SLOTWISE_TLS_CA={trust}/ca.pem", sys.executable),
            *(REPOSITORY / "tests/deployments/users.py", *arguments),
        ).stdout

    def volume(self, name):
        return self.engine.podman("volume", "inspect", "--format={{.Mountpoint}}", name).stdout[:-1]
