import pytest

from slotwise.v1.pools_pb2 import ApplyFarmRequest
from tests.site.receivers import MailServer, Webhook

FARM_FILE = """
resources: {vcs: {shared: 10}}
namespaces: {chip: {}}
notify:
  mail: {env: MAIL_URL, domains: [example.com, Example.org], sender: farm@example.com}
  chat: {env: CHAT_URL}
  slow: {env: SLOW_URL}
"""


@pytest.fixture(scope="module")
def mail():
    with MailServer() as server:
        yield server


@pytest.fixture(scope="module")
def chat():
    with Webhook() as server:
        yield server


@pytest.fixture(scope="module")
def slow():
    with Webhook() as server:
        yield server


@pytest.fixture(scope="module")
def farm(new_farm, mail, chat, slow):
    settings = {"MAIL_URL": mail.url, "CHAT_URL": chat.url, "SLOW_URL": slow.url}
    settings |= {"no_proxy": "*"}
    with new_farm(bots=0, settings=settings) as farm:
        farm.add_bot(slots=8)
        farm.client().pools.ApplyFarm(ApplyFarmRequest(text=FARM_FILE))
        yield farm
