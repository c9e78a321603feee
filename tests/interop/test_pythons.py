"""The built wheel on each Python that it claims, and with the oldest libraries that it allows."""

import ast
import json
import os
import subprocess
import sys
import tomllib
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support.local import local_farm
from tests.support.shell import REPOSITORY, missing
from tests.support.simulation import SCENARIOS

# The first install from an empty cache downloads every dependency.
pytestmark = pytest.mark.timeout(900)

PYTHONS = {
    "system": Path("/usr/bin/python3"),
    **{
        f"conda-forge-{version}": REPOSITORY / f".tools/python-{version}/bin/python"
        for version in ("3.11", "3.12", "3.13", "3.14")
    },
}
PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]


def output_of(*command, env=None):
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def uv():
    """Runs uv against the index that pip uses on this machine. uv reads none of pip's settings."""
    lines = output_of(sys.executable, "-m", "pip", "config", "list").splitlines()
    settings = {key: ast.literal_eval(value) for key, value in (s.split("=", 1) for s in lines)}
    env = os.environ | {"UV_PYTHON_DOWNLOADS": "never"}
    for section in ("global", "install", ":env:"):
        for key, variable in (("index-url", "UV_DEFAULT_INDEX"), ("cert", "SSL_CERT_FILE")):
            if value := settings.get(f"{section}.{key}"):
                env[variable] = value
    return lambda *arguments: output_of(sys.executable, "-m", "uv", *arguments, env=env)


@pytest.fixture(scope="module")
def wheel(uv, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    uv("build", "--wheel", "--python", sys.executable, "--out-dir", folder, REPOSITORY)
    return next(folder.glob("*.whl"))


@pytest.fixture
def install(uv, wheel, tmp_path):
    """Makes a virtual environment with the wheel in it, and returns its `bin`."""

    def install(name, *options):
        python, venv = PYTHONS[name], tmp_path / "venv"
        new_enough = "import sys; print(sys.version_info >= (3, 11))"
        if not python.exists() or output_of(python, "-c", new_enough) != "True\n":
            missing(f"Python 3.11 or later at {python}")
        uv("venv", "--no-project", "--python", python, venv)
        uv("pip", "install", "--python", venv, "--only-binary", ":all:", wheel, *options)
        return venv / "bin"

    return install


def use_a_local_farm(programs, folder):
    # uv compiles nothing, so without a cache each command would compile every library anew.
    with local_farm(folder / "home", [programs / "slotwise"], PYTHONDONTWRITEBYTECODE="") as local:
        script = "echo out; echo err >&2; exit 7"
        done = local.cli("run", "--", "sh", "-c", script, cwd=folder, check=False)
        assert (done.returncode, done.stdout) == (7, "out\n"), done.stderr

        local.cli("apply", "-", input="resources: {vcs: {shared: 2}}")
        options = ("--array", "1-4", "-R", "select[mem>1] rusage[vcs=1]")
        script = "echo element $SLOTWISE_ARRAY_INDEX"
        array = local.cli("submit", *options, "--", "sh", "-c", script, cwd=folder).stdout.strip()
        local.cli("wait", array)
        assert local.cli("logs", f"{array}[3]").stdout == "element 3\n"

        address = local.json("ui", "--no-browser")["address"]
        with closing(HTTPConnection(urlsplit(address).netloc)) as browser:
            browser.request("GET", "/")
            sign_in_page = browser.getresponse()
            assert sign_in_page.status == 401 and b"<title>" in sign_in_page.read()
        local.cli("record", "-o", folder / "farm.rec")
        assert "verified" in local.cli("replay", folder / "farm.rec", "--verify").stdout
        local.cli("sim", SCENARIOS / "reclaim.yaml", "--report", folder / "report.html")
        assert "<svg" in (folder / "report.html").read_text()

        roles = set(local.pids())
        assert roles >= {"api", "backend", "worker", "bot"}
        local.cli("down")
        assert not local.pids()
        for role in roles:
            assert "Traceback" not in local.home.log(role).read_text(), role


@pytest.mark.parametrize("python", PYTHONS)
def test_a_local_farm_works_on_each_python(python, install, tmp_path):
    use_a_local_farm(install(python, "--constraint", REPOSITORY / "constraints.txt"), tmp_path)


def test_a_local_farm_works_with_the_lowest_version_of_each_dependency(uv, install, tmp_path):
    # uv counts as direct only what is named to it, and not what the wheel requires.
    requirements = PROJECT["dependencies"]
    programs = install("conda-forge-3.11", "--resolution", "lowest-direct", *requirements)

    listed = json.loads(uv("pip", "list", "--python", programs.parent, "--format", "json"))
    installed = {canonicalize_name(one["name"]): Version(one["version"]) for one in listed}
    bounds = {
        canonicalize_name(requirement.name): Version(clause.version)
        for requirement in map(Requirement, requirements)
        for clause in requirement.specifier
        if clause.operator == ">="
    }
    assert len(bounds) == len(requirements)
    assert {name: installed[name] for name in bounds} == bounds
    use_a_local_farm(programs, tmp_path)
