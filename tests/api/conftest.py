import pytest

from slotwise.tasks.store.invariants import check
from tests.api.support import Service, connected
from tests.support.pipeline import ScriptedBackend, open_pipeline


@pytest.fixture
async def service(database):
    """The test plays the bot. Whatever it does, the stored state must keep its invariants."""
    async with ScriptedBackend().serving() as backend, open_pipeline(database, backend) as pipeline:
        yield Service(pipeline, pipeline.admin_secret)
        assert not {name: broken for name, broken in (await check(database)).items() if broken}


@pytest.fixture(scope="module")
def own_farm(new_farm):
    """Two APIs, and one bot with one slot."""
    with new_farm(apis=2, bots=0) as farm:
        farm.add_bot(slots=1)
        yield farm


@pytest.fixture
def api(own_farm):
    with connected(own_farm.server, own_farm.admin_token) as api:
        yield api
        api.BatchCancelTasks(filter={})
