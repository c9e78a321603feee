"""The compose file, as docker-compose reads it, with each service run as a plain process."""

import json
import re
import subprocess
import tempfile
from contextlib import ExitStack
from graphlib import TopologicalSorter
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from cryptography import x509

from tests.support.databases import scratch_database
from tests.support.farm import destroy, run_cli
from tests.support.ports import free_port
from tests.support.shell import REPOSITORY, find_tool, run_script, shell_blocks, user_environment
from tests.support.waiting import wait_until


def compose_config(folder):
    command = [find_tool("docker-compose"), "--file", REPOSITORY / "docker-compose.yml"]
    command += ["--project-directory", folder, "config", "--format", "json"]
    return subprocess.run(command, capture_output=True, text=True, env=user_environment())


@pytest.fixture
def services(tmp_path):
    make_secrets = shell_blocks("docs/deploying.md", "Docker Compose")[0]
    run_script(make_secrets, cwd=tmp_path, env=user_environment())
    done = compose_config(tmp_path)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["services"]


@pytest.fixture
def volumes():
    """Unlike `tmp_path`, submitters' accounts can enter it."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


class Containers:
    """Stands in for the engine: volumes become folders, and every host becomes this one."""

    def __init__(self, services, folder, database_url, cleanup):
        self.services, self.folder, self.cleanup = services, folder, cleanup
        self.database_url = database_url
        self.ports = {}

    def localize(self, service, text):
        for volume in service.get("volumes", []):
            source = self.folder / volume["source"]
            source.mkdir(exist_ok=True)
            text = re.sub(rf"(?<![\w/]){volume['target']}\b", str(source), text)
        return re.sub(r"[\w.]+:(747\d)", lambda match: self.address(match[1]), text)

    def address(self, port):
        return f"127.0.0.1:{self.ports.setdefault(port, free_port())}"

    def spawn(self, name, command):
        service = self.services[name]
        settings = service.get("environment", {})
        settings = {key: self.localize(service, value) for key, value in settings.items()}
        if "SLOTWISE_DATABASE_URL" in settings:
            assert urlsplit(settings["SLOTWISE_DATABASE_URL"]).hostname == "postgres"
            settings["SLOTWISE_DATABASE_URL"] = self.database_url
        command = [self.localize(service, word) for word in command]
        process = subprocess.Popen(command, cwd=self.folder, env=user_environment(**settings))
        self.cleanup.callback(destroy, process)
        return process

    def start(self):
        needs = {name: one.get("depends_on", {}) for name, one in self.services.items()}
        order = TopologicalSorter(needs)
        order.prepare()
        while order.is_active():
            ready = order.get_ready()
            names = [name for name in ready if name != "postgres"]
            started = {name: self.spawn(name, self.services[name]["command"]) for name in names}
            for name, process in started.items():
                self.settle(name, process)
            order.done(*ready)

    def settle(self, name, process):
        service = self.services[name]

        def is_healthy():
            assert process.poll() is None, f"{name} exited"
            return self.spawn(name, service["healthcheck"]["test"][1:]).wait() == 0

        if service["restart"] == "no":
            assert process.wait() == 0
        elif "healthcheck" in service:
            wait_until(is_healthy)


def test_there_is_no_built_in_secret(tmp_path):
    done = compose_config(tmp_path)
    assert done.returncode and "set it in .env" in done.stderr


def test_only_loopback_is_published_and_only_servers_get_the_keys(services):
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    holders = {
        name
        for name, service in services.items()
        if any(volume["source"] == "keys" for volume in service.get("volumes", []))
    }
    assert holders == {"tls", "api", "backend"}


def test_its_commands_make_a_farm_that_runs_a_task(services, postgres_url, volumes):
    with scratch_database(postgres_url) as (_, url), ExitStack() as cleanup:
        containers = Containers(services, volumes, url, cleanup)
        containers.start()
        env = user_environment(
            SLOTWISE_SERVER=containers.address("7470"),
            SLOTWISE_TOKEN=services["tokens"]["environment"]["ADMIN_TOKEN"],
            SLOTWISE_TLS_CA=volumes / "trust/ca.pem",
        )
        done = run_cli("run", "--wait-for-capacity", "--", "echo", "hello", env=env)
    assert done.stdout == "hello\n"

    certificate = x509.load_pem_x509_certificate((volumes / "keys/server.pem").read_bytes())
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    called = set(re.findall(r"([a-z]+):747\d", json.dumps(services)))
    assert {"api", "backend"} <= called <= set(names.get_values_for_type(x509.DNSName))
