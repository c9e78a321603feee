import shutil

import pytest

from slotwise.v1.pools_pb2 import ApplyFarmRequest
from tests.support.shell import missing

FARM = """
resources: {vcs: {shared: 1}}
limits: {each_user: {per: user, max: {slots: 6}}}
queues:
  company: {}
  research: {parent: company, quota: {slots: 4}}
"""


@pytest.fixture(scope="session")
def site(new_farm):
    """A farm with one bot, whose API and backend also serve metrics."""
    with new_farm(apis=0, backends=0, workers=0, bots=0) as farm:
        farm.metrics = {kind: farm.free_address() for kind in ("api", "backend", "worker")}
        for kind, address in farm.metrics.items():
            settings = {"SLOTWISE_METRICS_LISTEN": address, "SLOTWISE_SAMPLE_INTERVAL": "0.5s"}
            getattr(farm, f"add_{kind}")(env=settings, wait=False)
        farm.add_bot("-d", "note=<i>bot</i>", "--resource", "gpu=2")
        farm.client().pools.ApplyFarm(ApplyFarmRequest(text=FARM))
        yield farm


# Not for the session: while Playwright runs, no async test can.
@pytest.fixture(scope="module")
def chromium():
    from playwright import sync_api

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if not program:
        missing("Chromium")
    sync_api.expect.set_options(timeout=60_000)
    with sync_api.sync_playwright() as playwright:
        # Emulating a GPU would cost more CPU than the pages do.
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
