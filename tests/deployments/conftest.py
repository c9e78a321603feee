import os
import subprocess

import pytest

from tests.deployments.compose import Compose
from tests.deployments.engine import CACHE, open_engine
from tests.support.shell import REPOSITORY


@pytest.fixture(scope="session")
def images():
    assert os.geteuid() == 0, "these tests need root"
    CACHE.mkdir(parents=True, exist_ok=True)
    # With mounts of its own, an interrupted build leaves none behind.
    build = ["unshare", "--mount", REPOSITORY / "tests/deployments/build.sh", CACHE]
    subprocess.run(build, check=True)


@pytest.fixture(scope="session")
def engine(images):
    with open_engine() as opened:
        yield opened


@pytest.fixture(scope="session")
def compose(engine):
    compose = Compose(engine)
    compose.up()
    return compose


@pytest.fixture(scope="session")
def tokens(compose):
    create = ["exec", "api", "slotwise", "token", "create"]
    return [compose.engine.podman(*create, name).stdout.strip() for name in ("ada", "grace")]
