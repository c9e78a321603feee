"""The manifests, applied to a real API server as the docs say. It has no node, so no pod runs."""

import json
import secrets
import shlex
import subprocess
from contextlib import ExitStack

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store

from slotwise.api.settings import ApiSettings
from slotwise.backend.settings import BackendSettings
from slotwise.cli.main import load_command
from slotwise.dispatch.settings import WorkerSettings
from slotwise.local.certificates import issue
from tests.support.ports import free_port
from tests.support.shell import REPOSITORY, find_tool, run_script, shell_blocks, user_environment
from tests.support.waiting import wait_until


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.env = user_environment(KUBECONFIG=folder / "kubeconfig", HOME=folder)
        self.env["PATH"] = f"{REPOSITORY / '.tools/bin'}:{self.env['PATH']}"

    def kubectl(self, *arguments, check=True, **options):
        command = [find_tool("kubectl"), "--namespace", "slotwise", *arguments]
        done = subprocess.run(command, env=self.env, capture_output=True, text=True, **options)
        assert not check or done.returncode == 0, done.stderr
        return done

    def get(self, kinds):
        items = json.loads(self.kubectl("get", kinds, "--output", "json").stdout)["items"]
        return {item["metadata"]["name"]: item for item in items}

    def commands(self):
        """Writes the keys and the client's settings, and gives the two servers' commands."""
        folder, token = self.folder, secrets.token_hex()
        port = free_port()
        etcd = f"http://127.0.0.1:{free_port()}"
        peer = "http://127.0.0.1:0"
        issue(folder, [])
        (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
        server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.pem"}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        store = (
            f"--listen-client-urls={etcd} --advertise-client-urls={etcd} --listen-peer-urls={peer}"
        )
        api = f"""
            --etcd-servers={etcd} --secure-port={port} --token-auth-file=tokens.csv
            --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
            --tls-cert-file=server.pem --tls-private-key-file=server-key.pem
            --service-account-issuer=test --service-account-key-file=server.pem
            --service-account-signing-key-file=server-key.pem
            --service-cluster-ip-range=192.0.2.0/24 --disable-admission-plugins=ServiceAccount
        """
        return [[find_tool("etcd"), *store.split()], [find_tool("kube-apiserver"), *api.split()]]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    with ExitStack() as cleanup:
        servers = []
        for command in cluster.commands():
            servers.append(cleanup.enter_context(subprocess.Popen(command, cwd=cluster.folder)))
            cleanup.callback(servers[-1].kill)

        def is_ready():
            assert all(server.poll() is None for server in servers)
            return cluster.kubectl("get", "--raw", "/readyz", check=False).returncode == 0

        wait_until(is_ready, timeout=120)
        (cluster.folder / "deploy").symlink_to(REPOSITORY / "deploy")
        (script,) = shell_blocks("docs/deploying.md", "Kubernetes")
        env = cluster.env | {"DATABASE_URL": "postgresql://db.example.com/slotwise"}
        run_script(script, cwd=cluster.folder, env=env)
        yield cluster


@pytest.fixture(scope="module")
def pods(cluster):
    workloads = cluster.get("deployments,statefulsets,jobs")
    assert set(workloads) == {"api", "backend", "worker", "bot", "migrate"}
    return {name: workload["spec"]["template"]["spec"] for name, workload in workloads.items()}


def test_the_servers_meet_the_restricted_standard_and_the_bots_the_baseline(cluster, pods):
    def admits(*names):
        items = [
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": pods[name]}
            for name in names
        ]
        manifest = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        done = cluster.kubectl("create", "--dry-run=server", "-f-", input=manifest, check=False)
        return done.returncode == 0

    assert admits(*pods)
    restricted = "pod-security.kubernetes.io/enforce=restricted"
    cluster.kubectl("label", "--overwrite", "namespace", "slotwise", restricted)
    wait_until(lambda: not admits("bot"))
    assert admits("api", "backend", "worker", "migrate")


def test_the_docs_make_every_secret_that_a_pod_reads(cluster, pods):
    keys = {name: set(secret["data"]) for name, secret in cluster.get("secrets").items()}
    for pod in pods.values():
        (container,) = pod["containers"]
        volumes = {volume["name"]: volume.get("secret") for volume in pod.get("volumes", [])}
        files = {
            f"{mount['mountPath']}/{key}"
            for mount in container.get("volumeMounts", [])
            if (secret := volumes[mount["name"]])
            for key in keys[secret["secretName"]]
        }
        for variable in container["env"]:
            if reference := variable.get("valueFrom", {}).get("secretKeyRef"):
                assert reference["key"] in keys[reference["name"]]
            if variable["name"].startswith("SLOTWISE_TLS_"):
                assert variable["value"] in files


def test_the_certificate_covers_the_names_that_pods_call(cluster, pods):
    def load(name):
        return x509.load_pem_x509_certificate((cluster.folder / "slotwise-tls" / name).read_bytes())

    addresses = {
        variable["value"].replace("$(POD)", "backend-1").replace("$(NAMESPACE)", "slotwise")
        for pod in pods.values()
        for variable in pod["containers"][0]["env"]
        if variable["name"] in ("SLOTWISE_SERVER", "SLOTWISE_ADVERTISE")
    }
    assert len(addresses) == 2
    policy = PolicyBuilder().store(Store([load("ca.pem")]))
    for address in addresses:
        host = x509.DNSName(address.rpartition(":")[0])
        policy.build_server_verifier(host).verify(load("server.pem"), [])


def test_the_pods_commands_parse_and_their_settings_exist(pods):
    for pod in pods.values():
        arguments = pod["containers"][0]["args"]
        lines = map(shlex.split, arguments[2].splitlines()) if arguments[0] == "sh" else [arguments]
        for program, name, *words in lines:
            assert program == "slotwise"
            command = load_command(name)
            if hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            command.make_context(name, words)

    roles = {"api": ApiSettings, "backend": BackendSettings, "worker": WorkerSettings}
    for name, settings in roles.items():
        given = {variable["name"] for variable in pods[name]["containers"][0]["env"]}
        known = {f"SLOTWISE_{field.upper()}" for field in settings.model_fields}
        assert given - known <= {"POD", "NAMESPACE"}
