"""The limit on a user's unfinished tasks."""

import pytest

from tests.api.support import connected, refused, task


@pytest.fixture(scope="module")
def farm(new_farm):
    with new_farm(apis=2, bots=0, settings={"SLOTWISE_MAX_UNFINISHED_PER_USER": "3"}) as farm:
        yield farm


def test_a_repeated_request_id_takes_nothing_from_the_limit(farm):
    with connected(farm.server, farm.token(name="ann")) as api:
        held = task(array="1-2", hold=True)
        assert len({api.EnqueueTask(task=held, request_id="k").id for _ in range(3)}) == 1

        api.EnqueueTask(task=task(hold=True))
        with refused("RESOURCE_EXHAUSTED", saying="has 3 unfinished tasks"):
            api.EnqueueTask(task=task(hold=True))


def test_each_api_sees_what_the_others_took(farm):
    token = farm.token(name="bob")
    first, second = (api.address for api in farm.all("api"))
    with connected(first, token) as one, connected(second, token) as other:
        for api in one, other, one:
            api.EnqueueTask(task=task(hold=True))
        with refused("RESOURCE_EXHAUSTED", saying="has 3 unfinished tasks"):
            other.EnqueueTask(task=task(hold=True))
