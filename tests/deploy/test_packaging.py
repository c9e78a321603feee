"""What pyproject.toml declares agrees with the source, the pins and the stubs."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support.shell import REPOSITORY

PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())


def test_every_package_is_held_to_the_import_contracts():
    packages = {
        f"slotwise.{path.parent.name}" for path in REPOSITORY.glob("*/slotwise/*/__init__.py")
    }
    assert packages - {"slotwise.migrations"} == set(
        PROJECT["tool"]["importlinter"]["root_packages"]
    )


def test_every_dependency_is_pinned():
    lines = (REPOSITORY / "constraints.txt").read_text().splitlines()
    pinned = {canonicalize_name(Requirement(line).name) for line in lines}
    project = PROJECT["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["dev"]]
    assert {canonicalize_name(Requirement(line).name) for line in wanted} <= pinned


@pytest.mark.parametrize(
    ("package", "stamp"),
    [
        ("grpcio", r"GRPC_GENERATED_VERSION = '(.+)'"),
        ("protobuf", r"Protobuf Python Version: (.+)"),
    ],
)
def test_no_allowed_release_is_older_than_the_stubs_accept(package, stamp):
    stubs = "".join(path.read_text() for path in REPOSITORY.glob("protos/**/*_pb2*.py"))
    (bound,) = next(
        one.specifier
        for one in map(Requirement, PROJECT["project"]["dependencies"])
        if one.name == package
    )
    assert Version(bound.version) >= max(map(Version, re.findall(stamp, stubs)))
