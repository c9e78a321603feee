"""Slotwise installed outside the checkout, with only the dependencies that it declares."""

import importlib.metadata
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.local import local_farm
from tests.support.shell import REPOSITORY, find_tool

PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())


def distributions(requirements, extras=()):
    """Those that the requirements bring in, at any depth."""
    for requirement in map(Requirement, requirements or []):
        marker = requirement.marker
        if not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            found = importlib.metadata.distribution(requirement.name)
            yield found
            yield from distributions(found.requires, requirement.extras)


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps"], check=True)


def install(source, folder):
    """The dependencies are links to those already here, which takes no download."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for found in distributions(PROJECT["project"]["dependencies"]):
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(found.locate_file(top))
    pip("--python", folder / "bin/python", "install", source)
    return folder / "bin/slotwise"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from only what .dockerignore lets through, as in the image."""
    folder = tmp_path_factory.mktemp("wheel")
    for name in re.findall(r"^!(.+)", (REPOSITORY / ".dockerignore").read_text(), re.MULTILINE):
        if (REPOSITORY / name).is_dir():
            shutil.copytree(REPOSITORY / name, folder / name)
        else:
            shutil.copy(REPOSITORY / name, folder)
    pip("wheel", "--wheel-dir", folder, folder)
    return next(folder.glob("*.whl"))


@pytest.fixture
def git_url():
    find_tool("git")
    if not (REPOSITORY / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"git+{REPOSITORY.as_uri()}"


@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_a_fresh_install_runs_a_command(source, request, tmp_path):
    program = install(request.getfixturevalue(source), tmp_path / "venv")
    with local_farm(tmp_path / "home", [program]) as local:
        script = "echo out; echo err >&2; exit 7"
        done = local.cli("run", "--", "sh", "-c", script, cwd=tmp_path, check=False)
    assert (done.returncode, done.stdout) == (7, "out\n"), done.stderr
    assert done.stderr.endswith("\nerr\n")


def test_the_wheel_has_every_file_of_every_source_root_under_one_package(wheel):
    roots = PROJECT["tool"]["hatch"]["build"]["dev-mode-dirs"]
    sources = {
        str(path.relative_to(REPOSITORY / root))
        for root in roots
        for path in (REPOSITORY / root / "slotwise").rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == sources
    assert "slotwise/__init__.py" not in packed
