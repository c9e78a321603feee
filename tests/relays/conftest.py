import pytest

from slotwise.client import Client, TaskSpec
from tests.relays.support import running


@pytest.fixture(scope="module")
def farm(new_farm):
    """Its two bots call the second API, and its clients the first."""
    with new_farm(apis=2, bots=0) as farm:
        for _ in range(2):
            farm.add_bot(env={"SLOTWISE_SERVER": farm.all("api")[1].address}, wait=False)
        farm.wait_ready()
        yield farm


@pytest.fixture(scope="module")
def client(farm):
    return farm.client()


@pytest.fixture(scope="module")
def nearby(farm):
    """A client of the API that the bots call."""
    with Client(farm.all("api")[1].address, farm.admin_token) as client:
        yield client


@pytest.fixture(scope="module")
def task_id(farm, client):
    spec = TaskSpec(["sleep", "600"], env={"COLOUR": "red"}, cwd=farm.folder)
    with running(client, spec) as started:
        yield started
